//! Gives the present time to rows that were written under a clock that was ahead.

use std::sync::Arc;

use crate::engine::embedded::handle::EmbeddedSet;
use crate::engine::embedded::schema::{self, PREFIX_LEN, Space, StoredRow};
use crate::engine::embedded::state::SetState;
use crate::engine::embedded::state::time::TOLERANCE;
use crate::engine::embedded::write::txn::{RowKey, Txn};
use crate::engine::embedded::write::writer::Grouping;
use crate::lsm::Slice;
use crate::util::Millis;
use crate::{Error, Result};

const STEP_KEYS: usize = 1000;
/// Small enough for the reserve: on a full disk, nothing is swept until this work is done.
const STEP_BYTES: usize = 256 << 10;

pub fn is_due(set: &SetState, now: Millis) -> bool {
    set.counts().as_of > now + TOLERANCE
}

/// An error of `check_running` ends the work, which starts again from the beginning.
pub fn rewind(handle: &EmbeddedSet, check_running: impl Fn() -> Result<()>) -> Result<()> {
    let ahead = handle.set.counts().as_of;
    let prefix = Space::Row.prefix(handle.set.id);
    let mut rows = handle
        .engine
        .store
        .snapshot()
        .scan_readable(&prefix, &prefix);
    let mut keys = Vec::new();
    loop {
        let now = handle.engine.now();
        while keys.len() < STEP_KEYS
            && let Some((key, value)) = rows.next().transpose()?
        {
            check_running()?;
            keys.extend(rewound(&StoredRow::decode(&value)?, now, ahead).map(|_| key));
        }
        if keys.is_empty() {
            return handle.write_blocking(Grouping::Alone, |txn, set| {
                txn.counts_mut(set).as_of = 0;
                Ok(())
            });
        }
        let job = move |txn: &mut Txn<'_>, set: &Arc<SetState>| write(txn, set, keys, ahead);
        keys = handle.write_blocking(Grouping::Alone, job)?;
    }
}

/// Returns the keys that it had no room for.
fn write(
    txn: &mut Txn<'_>,
    set: &Arc<SetState>,
    mut keys: Vec<Slice>,
    ahead: Millis,
) -> Result<Vec<Slice>> {
    while txn.batch.as_bytes().len() < STEP_BYTES
        && let Some(store_key) = keys.pop()
    {
        match write_key(txn, set, &store_key, ahead) {
            // What cannot be read must not keep the rest in doubt.
            Err(Error::Damaged { .. }) => {}
            written => written?,
        }
    }
    Ok(keys)
}

fn write_key(
    txn: &mut Txn<'_>,
    set: &Arc<SetState>,
    store_key: &[u8],
    ahead: Millis,
) -> Result<()> {
    let old = schema::read_row(&*txn.snapshot, store_key)?;
    let Some((old, new)) = old
        .as_ref()
        .and_then(|old| Some((old, rewound(old, txn.now, ahead)?)))
    else {
        return Ok(());
    };
    let key = &store_key[PREFIX_LEN..];
    let read = |place| schema::read_unfinished(&*txn.snapshot, set.id, place, key);
    let mut unfinished = old.place.map(read).transpose()?;
    if let Some((unfinished, place)) = unfinished.as_mut().zip(new.place) {
        unfinished.turn = place.turn;
    }
    let at = RowKey {
        set,
        key,
        hash: set.rules.hash(key),
    };
    txn.write_row(at, Some(old), Some((new.row, unfinished.as_ref())));
    Ok(())
}

/// The row as if it had been claimed now, unless it needs no change. `ahead` is the wrong time.
fn rewound(old: &StoredRow, now: Millis, ahead: Millis) -> Option<StoredRow> {
    let mut new = old.clone();
    let row = &mut new.row;
    let early_by = row.changed_at.unwrap_or(row.first_seen).saturating_sub(now);
    row.first_seen = row.first_seen.min(now);
    row.changed_at = row.changed_at.map(|time| time.min(now));
    row.expires_at = row.expires_at.map(|time| time.saturating_sub(early_by));
    // A delayed key's turn rightly lies ahead, so only one nearer to the wrong time is moved.
    if let Some(place) = new
        .place
        .as_mut()
        .filter(|place| place.turn > now.midpoint(ahead))
    {
        place.turn = now;
    }
    (new != *old).then_some(new)
}
