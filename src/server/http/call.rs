//! What every handler takes: an admitted request with its whole body.

use std::sync::Arc;

use axum::extract::{FromRequest, Query, Request};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderName, Uri, Version};
use bytes::Bytes;
use http_body_util::BodyExt;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::App;
use super::access::Role;
use super::json::{bad_json, object_text};
use super::operation::split;
use super::problem::{Answer, Code, Problem};
use crate::engine::KeySet;

const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");

/// The limit on a body that holds settings and no keys.
const MAX_SETTINGS_BYTES: usize = 128 << 10;

pub struct Call {
    pub app: Arc<App>,
    pub body: Bytes,
    pub version: Version,
    uri: Uri,
    headers: HeaderMap,
}

impl FromRequest<Arc<App>> for Call {
    type Rejection = Problem;

    async fn from_request(request: Request, app: &Arc<App>) -> Answer<Self> {
        let (head, mut body) = request.into_parts();
        // The gate has read the body, and passes it on in one piece.
        let piece = body
            .frame()
            .await
            .and_then(|frame| frame.ok()?.into_data().ok());
        Ok(Self::new(app, head, piece.unwrap_or_default()))
    }
}

impl Call {
    pub fn new(app: &Arc<App>, head: Parts, body: Bytes) -> Self {
        Self {
            app: app.clone(),
            body,
            version: head.version,
            uri: head.uri,
            headers: head.headers,
        }
    }

    pub fn set_name(&self) -> &str {
        split(self.uri.path()).0
    }

    pub async fn set(&self) -> Answer<Arc<dyn KeySet>> {
        Ok(self.app.engine.set(self.set_name()).await?)
    }

    /// The `{id}` of `/leases/{id}`.
    pub fn lease_in_path(&self) -> &str {
        let rest = split(self.uri.path()).1;
        rest.split('/').nth(2).unwrap_or_default()
    }

    pub fn is_admin(&self) -> bool {
        matches!(self.app.access.role(&self.headers), Ok(Role::Admin))
    }

    pub fn require_admin(&self, action: &str) -> Answer<()> {
        match self.is_admin() {
            true => Ok(()),
            false => Err(needs_admin(action)),
        }
    }

    pub fn idempotency_key(&self) -> Answer<Option<&[u8]>> {
        match self.headers.get(IDEMPOTENCY_KEY).map(|key| key.as_bytes()) {
            // Every client with an unset variable would pass for the same request.
            Some(b"" | b"\"\"") => Err(Code::Malformed.because(
                "`Idempotency-Key` is empty: send fresh random text, or leave the header out",
            )),
            key => Ok(key),
        }
    }

    pub fn query<T: DeserializeOwned + Default>(&self) -> Answer<T> {
        if self.uri.query().is_none() {
            return Ok(T::default());
        }
        match Query::try_from_uri(&self.uri) {
            Ok(Query(query)) => Ok(query),
            Err(error) => Err(Code::Malformed.because(error.body_text())),
        }
    }

    /// Refuses fields that would be ignored, as their sender expects something else to happen.
    pub fn no_fields(&self, instead: &str) -> Answer<()> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Nothing {}
        match self.settings() {
            Ok(Nothing {}) => Ok(()),
            Err(Problem { code, detail, .. }) => {
                Err(code.because(format!("this request takes no body ({detail}): {instead}")))
            }
        }
    }

    /// A body that holds no keys. An empty one stands for `{}`.
    pub fn settings<T: DeserializeOwned>(&self) -> Answer<T> {
        if self.body.len() > MAX_SETTINGS_BYTES {
            return Err(Code::TooLarge.because(format!(
                "this path takes a few settings, in a body of at most {MAX_SETTINGS_BYTES} bytes"
            )));
        }
        let text = match self.body.trim_ascii() {
            b"" => "{}",
            _ => object_text(&self.body)?,
        };
        let mut reader = serde_json::Deserializer::from_str(text);
        let value = serde_path_to_error::deserialize(&mut reader).map_err(|error| {
            let field = error.path().iter().next().map(ToString::to_string);
            bad_json(field.as_deref(), error.inner())
        })?;
        reader.end().map_err(|error| bad_json(None, &error))?;
        Ok(value)
    }
}

pub fn needs_admin(action: &str) -> Problem {
    Code::Forbidden.because(format!(
        "{action} needs the admin token (FIRSTSEEN_ADMIN_TOKEN), and this is the worker token"
    ))
}
