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
use crate::service::admission::{BodyCharge, BodyPool, LARGE_BODY, overloaded};
use crate::wire::problem::{Code, Problem};

/// How often an arriving body is checked for having brought nothing.
const TICK: Duration = Duration::from_millis(100);

/// A body that fails this many checks before it brings another `LARGE_BODY` bytes is slow.
const SLOW_TICKS: u32 = 10;

pub async fn receive(app: &App, mut body: Incoming) -> Result<Bytes, Problem> {
    let (budget, limit) = (&app.service.budget, app.options.max_body_bytes);
    let declared = body.size_hint().exact();
    if declared.is_some_and(|length| length > limit) {
        return Err(too_large(app));
    }
    let check_fits = |length: usize| budget.check_fits(length.saturating_mul(COPIES));
    check_fits(declared.unwrap_or(0) as usize)?;
    let most = declared.unwrap_or(limit) as usize;
    // A body of unknown length counts as small until it proves otherwise.
    let mut bound = declared.map_or(most.min(LARGE_BODY), |_| most);
    let mut pace = Pace::new(app.options.body_timeout);
    let (mut buffer, mut charge) = (Vec::new(), BodyCharge::default());
    while !body.is_end_stream() {
        let holds = (!buffer.is_empty()).then(|| budget.body_pool(bound));
        let Some(piece) = pace.next(&mut body, holds).await? else {
            break;
        };
        let length = buffer.len() + piece.len();
        if length > most {
            return Err(too_large(app));
        }
        check_fits(length)?;
        if buffer.is_empty() && body.is_end_stream() {
            return Ok(piece);
        }
        if length > buffer.capacity() {
            let asked = Instant::now();
            // It stays charged to the small pool until the large one has room for all of it.
            let _outgrown = (length > bound).then(|| {
                bound = most;
                std::mem::take(&mut charge)
            });
            let room = bound.min(length.saturating_mul(4));
            budget.body_pool(bound).grow(&mut charge, room).await?;
            pace.excuse(asked.elapsed());
            buffer.reserve_exact(room - buffer.len());
        }
        buffer.extend_from_slice(&piece);
    }
    Ok(if buffer.is_empty() {
        Bytes::new()
    } else {
        charged(buffer, charge)
    })
}

/// Enforces the body's deadline, and a minimum speed while other requests wait for its memory. It
/// samples the socket instead of timing it, so that a busy server does not blame the sender.
struct Pace {
    deadline: Instant,
    next_tick: Instant,
    /// Since the sender last proved its speed: the checks that it failed, and the bytes it brought.
    idle_ticks: u32,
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

    /// Time spent waiting for memory is not the sender's fault.
    fn excuse(&mut self, waited: Duration) {
        self.deadline += waited;
    }

    /// `holds` is the pool that the body has taken memory from.
    async fn next(
        &mut self,
        body: &mut Incoming,
        holds: Option<&BodyPool>,
    ) -> Result<Option<Bytes>, Problem> {
        let frame = loop {
            if let Some(frame) = within_two_polls(body).await {
                break frame;
            }
            if let Ok(frame) = timeout_at(self.next_tick, body.frame()).await {
                break frame;
            }
            // The connection gets a turn to hand over what is already in the socket.
            tokio::task::yield_now().await;
            self.next_tick = Instant::now() + TICK;
            match body.frame().now_or_never() {
                Some(frame) => break frame,
                None => self.note_idle(holds)?,
            }
        };
        let frame = frame.transpose().map_err(|_| {
            Code::Malformed.because("the body was cut short or wrongly framed: send it again")
        })?;
        let piece = frame.map(|frame| frame.into_data().unwrap_or_default());
        self.bytes += piece.as_ref().map_or(0, Bytes::len);
        if self.bytes >= LARGE_BODY {
            (self.idle_ticks, self.bytes) = (0, 0);
        }
        Ok(piece)
    }

    fn note_idle(&mut self, holds: Option<&BodyPool>) -> Result<(), Problem> {
        if Instant::now() >= self.deadline {
            return Err(Code::Timeout.because(
                "the body took too long to arrive: send smaller batches, or raise `body_timeout`",
            ));
        }
        self.idle_ticks = self.idle_ticks.saturating_add(1);
        if self.idle_ticks >= SLOW_TICKS && holds.is_some_and(BodyPool::is_contended) {
            return Err(overloaded().into());
        }
        Ok(())
    }
}

/// What came with the head is handed over just after the first poll, and so needs no timer.
async fn within_two_polls(body: &mut Incoming) -> Option<Option<hyper::Result<Frame<Bytes>>>> {
    let mut is_first = true;
    poll_fn(|cx| match Pin::new(&mut *body).poll_frame(cx) {
        Poll::Pending if std::mem::take(&mut is_first) => {
            cx.waker().wake_by_ref();
            Poll::Pending
        }
        Poll::Pending => Poll::Ready(None),
        Poll::Ready(frame) => Poll::Ready(Some(frame)),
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
