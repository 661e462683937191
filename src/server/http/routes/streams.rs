//! The long answers. An error on the way cuts the connection, so a stream that ends is whole.

use axum::body::Body;
use axum::http::{Version, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt};

use crate::Result;
use crate::server::http::budget::Permit;
use crate::server::http::call::Call;
use crate::server::http::json::{self, Key};
use crate::server::http::problem::{Answer, Code};

/// Stream every live key
///
/// Needs the admin token. Each line is one JSON value: a string, a number in an integer set, or
/// `{"hex": "..."}` for a key that is not UTF-8.
#[utoipa::path(
    get, path = "/export", tag = "keys",
    responses((status = 200, description = "One JSON value a line",
        content_type = "application/x-ndjson"))
)]
pub async fn export(call: Call) -> Answer {
    call.require_admin("an export")?;
    call.no_fields("it streams the whole set")?;
    let set = call.set().await?;
    let (turn, kind) = (take_turn(&call)?, set.rules().kind);
    let lines = set.export().await?.map_ok(move |keys| {
        let mut out = Vec::with_capacity(keys.iter().map(|key| key.len() + 3).sum());
        for key in &keys {
            json::write(&mut out, &Key(kind, key));
            out.push(b'\n');
        }
        out.into()
    });
    Ok(stream("application/x-ndjson", lines, turn))
}

/// Stream a backup of every set
///
/// Needs the admin token. `firstseen restore` reads it.
#[utoipa::path(
    get, path = "/backup", tag = "operations",
    responses((status = 200, description = "The backup", content_type = "application/octet-stream"))
)]
pub async fn backup(call: Call) -> Answer {
    call.require_admin("a backup")?;
    call.no_fields("it streams every set")?;
    let turn = take_turn(&call)?;
    let bytes = crate::backup::encode(call.app.engine.dump().await?);
    Ok(stream("application/octet-stream", bytes, turn))
}

fn take_turn(call: &Call) -> Answer<Permit> {
    if call.version < Version::HTTP_11 {
        return Err(Code::Malformed
            .because("HTTP/1.0 cannot tell a whole stream from a cut one: use HTTP/1.1"));
    }
    call.app.streams.clone().try_acquire_owned().map_err(|_| {
        Code::Overloaded.because("too many exports and backups are under way: retry when one ends")
    })
}

fn stream(
    kind: &'static str,
    pieces: impl Stream<Item = Result<Bytes>> + Send + 'static,
    turn: Permit,
) -> Response {
    let pieces = pieces.inspect(move |piece| {
        let _held_to_the_end = &turn;
        if let Err(error) = piece {
            tracing::warn!(detail = %error, "an export or a backup was cut short");
        }
    });
    ([(header::CONTENT_TYPE, kind)], Body::from_stream(pieces)).into_response()
}
