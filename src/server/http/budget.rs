//! The cap on bytes in flight.
//!
//! A request takes memory twice. While its body arrives, it pays for what has really come, so a
//! client that promises much and sends little holds little. Once whole, it pays in one step for all
//! that it will expand to. It never waits for the first kind while it holds the second, so the two
//! cannot deadlock. Small and large requests have pools of their own: a page's links never queue
//! behind an import.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::problem::{Answer, Code, Problem};

/// A body above this size is large.
pub const LARGE_BODY: usize = 256 << 10;

/// Work that expands past this size is large.
const LARGE_WORK: usize = 2 << 20;

/// The size of a connection's own buffer. A body or an answer that fits in it is not charged.
pub const CONNECTION_BUFFER: usize = 32 << 10;

/// A permit stands for this many bytes.
const UNIT: usize = 256;

pub type Permit = OwnedSemaphorePermit;

pub struct Budget {
    small_bodies: Inlet,
    large_bodies: Inlet,
    small_work: Pool,
    large_work: Pool,
}

impl Budget {
    pub fn new(bytes: usize, patience: Duration) -> Self {
        let eighths = |share: usize| Pool::new(bytes / 8 * share, patience);
        Self {
            small_bodies: Inlet::new(eighths(1)),
            large_bodies: Inlet::new(eighths(2)),
            small_work: eighths(3),
            large_work: eighths(2),
        }
    }

    /// Where a body of up to this length pays as it arrives.
    pub fn inlet(&self, length: usize) -> &Inlet {
        match length {
            0..=LARGE_BODY => &self.small_bodies,
            _ => &self.large_bodies,
        }
    }

    /// Room for a request's work. One that is larger than its pool runs alone there.
    pub async fn reserve(&self, bytes: usize) -> Answer<Permit> {
        let pool = match bytes {
            0..=LARGE_WORK => &self.small_work,
            _ => &self.large_work,
        };
        let units = units(bytes).min(pool.units);
        match pool.permits.clone().try_acquire_many_owned(units) {
            Ok(permit) => Ok(permit),
            Err(_) => Box::pin(pool.wait(pool.permits.clone().acquire_many_owned(units))).await,
        }
    }

    pub fn used_bytes(&self) -> usize {
        let used = |pool: &Pool| pool.units as usize - pool.permits.available_permits();
        self.pools().map(used).iter().sum::<usize>() * UNIT
    }

    pub fn waiting(&self) -> usize {
        self.pools().map(|p| p.waiting.load(Relaxed)).iter().sum()
    }

    fn pools(&self) -> [&Pool; 4] {
        let (small, large) = (&self.small_bodies.pool, &self.large_bodies.pool);
        [small, large, &self.small_work, &self.large_work]
    }
}

struct Pool {
    permits: Arc<Semaphore>,
    units: u32,
    waiting: AtomicUsize,
    patience: Duration,
}

impl Pool {
    fn new(bytes: usize, patience: Duration) -> Self {
        let units = units(bytes).max(1);
        Self {
            permits: Arc::new(Semaphore::new(units as usize)),
            units,
            waiting: AtomicUsize::new(0),
            patience,
        }
    }

    async fn wait<T, E>(&self, room: impl Future<Output = Result<T, E>>) -> Answer<T> {
        struct Waiter<'a>(&'a AtomicUsize);
        impl Drop for Waiter<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(1, Relaxed);
            }
        }
        self.waiting.fetch_add(1, Relaxed);
        let _waiter = Waiter(&self.waiting);
        let room = timeout(self.patience, room).await;
        room.ok().and_then(Result::ok).ok_or_else(overloaded)
    }
}

/// The memory for bodies that are arriving.
pub struct Inlet {
    pool: Pool,
    /// Half-read bodies could fill the pool and all wait for more, so one at a time may overdraw.
    overdraft: Arc<Semaphore>,
}

/// What one body has taken from its inlet.
#[derive(Default)]
pub struct Share {
    paid: Option<Permit>,
    overdraft: Option<Permit>,
}

impl Inlet {
    fn new(pool: Pool) -> Self {
        let overdraft = Arc::new(Semaphore::new(1));
        Self { pool, overdraft }
    }

    /// Whether requests are waiting for what others hold.
    pub fn is_contended(&self) -> bool {
        self.pool.waiting.load(Relaxed) > 0
    }

    /// Brings a share up to `bytes` in all.
    pub async fn grow(&self, share: &mut Share, bytes: usize) -> Answer<()> {
        if share.overdraft.is_some() {
            return Ok(());
        }
        // The pool serves in order, so a wait that it can never meet must not join its queue.
        let fits = units(bytes) <= self.pool.units;
        let held = share.paid.as_ref().map_or(0, Permit::num_permits);
        let (permits, units) = (&self.pool.permits, units(bytes).saturating_sub(held as u32));
        if let Ok(more) = permits.clone().try_acquire_many_owned(units) {
            share.add(more);
            return Ok(());
        }
        let room = async {
            tokio::select! {
                biased;
                more = permits.clone().acquire_many_owned(units), if fits => {
                    more.map(|more| share.add(more))
                }
                turn = self.overdraft.clone().acquire_owned() => {
                    turn.map(|turn| share.overdraft = Some(turn))
                }
            }
        };
        Box::pin(self.pool.wait(room)).await
    }
}

impl Share {
    fn add(&mut self, more: Permit) {
        match &mut self.paid {
            Some(paid) => paid.merge(more),
            None => self.paid = Some(more),
        }
    }
}

/// Bytes that keep what paid for them until their last copy is dropped.
pub fn charged(bytes: Vec<u8>, payment: impl Send + 'static) -> Bytes {
    struct Charged<P> {
        bytes: Vec<u8>,
        _payment: P,
    }
    impl<P> AsRef<[u8]> for Charged<P> {
        fn as_ref(&self) -> &[u8] {
            &self.bytes
        }
    }
    let _payment = payment;
    Bytes::from_owner(Charged { bytes, _payment })
}

/// An answer's body. A long one keeps its part of the request's permit until it has been sent.
pub fn answer_bytes(bytes: Vec<u8>, mut permit: Permit) -> Bytes {
    if bytes.len() <= CONNECTION_BUFFER {
        return bytes.into();
    }
    let kept = permit.num_permits().min(units(bytes.capacity()) as usize);
    charged(bytes, permit.split(kept))
}

pub fn overloaded() -> Problem {
    Code::Overloaded.because(
        "the server is overloaded and did nothing with this request: retry in a moment, send \
         less at once, or raise `max_in_flight_bytes`",
    )
}

fn units(bytes: usize) -> u32 {
    bytes.div_ceil(UNIT).try_into().unwrap_or(u32::MAX)
}
