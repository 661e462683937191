//! Changes to unfinished keys, in steps of bounded size. A step reads its keys outside the writer,
//! which then reads again only those that a write has raced.

use std::sync::Arc;

use crate::engine::embedded::handle::EmbeddedSet;
use crate::engine::embedded::read::reader::{IndexEntry, SetReader};
use crate::engine::embedded::schema::{self, READ_ROWS, StoredRow, read_rows};
use crate::engine::embedded::state::SetState;
use crate::engine::embedded::write::txn::{RowKey, Txn};
use crate::lsm::Reach;
use crate::model::{Holder, MAX_VERSION_BYTES, Row, Unfinished};
use crate::util::Millis;
use crate::{Error, Result};

/// The most keys in a step that no request has sized.
pub const STEP_KEYS: usize = 1000;

pub struct WorkBatch {
    pub reader: SetReader,
    read: PendingKeys,
    max_bytes: usize,
}

/// What a step has read. It holds no snapshot, which would keep old tables while it waits its turn.
pub struct PendingKeys {
    /// They are as of every transaction up to this number.
    settled: u64,
    keys: Vec<(Vec<u8>, StoredRow, Unfinished)>,
    bytes: usize,
}

/// How far a scan came.
pub struct Scanned {
    /// The step has all of the holder's entries before this position.
    pub position: Vec<u8>,
    /// Whether it has all that were asked for.
    pub is_whole: bool,
}

impl WorkBatch {
    pub fn begin(handle: &EmbeddedSet, max_bytes: usize) -> Result<Self> {
        Ok(Self {
            read: PendingKeys {
                settled: handle.engine.conflicts.settled(),
                keys: Vec::new(),
                bytes: 0,
            },
            reader: handle.reader()?,
            max_bytes,
        })
    }

    pub fn key_count(&self) -> usize {
        self.read.keys.len()
    }

    /// Whether it has fewer than `most` keys, and room for more.
    pub fn has_capacity(&self, most: usize) -> bool {
        self.read.keys.len() < most && self.read.bytes < self.max_bytes
    }

    /// Adds a key if `holder` has it.
    pub fn add(&mut self, key: &[u8], holder: Holder) -> Result<()> {
        let stored = self.reader.live_row(key)?;
        let has_it = |stored: &StoredRow| stored.place.is_some_and(|at| at.holder == holder);
        if let Some(stored) = stored.filter(has_it)
            && let Some(unfinished) = self.reader.unfinished(key, &stored)?
        {
            self.push(key.into(), stored, unfinished);
        }
        Ok(())
    }

    /// Adds a holder's keys from `position` on, while the step has fewer than `most` and their
    /// turn is no later than `until`.
    pub fn scan(
        &mut self,
        holder: Holder,
        position: &[u8],
        most: usize,
        until: Millis,
    ) -> Result<Scanned> {
        // Entries whose rows are not read yet, and the most that they can add to the step.
        let (mut unread, mut bytes) = (Vec::new(), 0);
        for entry in self.reader.held_by(holder, position) {
            let entry = entry?;
            let is_whole = entry.unfinished.turn > until;
            let surely_fits =
                self.key_count() + unread.len() < most && self.read.bytes + bytes < self.max_bytes;
            if is_whole || !surely_fits || unread.len() == READ_ROWS {
                self.push_all(std::mem::take(&mut unread))?;
                bytes = 0;
            }
            if is_whole || !self.has_capacity(most) {
                let position = entry.position().into();
                return Ok(Scanned { position, is_whole });
            }
            bytes += entry_bytes(&entry.key, &entry.unfinished) + MAX_VERSION_BYTES;
            unread.push(entry);
        }
        self.push_all(unread)?;
        Ok(Scanned {
            position: Millis::MAX.to_be_bytes().into(),
            is_whole: true,
        })
    }

    fn push_all(&mut self, entries: Vec<IndexEntry>) -> Result<()> {
        let (mut rows, SetReader { snapshot, set, .. }) = (vec![None; entries.len()], &self.reader);
        let keys = entries.iter().map(|entry| &entry.key[..]);
        // After a failure the rows that are missing are read singly, which shows whose it is.
        let _ = read_rows(&**snapshot, *set, keys, Reach::Disk, |nth, row| {
            rows[nth] = Some(row)
        });
        for (entry, row) in entries.into_iter().zip(rows) {
            let row = row.filter(|row| row.is_live(self.reader.now));
            match row.map_or_else(|| self.reader.live_row(&entry.key), |row| Ok(Some(row))) {
                // A key in a damaged block waits for a repair, and holds up no other.
                Err(Error::Damaged { .. }) => {}
                row => self.push(
                    entry.key,
                    row?.ok_or_else(schema::malformed)?,
                    entry.unfinished,
                ),
            }
        }
        Ok(())
    }

    fn push(&mut self, key: Vec<u8>, stored: StoredRow, unfinished: Unfinished) {
        self.read.bytes += entry_bytes(&key, &unfinished) + stored.version().map_or(0, str::len);
        self.read.keys.push((key, stored, unfinished));
    }

    pub fn finish(self) -> PendingKeys {
        self.read
    }
}

fn entry_bytes(key: &[u8], unfinished: &Unfinished) -> usize {
    let (spelling, payload) = unfinished.stored_parts();
    key.len() + spelling.len() + payload.len() + 64
}

impl PendingKeys {
    /// Passes each key that still has the same holder to `change`, and writes it if that returns
    /// true. Returns how many were written, and how many of those are set aside.
    pub fn write(
        self,
        txn: &mut Txn<'_>,
        set: &Arc<SetState>,
        mut change: impl FnMut(&[u8], &mut Row, &mut Unfinished) -> bool,
    ) -> Result<(u64, u64)> {
        if self.bytes > 0 {
            txn.check_free_disk(self.bytes)?;
        }
        let (mut written, mut set_aside) = (0, 0);
        for (key, stored, unfinished) in self.keys {
            let (key, hash, holder) = (&key[..], set.rules.hash(&key), unfinished.holder);
            let at = RowKey { set, key, hash };
            let Some((old, mut unfinished)) =
                txn.unfinished(at, self.settled, (stored, unfinished))?
            else {
                continue;
            };
            let mut row = old.row.clone();
            if unfinished.holder == holder
                && old.is_live(txn.now)
                && change(key, &mut row, &mut unfinished)
            {
                txn.write_row(at, Some(&old), Some((row, Some(&unfinished))));
                written += 1;
                set_aside += u64::from(unfinished.holder == Holder::SetAside);
            }
        }
        Ok((written, set_aside))
    }
}
