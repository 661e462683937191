//! Admission: the cap on the memory of all requests under way.
//!
//! A request is charged twice. While its body arrives, it is charged for the bytes received so far,
//! so a client that announces a large body and sends little holds little. Once the body is whole,
//! it is charged in one step for all the work that it will expand to. It never waits for the first
//! kind of memory while it holds the second, so the two cannot deadlock. Small and large requests
//! have separate pools, so a page's links never queue behind an import.
//!
//! A long answer moves to a pool of its own, so that a client which does not read holds up nobody.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures_util::stream::{BoxStream, StreamExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::model::memory::{LISTED_SET_BYTES, RequestMemory};
use crate::util::Size;
use crate::{Error, Result};

/// A body above this size is large.
pub const LARGE_BODY: usize = 256 << 10;

/// Work that expands past this size is large.
const LARGE_WORK: usize = 2 << 20;

/// A permit stands for this many bytes.
const UNIT: usize = 256;

pub type Permit = OwnedSemaphorePermit;

pub struct Budget {
    small_bodies: BodyPool,
    large_bodies: BodyPool,
    small_work: Pool,
    large_work: Pool,
    answers: Pool,
    listings: Pool,
    streams: Arc<Semaphore>,
    pub memory: RequestMemory,
}

impl Budget {
    pub fn new(memory: RequestMemory, patience: Duration) -> Self {
        let eighths = |share: usize| Pool::new(memory.in_flight / 8 * share, patience);
        Self {
            small_bodies: BodyPool::new(eighths(1)),
            large_bodies: BodyPool::new(eighths(2)),
            small_work: eighths(3),
            large_work: eighths(2),
            answers: Pool::new(memory.answers, patience),
            listings: Pool::new(memory.listings, patience),
            streams: Arc::new(Semaphore::new(memory.streams)),
            memory,
        }
    }

    /// The pool that is charged while a body of this length is read.
    pub fn body_pool(&self, length: usize) -> &BodyPool {
        match length {
            0..=LARGE_BODY => &self.small_bodies,
            _ => &self.large_bodies,
        }
    }

    /// The most that one request may expand to.
    pub fn largest(&self) -> usize {
        self.memory.largest
    }

    /// Fails if there can never be room for work of this size.
    pub fn check_fits(&self, bytes: usize) -> Result<()> {
        if bytes <= self.largest() {
            return Ok(());
        }
        Err(Error::TooLarge(format!(
            "the request needs {} or more, and the server's `memory` leaves {} for one: send \
             smaller batches, or raise `memory`",
            Size(bytes as u64),
            Size(self.largest() as u64)
        )))
    }

    /// Room for a request's work. One that is larger than its pool runs alone there.
    pub async fn reserve(&self, bytes: usize) -> Result<Permit> {
        self.check_fits(bytes)?;
        self.work_pool(bytes).take(bytes).await
    }

    /// The same, if there is room at once.
    pub fn try_reserve(&self, bytes: usize) -> Result<Option<Permit>> {
        self.check_fits(bytes)?;
        Ok(self.work_pool(bytes).try_take(bytes))
    }

    fn work_pool(&self, bytes: usize) -> &Pool {
        match bytes {
            0..=LARGE_WORK => &self.small_work,
            _ => &self.large_work,
        }
    }

    /// Room to describe every set. It is apart from the rest, so that an overload can be seen.
    pub async fn reserve_listing(&self, sets: u64) -> Result<Permit> {
        self.listings.take((sets * LISTED_SET_BYTES) as usize).await
    }

    /// Room for an answer to wait for its reader, if there is any.
    pub fn try_reserve_answer(&self, bytes: usize) -> Option<Permit> {
        let permits = self.answers.permits.clone();
        permits.try_acquire_many_owned(units(bytes)).ok()
    }

    /// Whether requests are waiting for the pool that this permit is from.
    pub fn is_wanted(&self, permit: &Permit) -> bool {
        let pools = [&self.small_work, &self.large_work, &self.listings];
        let is_its_own = |pool: &&Pool| Arc::ptr_eq(&pool.permits, permit.semaphore());
        (pools.into_iter().find(is_its_own)).is_some_and(|pool| pool.waiting.load(Relaxed) > 0)
    }

    pub fn admit_stream(&self) -> Result<Permit> {
        let busy = "as many exports and backups are under way as the server's `memory` allows: \
                    retry when one ends";
        (self.streams.clone().try_acquire_owned()).map_err(|_| Error::Overloaded(busy.into()))
    }

    /// Room for a removal or a count that scans a set. That may take minutes, so it is in the one
    /// pool that no other request waits for.
    pub async fn reserve_scan(&self, bytes: usize) -> Result<Permit> {
        self.answers.take(bytes).await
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

    fn try_take(&self, bytes: usize) -> Option<Permit> {
        let units = units(bytes).min(self.units);
        self.permits.clone().try_acquire_many_owned(units).ok()
    }

    async fn take(&self, bytes: usize) -> Result<Permit> {
        if let Some(permit) = self.try_take(bytes) {
            return Ok(permit);
        }
        let units = units(bytes).min(self.units);
        Box::pin(self.wait(self.permits.clone().acquire_many_owned(units))).await
    }

    async fn wait<T, E>(&self, room: impl Future<Output = Result<T, E>>) -> Result<T> {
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
pub struct BodyPool {
    pool: Pool,
    /// Half-read bodies could fill the pool and all wait for more, so one at a time may overdraw.
    overdraft: Arc<Semaphore>,
}

/// What one body has taken from its pool.
#[derive(Default)]
pub struct BodyCharge {
    paid: Option<Permit>,
    overdraft: Option<Permit>,
}

impl BodyPool {
    fn new(pool: Pool) -> Self {
        let overdraft = Arc::new(Semaphore::new(1));
        Self { pool, overdraft }
    }

    /// Whether requests are waiting for what others hold.
    pub fn is_contended(&self) -> bool {
        self.pool.waiting.load(Relaxed) > 0
    }

    /// Raises a charge to `bytes` in all.
    pub async fn grow(&self, charge: &mut BodyCharge, bytes: usize) -> Result<()> {
        if charge.overdraft.is_some() {
            return Ok(());
        }
        // The pool serves in order, so a wait that it can never meet must not join its queue.
        let fits = units(bytes) <= self.pool.units;
        let held = charge.paid.as_ref().map_or(0, Permit::num_permits);
        let (permits, units) = (&self.pool.permits, units(bytes).saturating_sub(held as u32));
        if let Ok(more) = permits.clone().try_acquire_many_owned(units) {
            charge.add(more);
            return Ok(());
        }
        let room = async {
            tokio::select! {
                biased;
                more = permits.clone().acquire_many_owned(units), if fits => {
                    more.map(|more| charge.add(more))
                }
                turn = self.overdraft.clone().acquire_owned() => {
                    turn.map(|turn| charge.overdraft = Some(turn))
                }
            }
        };
        Box::pin(self.pool.wait(room)).await
    }
}

impl BodyCharge {
    fn add(&mut self, more: Permit) {
        match &mut self.paid {
            Some(paid) => paid.merge(more),
            None => self.paid = Some(more),
        }
    }
}

pub fn overloaded() -> Error {
    Error::Overloaded(
        "the server is overloaded and did nothing with this request: retry in a moment, send \
         less at once, or raise `max_in_flight_bytes` or `memory`"
            .into(),
    )
}

/// Keeps a permit for as long as a stream lives.
pub fn hold<T: 'static>(permit: Permit, stream: BoxStream<'static, T>) -> BoxStream<'static, T> {
    stream
        .inspect(move |_| {
            let _held = &permit;
        })
        .boxed()
}

/// Gives back all of a permit but what pays for `bytes`.
pub fn shrink(mut permit: Permit, bytes: usize) -> Option<Permit> {
    permit.split(permit.num_permits().min(units(bytes) as usize))
}

fn units(bytes: usize) -> u32 {
    bytes.div_ceil(UNIT).try_into().unwrap_or(u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::memory::MemoryPlan;
    use crate::service::cost::REMOVAL_BYTES;

    #[tokio::test]
    async fn a_removal_by_prefix_holds_up_neither_another_nor_other_work() {
        let budget = Budget::new(MemoryPlan::within(128 << 20).requests, Duration::ZERO);
        let _long = budget.reserve_scan(REMOVAL_BYTES).await.unwrap();
        let _short = budget.reserve_scan(REMOVAL_BYTES).await.unwrap();
        assert_eq!(budget.used_bytes(), 0);
    }
}
