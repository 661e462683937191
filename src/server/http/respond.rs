//! Turns the service's answers and errors into responses.

use axum::body::Body;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use serde::{Serialize, Serializer};

use super::buffers::CONNECTION_BUFFER;
use super::deliver::LongAnswer;
use crate::engine::Verdict;
use crate::model::KeyBatch;
use crate::service::budget::Permit;
use crate::service::{Answer, ByPosition};
use crate::wire::bodies::{KeysAnswer, field};
use crate::wire::json;
use crate::wire::problem::Problem;

/// The bytes to allow for an answer's braces and field name.
const ENVELOPE_BYTES: usize = 32;

/// An answer with one value for each key sent.
pub fn per_key<T: Serialize>(field: &'static str, answer: Answer<ByPosition<T>>) -> Response {
    let body = Columns {
        columns: &[(field, &answer.value)],
        keys: &answer.keys,
        single: answer.single,
    };
    presized_json(&body, estimated_bytes(&answer.keys), answer.permit)
}

/// The answer to a claim.
pub fn verdicts(answer: Answer<ByPosition<Verdict>>) -> Response {
    let body = Verdicts {
        verdicts: &answer.value,
        keys: &answer.keys,
        single: answer.single,
    };
    presized_json(&body, estimated_bytes(&answer.keys), answer.permit)
}

/// The answers to the claims of a merged request.
pub fn merged(answers: &[Answer<ByPosition<Verdict>, ()>], permit: Permit) -> Response {
    let mut claims = Vec::with_capacity(answers.len());
    let mut bytes = 0;
    for answer in answers {
        claims.push(Verdicts {
            verdicts: &answer.value,
            keys: &answer.keys,
            single: answer.single,
        });
        bytes += estimated_bytes(&answer.keys);
    }
    let body = KeysAnswer {
        fields: &[(field::ANSWERS, claims)],
        rejected: &[],
    };
    presized_json(&body, bytes, permit)
}

/// An answer with one number for the whole request.
pub fn count(field: &'static str, answer: Answer<u64>) -> Response {
    let body = KeysAnswer {
        fields: &[(field, answer.value)],
        rejected: answer.keys.rejected(),
    };
    json(&body, answer.permit)
}

/// About the length of an answer with a flag for each key, and another for each version.
fn estimated_bytes(keys: &KeyBatch) -> usize {
    let columns = if keys.versions().is_some() { 2 } else { 1 };
    columns * "false,".len() * keys.positions()
}

/// Serialises as the column `new`, with `changed` beside it if the request has versions.
struct Verdicts<'a> {
    verdicts: &'a ByPosition<Verdict>,
    keys: &'a KeyBatch,
    single: bool,
}

impl Verdicts<'_> {
    fn column(&self, test: fn(Verdict) -> bool) -> ByPosition<bool> {
        self.verdicts
            .iter()
            .map(|verdict| verdict.map(test))
            .collect()
    }
}

impl Serialize for Verdicts<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let Self { keys, single, .. } = *self;
        let new = self.column(Verdict::is_new);
        if keys.versions().is_none() {
            let columns = &[(field::NEW, &new)];
            return Columns {
                columns,
                keys,
                single,
            }
            .serialize(out);
        }
        let changed = self.column(|verdict| verdict == Verdict::Changed);
        let columns = &[(field::NEW, &new), (field::CHANGED, &changed)];
        Columns {
            columns,
            keys,
            single,
        }
        .serialize(out)
    }
}

/// Named lists, each with one value for each key sent.
struct Columns<'a, T, const N: usize> {
    columns: &'a [(&'static str, &'a ByPosition<T>); N],
    keys: &'a KeyBatch,
    /// Whether the request had one key in place of a list. Each column is then a bare value.
    single: bool,
}

impl<T: Serialize, const N: usize> Serialize for Columns<'_, T, N> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let rejected = self.keys.rejected();
        if self.single {
            let fields = &self.columns.map(|(field, column)| (field, column.first()));
            return KeysAnswer { fields, rejected }.serialize(out);
        }
        let fields = self.columns;
        KeysAnswer { fields, rejected }.serialize(out)
    }
}

/// A JSON answer that was made under `permit`.
pub fn json(value: &impl Serialize, permit: Permit) -> Response {
    presized_json(value, 0, permit)
}

fn presized_json(value: &impl Serialize, estimated_bytes: usize, permit: Permit) -> Response {
    let mut out = Vec::with_capacity(estimated_bytes + ENVELOPE_BYTES);
    json::write(&mut out, value);
    whole("application/json", out, permit)
}

/// An answer that was made under `permit`. A short answer releases the permit now. A long one keeps
/// it, and has no body until the gate calls `deliver`.
pub fn whole(content_type: &'static str, bytes: Vec<u8>, permit: Permit) -> Response {
    let mut response = Response::new(Body::empty());
    if bytes.len() <= CONNECTION_BUFFER {
        *response.body_mut() = bytes.into();
    } else {
        let answer = LongAnswer::new(bytes, permit);
        response.extensions_mut().insert(answer);
    }
    let content_type = HeaderValue::from_static(content_type);
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, content_type);
    response
}

/// A streamed answer. An error in `pieces` cuts the connection, so a stream that ends properly is
/// complete.
pub fn stream(
    content_type: &'static str,
    pieces: impl Stream<Item = crate::Result<Bytes>> + Send + 'static,
) -> Response {
    let pieces = pieces.map_err(|error| {
        tracing::warn!(detail = %error, "an export or a backup was cut short");
        error
    });
    let headers = [(header::CONTENT_TYPE, content_type)];
    (headers, Body::from_stream(pieces)).into_response()
}

impl IntoResponse for Problem {
    /// The response keeps the problem as an extension, for the log.
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let content_type = [(header::CONTENT_TYPE, "application/problem+json")];
        let mut response = (status, content_type, axum::Json(&self)).into_response();

        let headers = response.headers_mut();
        if status == StatusCode::SERVICE_UNAVAILABLE {
            headers.insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        } else if status == StatusCode::UNAUTHORIZED {
            headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response.extensions_mut().insert(self);
        response
    }
}
