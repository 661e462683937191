//! Changes to unfinished keys, in batches of bounded size. A batch is read outside the writer,
//! which then reads again only the keys that a write has raced.

use std::sync::Arc;

use crate::engine::embedded::handle::EmbeddedSet;
use crate::engine::embedded::read::reader::{IndexEntry, SetReader};
use crate::engine::embedded::schema::{self, READ_ROWS, StoredRow, read_rows};
use crate::engine::embedded::state::SetState;
use crate::engine::embedded::state::queue::{END, Position};
use crate::engine::embedded::write::room::{self, Demand, ENTRY_BYTES};
use crate::engine::embedded::write::txn::{RowKey, Txn, UnfinishedRow};
use crate::lsm::{Purpose, Reach};
use crate::model::{Holder, MAX_VERSION_BYTES, Row, Unfinished};
use crate::util::Millis;
use crate::{Error, Result};

/// The most keys in a batch whose size no request gives.
pub const STEP_KEYS: usize = 1000;

/// About what a key takes in a batch beside its own bytes, spelling, payload and version.
const KEY_OVERHEAD_BYTES: usize = 64;

/// Unfinished keys while they are being read from one snapshot.
pub struct WorkBatch {
    pub reader: SetReader,
    pending: PendingKeys,
    max_bytes: usize,
}

/// What a batch has read. It holds no snapshot, which would keep old tables while the batch waits
/// for the writer.
pub struct PendingKeys {
    /// The read saw every transaction up to this number.
    settled: u64,
    keys: Vec<(Vec<u8>, UnfinishedRow)>,
    bytes: usize,
}

/// How far a scan came.
pub struct Scanned {
    /// The batch has all of the holder's entries before this position.
    pub position: Position,
    /// Whether the batch has all of the holder's entries whose turn has come.
    pub is_whole: bool,
}

/// How many keys [`PendingKeys::write`] wrote.
#[derive(Default)]
pub struct Written {
    pub keys: u64,
    /// How many of them are now set aside.
    pub set_aside: u64,
}

impl WorkBatch {
    /// The batch is smaller than `max_bytes` if the disk is short of room.
    pub fn begin(handle: &EmbeddedSet, max_bytes: usize) -> Result<Self> {
        // Before the snapshot, which then has at least these transactions.
        let settled = handle.engine.conflicts.settled();
        Ok(Self {
            reader: handle.reader()?,
            pending: PendingKeys {
                settled,
                keys: Vec::new(),
                bytes: 0,
            },
            max_bytes: room::step_bytes(&handle.engine, Purpose::Move, max_bytes),
        })
    }

    pub fn key_count(&self) -> usize {
        self.pending.keys.len()
    }

    /// Whether the batch has fewer than `max_keys` keys, and is below its limit of bytes.
    pub fn has_capacity(&self, max_keys: usize) -> bool {
        self.key_count() < max_keys && self.pending.bytes < self.max_bytes
    }

    /// Adds a key if `holder` has it.
    pub fn add(&mut self, key: &[u8], holder: Holder) -> Result<()> {
        if let Some(stored) = self.reader.live_row(key)?
            && stored.place.is_some_and(|place| place.holder == holder)
            && let Some(unfinished) = self.reader.unfinished(key, &stored)?
        {
            self.push(key.into(), stored, unfinished);
        }
        Ok(())
    }

    /// Adds a holder's keys from `position` on, while the batch has fewer than `max_keys` and their
    /// turn is no later than `until`.
    pub fn scan(
        &mut self,
        holder: Holder,
        position: &[u8],
        max_keys: usize,
        until: Millis,
    ) -> Result<Scanned> {
        // Entries whose rows are not read yet, and the most that they can add to the batch.
        let mut unread = Vec::new();
        let mut unread_bytes = 0;
        for entry in self.reader.held_by(holder, position) {
            let entry = entry?;
            let is_too_late = entry.unfinished.turn > until;
            let surely_fits = self.key_count() + unread.len() < max_keys
                && self.pending.bytes + unread_bytes < self.max_bytes;
            if is_too_late || !surely_fits || unread.len() == READ_ROWS {
                self.push_with_rows(std::mem::take(&mut unread))?;
                unread_bytes = 0;
            }
            if is_too_late || !self.has_capacity(max_keys) {
                return Ok(Scanned {
                    position: entry.position().into(),
                    is_whole: is_too_late,
                });
            }
            unread_bytes += entry_bytes(&entry.key, &entry.unfinished) + MAX_VERSION_BYTES;
            unread.push(entry);
        }
        self.push_with_rows(unread)?;
        Ok(Scanned {
            position: END.into(),
            is_whole: true,
        })
    }

    /// Reads the rows of some entries of the lease index, and adds their keys.
    fn push_with_rows(&mut self, entries: Vec<IndexEntry>) -> Result<()> {
        let SetReader { snapshot, set, .. } = &self.reader;
        let keys = entries.iter().map(|entry| &entry.key[..]);
        let mut rows = vec![None; entries.len()];
        // After a failure the missing rows are read singly below, which shows whose failure it is.
        let _ = read_rows(&**snapshot, *set, keys, Reach::Disk, |nth, row| {
            rows[nth] = Some(row)
        });

        for (entry, row) in entries.into_iter().zip(rows) {
            let stored = match row {
                Some(row) if row.is_live(self.reader.now) => row,
                _ => match self.reader.live_row(&entry.key) {
                    Ok(Some(row)) => row,
                    Ok(None) => return Err(schema::malformed()),
                    // A key in a damaged block holds up no other, and is tried again later.
                    Err(Error::Damaged { .. }) => continue,
                    Err(error) => return Err(error),
                },
            };
            self.push(entry.key, stored, entry.unfinished);
        }
        Ok(())
    }

    fn push(&mut self, key: Vec<u8>, stored: StoredRow, unfinished: Unfinished) {
        self.pending.bytes += entry_bytes(&key, &unfinished) + stored.version().map_or(0, str::len);
        let row = UnfinishedRow { stored, unfinished };
        self.pending.keys.push((key, row));
    }

    /// Releases the snapshot.
    pub fn finish(self) -> PendingKeys {
        self.pending
    }
}

fn entry_bytes(key: &[u8], unfinished: &Unfinished) -> usize {
    let (spelling, payload) = unfinished.stored_parts();
    key.len() + spelling.len() + payload.len() + KEY_OVERHEAD_BYTES
}

impl PendingKeys {
    /// What it takes to give the keys another holder.
    pub fn demand(&self) -> Demand {
        if self.keys.is_empty() {
            return Demand::Room(Purpose::Free, 0);
        }
        // Beside its new entry, a key has its row, its old entry's deletion, and maybe a receipt.
        let others = self
            .keys
            .iter()
            .map(|(key, _)| 3 * (key.len() + ENTRY_BYTES));
        Demand::Room(Purpose::Move, self.bytes + others.sum::<usize>())
    }

    /// Passes each key that still has the same holder to `change`, and writes it if that returns
    /// true.
    pub fn write(
        self,
        txn: &mut Txn<'_>,
        set: &Arc<SetState>,
        mut change: impl FnMut(&[u8], &mut Row, &mut Unfinished) -> bool,
    ) -> Result<Written> {
        let mut written = Written::default();
        for (key, read) in self.keys {
            let at = RowKey::new(set, &key);
            let holder = read.unfinished.holder;
            let Some(current) = txn.unfinished(at, self.settled, read)? else {
                continue;
            };
            let old = current.stored;
            let mut unfinished = current.unfinished;
            if unfinished.holder != holder || !old.is_live(txn.now) {
                continue;
            }

            let mut row = old.row.clone();
            if change(&key, &mut row, &mut unfinished) {
                txn.write_row(at, Some(&old), Some((row, Some(&unfinished))));
                written.keys += 1;
                if unfinished.holder == Holder::SetAside {
                    written.set_aside += 1;
                }
            }
        }
        Ok(written)
    }
}
