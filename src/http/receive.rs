//! Reads a request's body within the limits on its size, its time and the server's memory.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use tokio::time::{Instant, timeout_at};

use super::App;
use super::budget::{Inlet, LARGE_BODY, Share, charged, overloaded};
use super::problem::{Answer, Code, Problem};

/// While others wait for memory, a body must bring `LARGE_BODY` bytes in each such stretch.
const STRETCH: Duration = Duration::from_secs(1);

pub async fn receive(app: &App, mut body: Incoming) -> Answer<Bytes> {
    let limit = app.settings.max_body_bytes.0;
    let declared = body.size_hint().exact();
    if declared.is_some_and(|length| length > limit) {
        return Err(too_large(app));
    }
    let most = declared.unwrap_or(limit) as usize;
    // A body of unknown length counts as small until it proves otherwise.
    let mut bound = declared.map_or(most.min(LARGE_BODY), |_| most);
    let mut pace = Pace::new(app.settings.body_timeout.0);
    let (mut buffer, mut share) = (Vec::new(), Share::default());
    while !body.is_end_stream() {
        let holds = (!buffer.is_empty()).then(|| app.budget.inlet(bound));
        let Some(piece) = pace.next(&mut body, holds).await? else {
            break;
        };
        let length = buffer.len() + piece.len();
        if length > most {
            return Err(too_large(app));
        }
        if buffer.is_empty() && body.is_end_stream() {
            return Ok(piece);
        }
        if length > buffer.capacity() {
            let asked = Instant::now();
            // What it took as a small body stays paid until the large inlet has room for it all.
            let _outgrown = (length > bound).then(|| {
                bound = most;
                std::mem::take(&mut share)
            });
            let room = bound.min(length.saturating_mul(4));
            app.budget.inlet(bound).grow(&mut share, room).await?;
            pace.excuse(asked.elapsed());
            buffer.reserve_exact(room - buffer.len());
        }
        buffer.extend_from_slice(&piece);
    }
    Ok(match buffer.is_empty() {
        true => Bytes::new(),
        false => charged(buffer, share),
    })
}

/// Holds a sender to the body's deadline, and to a least speed while it is in others' way.
struct Pace {
    deadline: Instant,
    stretch_end: Instant,
    stretch_bytes: usize,
}

impl Pace {
    fn new(limit: Duration) -> Self {
        let now = Instant::now();
        Self {
            deadline: now + limit,
            stretch_end: now + STRETCH,
            stretch_bytes: 0,
        }
    }

    /// Time spent waiting for the server is not the sender's fault.
    fn excuse(&mut self, waited: Duration) {
        self.deadline += waited;
        self.stretch_end += waited;
    }

    async fn next(&mut self, body: &mut Incoming, holds: Option<&Inlet>) -> Answer<Option<Bytes>> {
        loop {
            match timeout_at(self.deadline.min(self.stretch_end), body.frame()).await {
                Ok(None) => return Ok(None),
                Ok(Some(Ok(frame))) => {
                    let piece = frame.into_data().unwrap_or_default();
                    self.stretch_bytes += piece.len();
                    return Ok(Some(piece));
                }
                Ok(Some(Err(_))) => {
                    return Err(Code::Malformed
                        .because("the body was cut short or wrongly framed: send it again"));
                }
                Err(_) => self.end_stretch(holds)?,
            }
        }
    }

    fn end_stretch(&mut self, holds: Option<&Inlet>) -> Answer<()> {
        let now = Instant::now();
        if now >= self.deadline {
            return Err(Code::Timeout.because(
                "the body took too long to arrive: send smaller batches, or raise `body_timeout`",
            ));
        }
        if self.stretch_bytes < LARGE_BODY && holds.is_some_and(Inlet::is_contended) {
            return Err(overloaded());
        }
        (self.stretch_end, self.stretch_bytes) = (now + STRETCH, 0);
        Ok(())
    }
}

fn too_large(app: &App) -> Problem {
    Code::TooLarge.because(format!(
        "the body is larger than the limit of {} bytes: send smaller batches, or raise \
         `max_body_bytes`",
        app.settings.max_body_bytes.0
    ))
}
