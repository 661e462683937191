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
use crate::service::budget::{Budget, LARGE_BODY, Permit, shrink};

/// While other requests wait for an answer's memory, its client must read `LARGE_BODY` bytes in
/// this time.
const PATIENCE: Duration = Duration::from_secs(1);

/// Once a client is behind, how often to check whether other requests wait for its answer's memory.
const RECHECK: Duration = Duration::from_millis(100);

/// An answer is copied to its connection in pieces of this size.
const PIECE_BYTES: usize = CONNECTION_BUFFER / 2;

/// A response's extension that holds its body until `deliver` sends it. The `Arc` is there only
/// because an extension must be `Clone`.
#[derive(Clone)]
pub struct LongAnswer(Arc<PaidAnswer>);

struct PaidAnswer {
    bytes: Vec<u8>,
    /// The permit under which the request made the answer.
    work_permit: Permit,
}

impl LongAnswer {
    pub fn new(mut bytes: Vec<u8>, work_permit: Permit) -> Self {
        bytes.shrink_to_fit();
        Self(Arc::new(PaidAnswer { bytes, work_permit }))
    }
}

/// Makes the response's `LongAnswer`, if it has one, its body.
pub fn deliver(response: &mut Response, budget: &Arc<Budget>) {
    let Some(LongAnswer(answer)) = response.extensions_mut().remove() else {
        return;
    };
    let PaidAnswer { bytes, work_permit } =
        Arc::into_inner(answer).expect("a long answer is never cloned");

    // Only scans wait for the pool of answers, so there the client may take its time.
    if let Some(permit) = budget.try_reserve_answer(bytes.len()) {
        *response.body_mut() = charged(bytes, permit).into();
        return;
    }

    // That pool is full. The answer keeps part of its request's permit, and a task feeds it to the
    // connection, so that it can be dropped if other requests need the memory.
    response
        .headers_mut()
        .insert(header::CONTENT_LENGTH, bytes.len().into());
    let (pieces, mut queue) = mpsc::channel(1);
    let permit = shrink(work_permit, bytes.len());
    tokio::spawn(feed(bytes, permit, pieces, budget.clone()));
    *response.body_mut() = Body::from_stream(stream::poll_fn(move |cx| queue.poll_recv(cx)));
}

/// Sends `bytes` piece by piece, and gives up on a slow client if others wait for `permit`. The
/// body is then shorter than its Content-Length, which closes the connection.
async fn feed(
    bytes: Vec<u8>,
    permit: Option<Permit>,
    pieces: mpsc::Sender<Result<Bytes, Infallible>>,
    budget: Arc<Budget>,
) {
    let others_wait = || permit.as_ref().is_some_and(|held| budget.is_wanted(held));
    for stretch in bytes.chunks(LARGE_BODY) {
        let mut deadline = Instant::now() + PATIENCE;
        for piece in stretch.chunks(PIECE_BYTES) {
            let slot = loop {
                match timeout_at(deadline, pieces.reserve()).await {
                    Ok(Ok(slot)) => break slot,
                    Ok(Err(_closed)) => return,
                    Err(_elapsed) if others_wait() => {
                        tracing::warn!(
                            "cutting off a client that does not read its answer, as others wait \
                             for its part of `max_in_flight_bytes`"
                        );
                        return;
                    }
                    Err(_elapsed) => deadline = Instant::now() + RECHECK,
                }
            };
            slot.send(Ok(Bytes::copy_from_slice(piece)));
        }
    }
}
