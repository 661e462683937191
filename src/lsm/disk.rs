//! The store in a data folder: commits, and the turn from one log to the next.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::folder::Folder;
use super::layers::DiskView;
use super::log::Log;
use super::mark::Mark;
use super::memtable::Memtable;
use super::recovery::recover;
use super::shared::{Shared, closed};
use super::{DiskUse, Store, View, WriteBatch, policy, workers};
use crate::Result;
use crate::util::threads;

/// Fewer deletions than this, or sooner than this, do not end a log early.
const TIDY_DELETES: u64 = 500;
const TIDY_GAP: Duration = Duration::from_secs(2);

pub struct DiskStore {
    shared: Arc<Shared>,
    /// `None` once closed. Taken before any lock of `shared`.
    tail: Mutex<Option<Tail>>,
    write_buffer: usize,
    salt: u64,
    workers: Mutex<Vec<JoinHandle<()>>>,
}

struct Tail {
    log: Log,
    mark: Mark,
    begun: Instant,
    /// The next log's file may exist, and recovery would then ignore further frames in this one.
    ended: bool,
}

impl DiskStore {
    /// `write_buffer` is the size of a memtable, of which there are two at most.
    pub fn open(folder: Folder, write_buffer: u64) -> Result<Self> {
        let write_buffer = write_buffer.clamp(4 << 10, 1 << 30) as usize;
        let found = recover(folder, write_buffer)?;
        let store = Self {
            tail: Mutex::new(Some(Tail {
                log: found.log,
                mark: found.mark,
                begun: Instant::now(),
                ended: false,
            })),
            write_buffer,
            salt: found.manifest.salt,
            workers: Mutex::default(),
            shared: Arc::new(Shared {
                tables: found.tables,
                manifest: Mutex::new(found.manifest),
                work: Mutex::default(),
                changed: Default::default(),
                layers: Arc::new(found.layers).into(),
                next_table: found.next_table.into(),
                closing: false.into(),
            }),
        };
        let flush: fn(&Shared) = workers::flush_until_closed;
        let merge = workers::merge_until_closed;
        for (name, work) in [("flush", flush), ("merge", merge), ("merge", merge)] {
            let shared = store.shared.clone();
            store
                .workers
                .lock()
                .push(threads::spawn(name, move || work(&shared))?);
        }
        Ok(store)
    }

    /// Starts a log and a memtable with room for `batch`, once the last sealed one is on disk.
    fn turn(&self, tail: &mut Tail, batch: &WriteBatch) -> Result<()> {
        while !self.shared.layers().sealed.is_empty() {
            self.health()?;
            let mut work = self.shared.work.lock();
            if !self.shared.layers().sealed.is_empty() {
                self.shared
                    .changed
                    .wait_for(&mut work, Duration::from_millis(100));
            }
        }
        let full = self.shared.layers().active.clone();
        let first = full.next_commit();
        let next = Memtable::new(
            first,
            self.write_buffer,
            std::slice::from_ref(batch),
            self.salt,
        )?;
        tail.ended = true;
        tail.log = Log::open(
            &self.shared.tables.folder,
            first,
            0,
            self.salt,
            self.write_buffer,
        )?;
        (tail.ended, tail.begun) = (false, Instant::now());
        self.shared.change_layers(|layers| {
            layers.active = Arc::new(next);
            // An empty memtable that is too small gives way to one under the same log's name.
            layers
                .sealed
                .extend((first > full.first_commit).then_some(full));
        });
        Ok(())
    }
}

impl Store for DiskStore {
    fn view(&self) -> Box<dyn View> {
        Box::new(DiskView::new(self.shared.layers()))
    }

    fn commit(&self, batch: &WriteBatch) -> Result<()> {
        let mut tail = self.tail.lock();
        let tail = tail.as_mut().ok_or_else(closed)?;
        self.health()?;
        if tail.ended || !self.shared.layers().active.has_room(batch) {
            self.turn(tail, batch)?;
        }
        let active = self.shared.layers().active.clone();
        let commit = active.next_commit();
        tail.log.append(commit, batch)?;
        tail.mark.advance(commit);
        active.apply(batch);
        Ok(())
    }

    /// Ends the log early if it holds enough deletions, so that their space comes back when idle.
    fn tidy(&self) {
        let Some(tail) = &mut *self.tail.lock() else {
            return;
        };
        tail.mark.sync();
        let layers = self.shared.layers();
        let (recent, older) = (
            layers.active.records_and_deletes(),
            policy::entries_and_deletions(&layers.tables),
        );
        if recent.1 >= TIDY_DELETES
            && policy::is_wasteful((recent.0 + older.0, recent.1 + older.1))
            && layers.sealed.is_empty()
            && tail.begun.elapsed() >= TIDY_GAP
        {
            // After a failure, the next commit tries again and reports it.
            let _ = self.turn(tail, &WriteBatch::default());
        }
    }

    fn health(&self) -> Result<()> {
        self.shared.check_open()?;
        let damage = self.shared.tables.damage.get().cloned();
        damage
            .or_else(|| self.shared.work.lock().flush_failure.clone())
            .map_or(Ok(()), Err)
    }

    fn disk_use(&self) -> DiskUse {
        self.shared.tables.folder.disk_use()
    }

    fn close(&self) {
        self.shared.closing.store(true, Ordering::Relaxed);
        self.shared.change_layers(|_| {});
        let mut workers = self.workers.lock();
        workers.drain(..).for_each(|worker| drop(worker.join()));
        if let Some(mut tail) = self.tail.lock().take() {
            tail.mark.sync();
            self.shared.tables.folder.unlock();
        }
    }
}

impl Drop for DiskStore {
    fn drop(&mut self) {
        self.close();
    }
}
