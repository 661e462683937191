//! A scan that takes keys from the heads of holders, for a reclaim or a refill.

use std::sync::Arc;

use super::batch::{PendingKeys, WorkBatch};
use crate::Result;
use crate::engine::embedded::handle::EmbeddedSet;
use crate::engine::embedded::state::SetState;
use crate::engine::embedded::state::queue::{Cursors, LockedQueue};
use crate::engine::embedded::write::txn::Txn;
use crate::engine::embedded::write::writer::Grouping;
use crate::lsm::Snapshot;
use crate::model::Holder;
use crate::util::Millis;

/// A holder that a scan takes keys from.
#[derive(Clone, Copy)]
pub struct ScanSource {
    pub holder: Holder,
    pub max_keys: usize,
    /// Keys with a later turn stay where they are.
    pub until: Millis,
}

/// The bounds on what a scan takes from all of its sources together.
#[derive(Clone, Copy)]
pub struct ScanLimits {
    pub keys: usize,
    pub bytes: usize,
}

/// What [`QueueScan::read_next`] did.
pub struct SourceRead {
    pub holder: Holder,
    /// Whether the scan has all of the holder's keys whose turn has come.
    pub is_whole: bool,
}

/// Reads keys from one snapshot, and then moves them with one commit.
///
/// Only the locked queue can begin one. The heads advance when `commit` or `skip` consumes it, so a
/// scan that fails or is dropped leaves its keys for the next.
pub struct QueueScan<'a> {
    handle: &'a EmbeddedSet,
    sources: Vec<ScanSource>,
    /// How many of the sources have been read.
    sources_read: usize,
    /// One for each source.
    cursors: Cursors<'a>,
    batch: WorkBatch,
    max_keys: usize,
}

impl<'a> QueueScan<'a> {
    pub fn begin(
        handle: &'a EmbeddedSet,
        queue: &'a mut LockedQueue,
        sources: Vec<ScanSource>,
        limits: ScanLimits,
    ) -> Result<Self> {
        let holders = sources.iter().map(|source| source.holder);
        let (cursors, batch) =
            queue.open_cursors(holders, || WorkBatch::begin(handle, limits.bytes))?;
        Ok(Self {
            handle,
            sources,
            sources_read: 0,
            cursors,
            batch,
            max_keys: limits.keys,
        })
    }

    /// Reads keys from the next source, or returns `None` after the last.
    pub fn read_next(&mut self) -> Result<Option<SourceRead>> {
        let Some(&source) = self.sources.get(self.sources_read) else {
            return Ok(None);
        };
        let holder = source.holder;
        let max_keys = self.max_keys.min(self.key_count() + source.max_keys);
        let position = self.cursors.position_mut(self.sources_read);
        let scanned = self.batch.scan(holder, position, max_keys, source.until)?;
        *position = scanned.position;
        self.sources_read += 1;
        Ok(Some(SourceRead {
            holder,
            is_whole: scanned.is_whole,
        }))
    }

    pub fn read_all(&mut self) -> Result<()> {
        while self.read_next()?.is_some() {}
        Ok(())
    }

    pub fn key_count(&self) -> usize {
        self.batch.key_count()
    }

    pub fn snapshot(&self) -> &dyn Snapshot {
        &*self.batch.reader.snapshot
    }

    /// Runs `job` on the writer, and advances the heads once it is committed. The job must give
    /// each of the keys another holder, unless a write has done so or given it a new turn
    /// meanwhile.
    pub fn commit<T: Send + 'static>(
        self,
        job: impl FnOnce(&mut Txn<'_>, &Arc<SetState>, PendingKeys) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let keys = self.batch.finish();
        let demand = keys.demand();
        let job = move |txn: &mut Txn<'_>, set: &Arc<SetState>| job(txn, set, keys);
        self.cursors
            .advance_after(|| self.handle.write_blocking(Grouping::Grouped, demand, job))
    }

    /// Ends a scan that found no key, and so has nothing to commit. The heads advance past the
    /// entries that could not be read, until maintenance takes them back.
    pub fn skip(self) -> Result<()> {
        assert_eq!(self.key_count(), 0, "a head must not pass a queued key");
        self.cursors.advance_after(|| Ok(()))
    }
}
