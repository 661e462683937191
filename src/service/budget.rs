//! The memory budget: the pools that cap the memory of all requests under way.
//!
//! A request is charged twice. While its body arrives, it is charged for the bytes received so far,
//! so a client that announces a large body and sends little holds little. Once the body is whole,
//! the request is charged in one step for all the work that it will expand to. It never waits for
//! body memory while it holds work memory, so the two cannot deadlock. Small and large requests
//! have separate pools, so a page's links never queue behind an import.
//!
//! A long answer moves to a pool of its own, so that a client which does not read holds up nobody.
//!
//! No operation holds work memory for a time that grows with the set, because a reclaim may need a
//! whole pool. Such an operation uses `reserve_step`, `reserve_scan` or `admit_stream` instead.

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

/// The bytes that one unit of a pool's semaphore stands for.
const UNIT: usize = 256;

/// Reserved memory, or a turn to stream. Dropping the permit gives it back.
pub type Permit = OwnedSemaphorePermit;

pub struct Budget {
    small_bodies: BodyPool,
    large_bodies: BodyPool,
    small_work: Pool,
    large_work: Pool,
    /// For answers that wait for their readers, and for scans.
    answers: Pool,
    listings: Pool,
    /// One permit for each export or backup that may run.
    streams: Arc<Semaphore>,
    pub memory: RequestMemory,
}

impl Budget {
    pub fn new(memory: RequestMemory, overload_timeout: Duration) -> Self {
        let eighths = |share: usize| Pool::new(memory.in_flight / 8 * share, overload_timeout);
        Self {
            small_bodies: BodyPool::new(eighths(1)),
            large_bodies: BodyPool::new(eighths(2)),
            small_work: eighths(3),
            large_work: eighths(2),
            answers: Pool::new(memory.answers, overload_timeout),
            listings: Pool::new(memory.listings, overload_timeout),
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

    /// Fails if work of this size is more than one request may ever have.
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

    /// Reserves memory for a request's work. A request that is larger than its pool takes the whole
    /// pool, and so runs alone there.
    pub async fn reserve(&self, bytes: usize) -> Result<Permit> {
        self.check_fits(bytes)?;
        self.work_pool(bytes).take(bytes).await
    }

    /// Like `reserve`, but returns `None` instead of waiting.
    pub fn try_reserve(&self, bytes: usize) -> Result<Option<Permit>> {
        self.check_fits(bytes)?;
        Ok(self.work_pool(bytes).try_take(bytes))
    }

    /// Reserves memory for one step of a long operation. The pool serves in order, so the requests
    /// that came during a step run before the next. The wait has no timeout, because an overload
    /// error would tell the client that nothing was done, and earlier steps have committed.
    pub async fn reserve_step(&self, bytes: usize) -> Result<Permit> {
        self.check_fits(bytes)?;
        self.work_pool(bytes).take_without_timeout(bytes).await
    }

    fn work_pool(&self, bytes: usize) -> &Pool {
        match bytes {
            0..=LARGE_WORK => &self.small_work,
            _ => &self.large_work,
        }
    }

    /// Reserves memory to describe every set. Listings have their own pool, so that the metrics can
    /// be read during an overload.
    pub async fn reserve_listing(&self, sets: u64) -> Result<Permit> {
        self.listings.take((sets * LISTED_SET_BYTES) as usize).await
    }

    /// Reserves memory for an answer that waits for its reader, if that much is free now.
    pub fn try_reserve_answer(&self, bytes: usize) -> Option<Permit> {
        let permits = self.answers.permits.clone();
        permits.try_acquire_many_owned(units(bytes)).ok()
    }

    /// Whether requests are waiting for the pool that this permit is from.
    pub fn is_wanted(&self, permit: &Permit) -> bool {
        let pools = [&self.small_work, &self.large_work, &self.listings];
        pools
            .into_iter()
            .any(|pool| Arc::ptr_eq(&pool.permits, permit.semaphore()) && pool.waiting() > 0)
    }

    /// Lets an export or a backup start, or refuses it at once.
    pub fn admit_stream(&self) -> Result<Permit> {
        let busy = "as many exports and backups are under way as the server's `memory` allows: \
                    retry when one ends";
        let permit = self.streams.clone().try_acquire_owned();
        permit.map_err(|_| Error::Overloaded(busy.into()))
    }

    /// Reserves memory that is held throughout a scan of a set. A scan may take minutes, so it uses
    /// the answers' pool, which no other request waits for.
    pub async fn reserve_scan(&self, bytes: usize) -> Result<Permit> {
        self.answers.take(bytes).await
    }

    /// The memory that bodies and work hold now.
    pub fn used_bytes(&self) -> usize {
        self.in_flight_pools().map(Pool::used_bytes).sum()
    }

    /// How many requests are waiting for memory for their bodies or their work.
    pub fn waiting(&self) -> usize {
        self.in_flight_pools().map(Pool::waiting).sum()
    }

    /// The pools that share `RequestMemory::in_flight`.
    fn in_flight_pools(&self) -> impl Iterator<Item = &Pool> {
        [
            &self.small_bodies.pool,
            &self.large_bodies.pool,
            &self.small_work,
            &self.large_work,
        ]
        .into_iter()
    }
}

/// A fixed amount of memory, which is given out in the order in which it was asked for.
struct Pool {
    permits: Arc<Semaphore>,
    /// The size of the whole pool.
    units: u32,
    waiting: AtomicUsize,
    overload_timeout: Duration,
}

impl Pool {
    fn new(bytes: usize, overload_timeout: Duration) -> Self {
        let units = units(bytes).max(1);
        Self {
            permits: Arc::new(Semaphore::new(units as usize)),
            units,
            waiting: AtomicUsize::new(0),
            overload_timeout,
        }
    }

    fn used_bytes(&self) -> usize {
        (self.units as usize - self.permits.available_permits()) * UNIT
    }

    fn waiting(&self) -> usize {
        self.waiting.load(Relaxed)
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
        // Boxed, so that the rare wait does not enlarge the future of every request.
        Box::pin(self.wait(self.permits.clone().acquire_many_owned(units))).await
    }

    async fn take_without_timeout(&self, bytes: usize) -> Result<Permit> {
        let units = units(bytes).min(self.units);
        let _waiter = Waiter::new(&self.waiting);
        let permit = self.permits.clone().acquire_many_owned(units).await;
        permit.map_err(|_| overloaded())
    }

    /// Waits for `acquiring` up to the overload timeout, and counts as a waiter meanwhile.
    async fn wait<T, E>(&self, acquiring: impl Future<Output = Result<T, E>>) -> Result<T> {
        let _waiter = Waiter::new(&self.waiting);
        match timeout(self.overload_timeout, acquiring).await {
            Ok(Ok(acquired)) => Ok(acquired),
            Ok(Err(_)) | Err(_) => Err(overloaded()),
        }
    }
}

/// Counts a request among a pool's waiters. It is a guard, because the request may be dropped while
/// it waits.
struct Waiter<'a>(&'a AtomicUsize);

impl<'a> Waiter<'a> {
    fn new(waiting: &'a AtomicUsize) -> Self {
        waiting.fetch_add(1, Relaxed);
        Self(waiting)
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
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
        self.pool.waiting() > 0
    }

    /// Raises a charge to `bytes` in all.
    pub async fn grow(&self, charge: &mut BodyCharge, bytes: usize) -> Result<()> {
        if charge.overdraft.is_some() {
            return Ok(());
        }

        let permits = &self.pool.permits;
        let held = charge.paid.as_ref().map_or(0, Permit::num_permits);
        // A charge that already covers `bytes` lacks nothing.
        let lacking = units(bytes).saturating_sub(held as u32);
        if let Ok(more) = permits.clone().try_acquire_many_owned(lacking) {
            charge.add(more);
            return Ok(());
        }

        // The pool serves in order, so a wait that it can never meet must not join its queue.
        let fits = units(bytes) <= self.pool.units;
        let acquiring = async {
            tokio::select! {
                biased;
                more = permits.clone().acquire_many_owned(lacking), if fits => {
                    more.map(|more| charge.add(more))
                }
                turn = self.overdraft.clone().acquire_owned() => {
                    turn.map(|turn| charge.overdraft = Some(turn))
                }
            }
        };
        Box::pin(self.pool.wait(acquiring)).await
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

/// The error for a request that waited too long for memory.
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
        .map(move |item| {
            // Naming the permit moves it into this closure, which the stream owns.
            let _held = &permit;
            item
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
    use std::pin::pin;

    use futures_util::FutureExt;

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

    #[tokio::test]
    async fn a_step_waits_where_a_request_is_refused() {
        let budget = Budget::new(MemoryPlan::within(128 << 20).requests, Duration::ZERO);
        let bytes = budget.largest();
        let whole_pool = budget.reserve(bytes).await.unwrap();

        let mut step = pin!(budget.reserve_step(bytes));
        assert!((&mut step).now_or_never().is_none());
        let refused = budget.reserve(bytes).await;
        assert!(matches!(refused, Err(Error::Overloaded(_))));
        assert!((&mut step).now_or_never().is_none());

        drop(whole_pool);
        assert!(step.await.is_ok());
    }
}
