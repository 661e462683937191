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
use crate::service::admission::Permit;
use crate::service::{Answer, ByPosition};
use crate::wire::bodies::{KeysAnswer, field};
use crate::wire::json;
use crate::wire::problem::Problem;

pub fn per_key<T: Serialize>(field: &'static str, answer: Answer<ByPosition<T>>) -> Response {
    let columns = Columns(&[(field, &answer.value)], &answer.keys, answer.single);
    with_permit(&columns, room(&answer.keys), answer.permit)
}

pub fn verdicts(answer: Answer<ByPosition<Verdict>>) -> Response {
    let verdicts = Verdicts(&answer.value, &answer.keys, answer.single);
    with_permit(&verdicts, room(&answer.keys), answer.permit)
}

pub fn merged(answers: &[Answer<ByPosition<Verdict>, ()>], permit: Permit) -> Response {
    let each = (answers.iter()).map(|answer| Verdicts(&answer.value, &answer.keys, answer.single));
    let room = answers.iter().map(|answer| room(&answer.keys)).sum();
    let body = KeysAnswer(&[(field::ANSWERS, Vec::from_iter(each))], &[]);
    with_permit(&body, room, permit)
}

/// About the length of an answer with a flag for each key, and another for each version.
fn room(keys: &KeyBatch) -> usize {
    let columns = if keys.versions().is_some() { 2 } else { 1 };
    columns * "false,".len() * keys.positions()
}

/// `new`, and `changed` beside it if the request has versions. The rest is as in `Columns`.
struct Verdicts<'a>(&'a ByPosition<Verdict>, &'a KeyBatch, bool);

impl Serialize for Verdicts<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let Self(verdicts, keys, single) = *self;
        let column =
            |is: fn(Verdict) -> bool| Vec::from_iter(verdicts.iter().map(|one| one.map(is)));
        let new = column(Verdict::is_new);
        if keys.versions().is_none() {
            return Columns(&[(field::NEW, &new)], keys, single).serialize(out);
        }
        let changed = column(|verdict| verdict == Verdict::Changed);
        let both = [(field::NEW, &new), (field::CHANGED, &changed)];
        Columns(&both, keys, single).serialize(out)
    }
}

/// Named lists with one value for each of these keys. If the flag is set, the request had a single
/// key, and each value stands alone.
struct Columns<'a, T, const N: usize>(
    &'a [(&'static str, &'a ByPosition<T>); N],
    &'a KeyBatch,
    bool,
);

impl<T: Serialize, const N: usize> Serialize for Columns<'_, T, N> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let Self(columns, keys, single) = *self;
        if single {
            let values = columns.map(|(field, column)| (field, column.first()));
            return KeysAnswer(&values, keys.rejected()).serialize(out);
        }
        KeysAnswer(columns, keys.rejected()).serialize(out)
    }
}

pub fn count(field: &'static str, answer: Answer<u64>) -> Response {
    let body = KeysAnswer(&[(field, answer.value)], answer.keys.rejected());
    with_permit(&body, 0, answer.permit)
}

/// JSON of about `room` bytes.
pub fn with_permit(value: &impl Serialize, room: usize, permit: Permit) -> Response {
    let mut out = Vec::with_capacity(room + 32);
    json::write(&mut out, value);
    whole("application/json", out, permit)
}

/// An answer that was made under `permit`. The gate sends a long one through `deliver`.
pub fn whole(kind: &'static str, bytes: Vec<u8>, permit: Permit) -> Response {
    let mut response = Response::new(Body::empty());
    if bytes.len() <= CONNECTION_BUFFER {
        *response.body_mut() = bytes.into();
    } else {
        response
            .extensions_mut()
            .insert(LongAnswer::new(bytes, permit));
    }
    (response.headers_mut()).insert(header::CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}

/// An error on the way cuts the connection, so a stream that ends is whole.
pub fn stream(
    kind: &'static str,
    pieces: impl Stream<Item = crate::Result<Bytes>> + Send + 'static,
) -> Response {
    let pieces = pieces.inspect_err(
        |error| tracing::warn!(detail = %error, "an export or a backup was cut short"),
    );
    ([(header::CONTENT_TYPE, kind)], Body::from_stream(pieces)).into_response()
}

impl IntoResponse for Problem {
    /// The response keeps the problem as an extension, for the log.
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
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
