//! Sends a long answer, so that a client which reads slowly or not at all holds up nobody.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::header;
use axum::response::Response;
use bytes::Bytes;
use futures_util::stream;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use super::buffers::{CONNECTION_BUFFER, charged};
use crate::service::admission::{Budget, LARGE_BODY, Permit, shrink};

/// While others wait for its memory, a reader must take `LARGE_BODY` bytes in this time.
const PATIENCE: Duration = Duration::from_secs(1);

/// A response's extension that holds its body, with the permit under which that was made.
#[derive(Clone)]
pub struct LongAnswer(Arc<(Vec<u8>, Permit)>);

impl LongAnswer {
    pub fn new(mut bytes: Vec<u8>, permit: Permit) -> Self {
        bytes.shrink_to_fit();
        Self(Arc::new((bytes, permit)))
    }
}

/// Makes the response's `LongAnswer`, if it has one, its body.
pub fn deliver(response: &mut Response, budget: &Arc<Budget>) {
    let answer = response.extensions_mut().remove::<LongAnswer>();
    let Some((bytes, work)) = answer.and_then(|answer| Arc::into_inner(answer.0)) else {
        return;
    };
    if let Some(permit) = budget.try_reserve_answer(bytes.len()) {
        *response.body_mut() = charged(bytes, permit).into();
        return;
    }
    (response.headers_mut()).insert(header::CONTENT_LENGTH, bytes.len().into());
    let (pieces, mut queue) = mpsc::channel(1);
    let permit = shrink(work, bytes.len());
    tokio::spawn(feed(bytes, permit, pieces, budget.clone()));
    *response.body_mut() = Body::from_stream(stream::poll_fn(move |cx| queue.poll_recv(cx)));
}

/// Giving up leaves the body short of its length, which closes the connection.
async fn feed(
    bytes: Vec<u8>,
    permit: Option<Permit>,
    pieces: mpsc::Sender<Result<Bytes, Infallible>>,
    budget: Arc<Budget>,
) {
    for stretch in bytes.chunks(LARGE_BODY) {
        let mut deadline = Instant::now() + PATIENCE;
        for piece in stretch.chunks(CONNECTION_BUFFER / 2) {
            loop {
                match timeout_at(deadline, pieces.reserve()).await {
                    Ok(Ok(room)) => break room.send(Ok(Bytes::copy_from_slice(piece))),
                    Ok(Err(_)) => return,
                    Err(_) if permit.iter().any(|permit| budget.is_wanted(permit)) => {
                        return tracing::warn!(
                            "cutting off a client that does not read its answer, as others wait \
                             for its part of `max_in_flight_bytes`"
                        );
                    }
                    Err(_) => deadline = Instant::now() + PATIENCE / 10,
                }
            }
        }
    }
}
