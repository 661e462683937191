//! Reads a request's body within the limits on its size, its time and the server's memory.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming};
use tokio::time::{Instant, timeout_at};

use super::app::App;
use super::buffers::charged;
use crate::service::COPIES;
use crate::service::budget::{BodyCharge, BodyPool, LARGE_BODY, overloaded};
use crate::wire::problem::{Code, Problem};

/// How often to check on a body while nothing of it arrives.
const TICK: Duration = Duration::from_millis(100);

/// A body is slow if this many checks find it idle before it brings another `LARGE_BODY` bytes.
const SLOW_TICKS: u32 = 10;

/// A full buffer grows to this many times the bytes received so far.
const GROWTH: usize = 4;

/// Reads the whole body. Its buffer is charged to the memory budget as it grows, and stays charged
/// until the returned bytes are dropped.
pub async fn receive(app: &App, mut body: Incoming) -> Result<Bytes, Problem> {
    let budget = &app.service.budget;
    let declared = body.size_hint().exact();
    let max_length = max_length(app, declared)?;
    // The length that the body is expected to stay within, which selects its pool. A body of
    // unknown length counts as small until it proves otherwise.
    let mut expected = match declared {
        Some(_) => max_length,
        None => max_length.min(LARGE_BODY),
    };

    let mut pace = Pace::new(app.options.body_timeout);
    let mut buffer = Vec::new();
    let mut charge = BodyCharge::default();
    while !body.is_end_stream() {
        let charged_pool = if buffer.is_empty() {
            None
        } else {
            Some(budget.body_pool(expected))
        };
        let Some(piece) = pace.next_piece(&mut body, charged_pool).await? else {
            break;
        };
        let length = buffer.len() + piece.len();
        if length > max_length {
            return Err(too_large(app));
        }
        check_fits_memory(app, length)?;
        // A body that comes in one piece stays in the connection's buffer, and is not charged.
        if buffer.is_empty() && body.is_end_stream() {
            return Ok(piece);
        }

        if length > buffer.capacity() {
            let asked = Instant::now();
            // A body that proves large keeps its charge in the small pool until the large pool has
            // granted memory for all of it.
            let _small_charge = if length > expected {
                expected = max_length;
                Some(std::mem::take(&mut charge))
            } else {
                None
            };
            let capacity = expected.min(length.saturating_mul(GROWTH));
            budget
                .body_pool(expected)
                .grow(&mut charge, capacity)
                .await?;
            pace.excuse(asked.elapsed());
            buffer.reserve_exact(capacity - buffer.len());
        }
        debug_assert!(
            length <= buffer.capacity(),
            "the buffer grows only after it has been charged"
        );
        buffer.extend_from_slice(&piece);
    }

    if buffer.is_empty() {
        return Ok(Bytes::new());
    }
    Ok(charged(buffer, charge))
}

/// The most bytes that the body may bring. Fails at once if its `declared` length is past a limit.
fn max_length(app: &App, declared: Option<u64>) -> Result<usize, Problem> {
    let limit = app.options.max_body_bytes;
    let Some(declared) = declared else {
        return Ok(limit as usize);
    };
    if declared > limit {
        return Err(too_large(app));
    }
    check_fits_memory(app, declared as usize)?;
    Ok(declared as usize)
}

/// Fails if the server could never find the memory to work on a body of this length.
fn check_fits_memory(app: &App, length: usize) -> crate::Result<()> {
    app.service.budget.check_fits(length.saturating_mul(COPIES))
}

/// Enforces the body's deadline, and a minimum speed while other requests wait for its memory. It
/// counts the checks that find the socket empty, not the time, so that a busy server does not blame
/// the sender.
struct Pace {
    deadline: Instant,
    next_tick: Instant,
    /// The checks that found nothing since the sender last proved its speed.
    idle_ticks: u32,
    /// The bytes received since then. `LARGE_BODY` of them are the next proof.
    bytes: usize,
}

impl Pace {
    fn new(limit: Duration) -> Self {
        let now = Instant::now();
        Self {
            deadline: now + limit,
            next_tick: now + TICK,
            idle_ticks: 0,
            bytes: 0,
        }
    }

    /// Extends the deadline by time spent waiting for memory, which is not the sender's fault.
    fn excuse(&mut self, waited: Duration) {
        self.deadline += waited;
    }

    /// The body's next bytes, or `None` at its end. `charged_pool` is the pool that the body has
    /// taken memory from, if it has taken any.
    async fn next_piece(
        &mut self,
        body: &mut Incoming,
        charged_pool: Option<&BodyPool>,
    ) -> Result<Option<Bytes>, Problem> {
        let frame = loop {
            if let Poll::Ready(frame) = within_two_polls(body).await {
                break frame;
            }
            if let Ok(frame) = timeout_at(self.next_tick, body.frame()).await {
                break frame;
            }
            // Before blaming the sender, let the connection hand over what is already in the
            // socket.
            tokio::task::yield_now().await;
            self.next_tick = Instant::now() + TICK;
            match body.frame().now_or_never() {
                Some(frame) => break frame,
                None => self.note_idle(charged_pool)?,
            }
        };

        let piece = match frame {
            None => return Ok(None),
            // A frame of trailers counts as an empty piece.
            Some(Ok(frame)) => frame.into_data().unwrap_or_default(),
            Some(Err(_)) => {
                return Err(Code::Malformed
                    .because("the body was cut short or wrongly framed: send it again"));
            }
        };
        self.bytes += piece.len();
        if self.bytes >= LARGE_BODY {
            self.idle_ticks = 0;
            self.bytes = 0;
        }
        Ok(Some(piece))
    }

    /// Counts a check that found nothing, and fails if the body is now late or too slow.
    fn note_idle(&mut self, charged_pool: Option<&BodyPool>) -> Result<(), Problem> {
        if Instant::now() >= self.deadline {
            return Err(Code::Timeout.because(
                "the body took too long to arrive: send smaller batches, or raise `body_timeout`",
            ));
        }
        self.idle_ticks = self.idle_ticks.saturating_add(1);
        if self.idle_ticks >= SLOW_TICKS && charged_pool.is_some_and(BodyPool::is_contended) {
            return Err(overloaded().into());
        }
        Ok(())
    }
}

/// Polls for the next frame twice, yielding in between. hyper hands over the bytes that came with
/// the headers just after the first poll, so most small bodies need no timer.
async fn within_two_polls(body: &mut Incoming) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
    let mut is_first = true;
    poll_fn(|cx| {
        let polled = Pin::new(&mut *body).poll_frame(cx);
        if polled.is_pending() && is_first {
            is_first = false;
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(polled)
    })
    .await
}

fn too_large(app: &App) -> Problem {
    Code::TooLarge.because(format!(
        "the body is larger than the limit of {} bytes: send smaller batches, or raise \
         `max_body_bytes`",
        app.options.max_body_bytes
    ))
}
