//! Errors as RFC 9457 problem documents.

use std::borrow::Cow;

use http::StatusCode;
use serde::{Deserialize, Serialize};

use crate::Error;

/// A longer detail loses its middle. It may quote the request, which can be megabytes long.
const MAX_DETAIL_BYTES: usize = 1000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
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

#[derive(Debug, Clone, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Problem {
    /// Always `about:blank`: `code` tells the kinds apart.
    #[schema(value_type = String)]
    r#type: Cow<'static, str>,
    #[schema(value_type = String)]
    title: Cow<'static, str>,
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

    /// A problem with this code, its usual status and this detail.
    #[cold]
    pub fn because(self, detail: impl Into<String>) -> Problem {
        let mut detail = detail.into();
        if detail.len() > MAX_DETAIL_BYTES {
            let head = detail.floor_char_boundary(MAX_DETAIL_BYTES / 2);
            let tail = detail.floor_char_boundary(detail.len() - MAX_DETAIL_BYTES / 2);
            detail = format!("{}...{}", &detail[..head], &detail[tail..]);
        }

        let status = self.status();
        Problem {
            r#type: "about:blank".into(),
            title: title(status),
            status: status.as_u16(),
            detail,
            code: self,
        }
    }
}

impl Problem {
    /// Replaces the status that the code usually has.
    pub fn with_status(self, status: StatusCode) -> Self {
        Self {
            title: title(status),
            status: status.as_u16(),
            ..self
        }
    }
}

fn title(status: StatusCode) -> Cow<'static, str> {
    status.canonical_reason().unwrap_or_default().into()
}

impl From<Error> for Problem {
    /// Where the remedy is another request, the detail names it.
    fn from(error: Error) -> Self {
        let detail = error.to_string();
        match error {
            Error::Invalid(_) => Code::Invalid.because(detail),
            Error::AmbiguousPrefix => {
                Code::Invalid.because(detail.replace("an export", "GET /export"))
            }
            Error::UnknownSet(name) => {
                Code::UnknownSet.because(format!("{detail} with PUT /sets/{name}"))
            }
            Error::LeaseLapsed => Code::LeaseLapsed.because(format!("{detail} with POST /leases")),
            Error::Forbidden(_) => Code::Forbidden.because(detail),
            Error::Conflict(_) => Code::Conflict.because(detail),
            Error::TooLarge(_) => Code::TooLarge.because(detail),
            Error::Overloaded(_) => Code::Overloaded.because(detail),
            Error::Damaged { .. } => Code::Damaged.because(detail),
            Error::Unavailable(_) | Error::Tls(_) | Error::UnexpectedAnswer(_) => {
                Code::Unavailable.because(detail)
            }
        }
    }
}
