//! Errors as RFC 9457 problem documents.

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;

use crate::Error;

pub type Answer<T = Response> = Result<T, Problem>;

/// A detail may quote the request, which can be megabytes long.
const MAX_DETAIL_BYTES: usize = 1000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    Malformed,
    Unauthorized,
    Forbidden,
    NotFound,
    UnknownSet,
    MethodNotAllowed,
    Timeout,
    Conflict,
    LeaseLapsed,
    TooLarge,
    Invalid,
    Overloaded,
    Unavailable,
    Damaged,
}

#[derive(Debug, Clone, Serialize, utoipa::ToSchema)]
pub struct Problem {
    /// Always `about:blank`: `code` tells the kinds apart.
    r#type: &'static str,
    title: &'static str,
    pub status: u16,
    /// The cause and the remedy.
    pub detail: String,
    pub code: Code,
}

impl Code {
    fn status(self) -> StatusCode {
        match self {
            Self::Malformed => StatusCode::BAD_REQUEST,
            Self::Unauthorized => StatusCode::UNAUTHORIZED,
            Self::Forbidden => StatusCode::FORBIDDEN,
            Self::NotFound | Self::UnknownSet => StatusCode::NOT_FOUND,
            Self::MethodNotAllowed => StatusCode::METHOD_NOT_ALLOWED,
            Self::Timeout => StatusCode::REQUEST_TIMEOUT,
            Self::Conflict | Self::LeaseLapsed => StatusCode::CONFLICT,
            Self::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Self::Invalid => StatusCode::UNPROCESSABLE_ENTITY,
            Self::Overloaded | Self::Unavailable | Self::Damaged => StatusCode::SERVICE_UNAVAILABLE,
        }
    }

    #[cold]
    pub fn because(self, detail: impl Into<String>) -> Problem {
        let mut detail = detail.into();
        if detail.len() > MAX_DETAIL_BYTES {
            let head = detail.floor_char_boundary(MAX_DETAIL_BYTES / 2);
            let tail = detail.floor_char_boundary(detail.len() - MAX_DETAIL_BYTES / 2);
            detail = format!("{}...{}", &detail[..head], &detail[tail..]);
        }
        let problem = Problem {
            r#type: "about:blank",
            title: "",
            status: 0,
            detail,
            code: self,
        };
        problem.with_status(self.status())
    }
}

impl Problem {
    pub fn with_status(self, status: StatusCode) -> Self {
        Self {
            title: status.canonical_reason().unwrap_or_default(),
            status: status.as_u16(),
            ..self
        }
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::Invalid(_) => Code::Invalid,
            Error::UnknownSet(_) => Code::UnknownSet,
            Error::LeaseLapsed => Code::LeaseLapsed,
            Error::Conflict(_) => Code::Conflict,
            Error::TooLarge(_) => Code::TooLarge,
            Error::Unavailable(_) => Code::Unavailable,
            Error::Damaged { .. } => Code::Damaged,
        };
        code.because(error.to_string())
    }
}

impl IntoResponse for Problem {
    /// The response keeps the problem as an extension, for the log.
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.status).unwrap_or(self.code.status());
        let kind = [(header::CONTENT_TYPE, "application/problem+json")];
        let mut response = (status, kind, axum::Json(&self)).into_response();
        let advice = match status {
            StatusCode::SERVICE_UNAVAILABLE => Some((header::RETRY_AFTER, "1")),
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
            _ => None,
        };
        if let Some((name, value)) = advice {
            (response.headers_mut()).insert(name, HeaderValue::from_static(value));
        }
        response.extensions_mut().insert(self);
        response
    }
}
