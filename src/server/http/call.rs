//! What every handler takes: an authenticated request with its whole body.

use axum::extract::Query;
use axum::http::Version;
use axum::http::request::Parts;
use bytes::Bytes;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::app::App;
use crate::service::{Role, SetService};
use crate::wire::parse::{KeysBody, Shape};
use crate::wire::problem::{Code, Problem};
use crate::wire::{IDEMPOTENCY_KEY, json};

pub struct Call<'a> {
    pub app: &'a App,
    pub role: Role,
    pub head: &'a Parts,
    pub body: Bytes,
    pub path: PathParams<'a>,
}

/// The variable parts of a path. `set` is `default` if the path names none, and `lease` is empty.
#[derive(Clone, Copy)]
pub struct PathParams<'a> {
    pub set: &'a str,
    pub lease: &'a str,
}

impl<'a> Call<'a> {
    pub async fn set(&self) -> crate::Result<SetService<'a>> {
        self.app.service.set(self.role, self.path.set).await
    }

    /// Takes the body, so that its memory is freed as soon as its keys have been read.
    pub fn keys(&mut self, shape: Shape) -> KeysBody {
        KeysBody {
            shape,
            bytes: std::mem::take(&mut self.body),
        }
    }

    pub fn idempotency_key(&self) -> Result<Option<&'a [u8]>, Problem> {
        let header = self.head.headers.get(IDEMPOTENCY_KEY);
        match header.map(|key| key.as_bytes()) {
            // An empty key usually comes from an unset variable. All clients with that mistake
            // would look like retries of each other.
            Some(b"" | b"\"\"") => Err(Code::Malformed.because(
                "`Idempotency-Key` is empty: send fresh random text, or leave the header out",
            )),
            key => Ok(key),
        }
    }

    pub fn query<T: DeserializeOwned>(&self) -> Result<T, Problem> {
        match Query::try_from_uri(&self.head.uri) {
            Ok(Query(query)) => Ok(query),
            Err(error) => Err(Code::Malformed.because(error.body_text())),
        }
    }

    /// Refuses a body with fields, on a route that would ignore them: their sender expects
    /// something else to happen. `instead` tells the sender what to do.
    pub fn no_fields(&self, instead: &str) -> Result<(), Problem> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Nothing {}
        match json::settings(&self.body) {
            Ok(Nothing {}) => Ok(()),
            Err(Problem { code, detail, .. }) => {
                Err(code.because(format!("this request takes no body ({detail}): {instead}")))
            }
        }
    }

    pub fn check_can_stream(&self) -> Result<(), Problem> {
        if self.head.version < Version::HTTP_11 {
            return Err(Code::Malformed
                .because("HTTP/1.0 cannot tell a whole stream from a cut one: use HTTP/1.1"));
        }
        Ok(())
    }
}
