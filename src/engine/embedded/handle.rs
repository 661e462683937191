//! One set of a running engine, and the ways to read and write it that its operations share.

use std::sync::Arc;

use super::read::reader::SetReader;
use super::read::screen::{Need, Screen};
use super::state::queue::LockedQueue;
use super::state::{EngineState, SetState};
use super::write::room::Demand;
use super::write::txn::Txn;
use super::write::writer::{Grouping, Writer};
use crate::Result;
use crate::lsm::Reach;
use crate::model::KeyBatch;
use crate::util::blocking;

/// Work up to these sizes takes less time than a hop to another thread and back.
pub const INLINE_KEYS: usize = 4096;
const INLINE_READS: usize = 32;

#[derive(Clone)]
pub struct EmbeddedSet {
    pub engine: Arc<EngineState>,
    pub writer: Arc<Writer>,
    pub set: Arc<SetState>,
}

impl EmbeddedSet {
    pub fn new(engine: &Arc<EngineState>, writer: &Arc<Writer>, set: Arc<SetState>) -> Self {
        Self {
            engine: engine.clone(),
            writer: writer.clone(),
            set,
        }
    }

    /// Screens a batch, on this thread as far as that is quick and needs no disk.
    pub async fn screen(&self, keys: &Arc<KeyBatch>, need: Need) -> Result<Screen> {
        if keys.len() > INLINE_KEYS {
            let keys = keys.clone();
            let screen = move |handle: &Self| handle.screen_blocking(&keys, need);
            return self.blocking(screen).await;
        }
        let mut screen = Screen::begin(&self.engine, &self.set, keys, need);
        if self.complete_inline(&mut screen, keys)? {
            return Ok(screen);
        }
        let keys = keys.clone();
        Box::pin(self.blocking(move |handle| handle.complete(screen, &keys))).await
    }

    pub fn screen_blocking(&self, keys: &KeyBatch, need: Need) -> Result<Screen> {
        self.complete(Screen::begin(&self.engine, &self.set, keys, need), keys)
    }

    /// Does a screen's reads if they are few and need no disk. Returns whether it is complete.
    #[inline]
    pub fn complete_inline(&self, screen: &mut Screen, keys: &KeyBatch) -> Result<bool> {
        if screen.reads_left() > INLINE_READS {
            return Ok(false);
        }
        screen.read(&self.engine, &self.set, keys, Reach::Memory)?;
        Ok(screen.reads_left() == 0)
    }

    /// Does the reads that a screen has left. May wait for the disk.
    pub fn complete(&self, mut screen: Screen, keys: &KeyBatch) -> Result<Screen> {
        screen.read(&self.engine, &self.set, keys, Reach::Disk)?;
        Ok(screen)
    }

    /// Takes a snapshot in which the set is whole. A set's rows are cleared only after it is marked
    /// deleted, so the mark is checked after the snapshot is taken.
    pub fn reader(&self) -> Result<SetReader> {
        let snapshot = self.engine.store.snapshot().into();
        let now = self.engine.now();
        self.set.check_exists()?;
        Ok(SetReader {
            snapshot,
            set: self.set.id,
            now,
        })
    }

    /// Runs `work` on a thread that may block.
    pub async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let handle = self.clone();
        blocking(move || work(&handle)).await
    }

    /// Like `blocking`, with the set's queue locked. No thread is held while waiting for the lock.
    pub async fn with_queue<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self, &mut LockedQueue) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut queue = self.set.queue.lock().await;
        self.blocking(move |handle| work(handle, &mut queue)).await
    }

    /// Runs a job on the writer, unless the set has been deleted by then.
    pub async fn write<T: Send + 'static>(
        &self,
        grouping: Grouping,
        demand: Demand,
        job: impl FnOnce(&mut Txn<'_>, &Arc<SetState>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let set = self.set.clone();
        let job = move |txn: &mut Txn<'_>| {
            set.check_exists()?;
            job(txn, &set)
        };
        self.writer.submit_and_wait(grouping, demand, job).await
    }

    /// Like `write`, for a thread that may block.
    pub fn write_blocking<T: Send + 'static>(
        &self,
        grouping: Grouping,
        demand: Demand,
        job: impl FnOnce(&mut Txn<'_>, &Arc<SetState>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let set = self.set.clone();
        self.writer.submit_and_block(grouping, demand, move |txn| {
            set.check_exists()?;
            job(txn, &set)
        })
    }
}
