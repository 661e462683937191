//! Changes to unfinished keys, in steps of bounded size. A step reads its keys outside the writer,
//! which then reads again only those that a write has raced.

use std::sync::Arc;

use super::handle::EmbeddedSet;
use super::reads::SetReader;
use super::schema::{self, StoredRow};
use super::state::SetState;
use super::txn::{RowKey, Txn};
use crate::model::{Holder, Row, Unfinished};
use crate::util::Millis;
use crate::{Error, Result};

/// The most keys in a step that no request has sized.
pub const STEP_KEYS: usize = 1000;

pub struct Step {
    pub reader: SetReader,
    read: StepKeys,
    most_bytes: usize,
}

/// What a step has read. It holds no snapshot, which would keep old tables while it waits its turn.
pub struct StepKeys {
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

impl Step {
    pub fn begin(handle: &EmbeddedSet, most_bytes: usize) -> Result<Self> {
        Ok(Self {
            read: StepKeys {
                settled: handle.core.stamps.settled(),
                keys: Vec::new(),
                bytes: 0,
            },
            reader: handle.reader()?,
            most_bytes,
        })
    }

    pub fn key_count(&self) -> usize {
        self.read.keys.len()
    }

    /// Whether it has fewer than `most` keys, and room for more.
    pub fn has_room(&self, most: usize) -> bool {
        self.read.keys.len() < most && self.read.bytes < self.most_bytes
    }

    /// Adds a key if `holder` has it.
    pub fn add(&mut self, key: &[u8], holder: Holder) -> Result<()> {
        let stored = self.reader.live_row(key)?;
        let has_it = |stored: &StoredRow| stored.place.is_some_and(|at| at.holder == holder);
        if let Some(stored) = stored.filter(has_it)
            && let Some(unfinished) = self.reader.unfinished(key, &stored)?
        {
            self.push(key, stored, unfinished);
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
        for entry in self.reader.held_by(holder, position) {
            let entry = entry?;
            let is_whole = entry.unfinished.turn > until;
            if is_whole || !self.has_room(most) {
                let position = entry.position().into();
                return Ok(Scanned { position, is_whole });
            }
            // A key in a damaged block waits for a repair, and holds up no other.
            match self.reader.live_row(&entry.key) {
                Err(Error::Damaged { .. }) => {}
                stored => self.push(
                    &entry.key,
                    stored?.ok_or_else(schema::malformed)?,
                    entry.unfinished,
                ),
            }
        }
        Ok(Scanned {
            position: Millis::MAX.to_be_bytes().into(),
            is_whole: true,
        })
    }

    fn push(&mut self, key: &[u8], stored: StoredRow, unfinished: Unfinished) {
        let (spelling, payload) = unfinished.stored_parts();
        let version = stored.version().unwrap_or_default();
        self.read.bytes += key.len() + spelling.len() + payload.len() + version.len() + 64;
        self.read.keys.push((key.into(), stored, unfinished));
    }

    pub fn finish(self) -> StepKeys {
        self.read
    }
}

impl StepKeys {
    /// Passes each key that still has the same holder to `change`, and writes it if that returns
    /// true. Returns how many were written, and how many of those are set aside.
    pub fn write(
        self,
        txn: &mut Txn<'_>,
        set: &Arc<SetState>,
        mut change: impl FnMut(&[u8], &mut Row, &mut Unfinished) -> bool,
    ) -> Result<(u64, u64)> {
        if self.bytes > 0 {
            txn.check_room(self.bytes)?;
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
