//! Gives the present time to rows that were written under a clock that was ahead.

use std::sync::Arc;

use crate::Result;
use crate::engine::STEP_BYTES;
use crate::engine::embedded::handle::EmbeddedSet;
use crate::engine::embedded::schema::{self, PREFIX_LEN, Space, StoredRow};
use crate::engine::embedded::state::SetState;
use crate::engine::embedded::state::time::TOLERANCE;
use crate::engine::embedded::write::room::{self, Demand};
use crate::engine::embedded::write::txn::{RowKey, Txn};
use crate::engine::embedded::write::writer::Grouping;
use crate::lsm::keys::successor;
use crate::lsm::{Purpose, Slice};
use crate::util::Millis;

/// The most rows that are read from one snapshot.
const STEP_ROWS: usize = 1000;

pub fn is_due(set: &SetState, now: Millis) -> bool {
    set.counts().as_of > now + TOLERANCE
}

/// An error ends the work, which starts again from the beginning. The clock stays in doubt until
/// every row has been read.
pub fn rewind(handle: &EmbeddedSet, check_running: impl Fn() -> Result<()>) -> Result<()> {
    let engine = &handle.engine;
    let ahead = handle.set.counts().as_of;
    let prefix = Space::Row.prefix(handle.set.id);
    let mut next_from = Some(prefix.to_vec());
    while let Some(from) = next_from.take() {
        check_running()?;
        let mut keys = Vec::new();
        let rows = engine.store.snapshot().scan_from(&prefix, &from);
        for pair in rows.take(STEP_ROWS) {
            let (key, value) = pair?;
            next_from = Some(successor(&key));
            if rewound(&StoredRow::decode(&value)?, engine.now(), ahead).is_some() {
                keys.push(key);
            }
        }
        while !keys.is_empty() {
            // On a full disk nothing is swept until this work is done, so it counts as freeing.
            let bytes = room::step_bytes(engine, Purpose::Free, STEP_BYTES);
            let job =
                move |txn: &mut Txn<'_>, set: &Arc<SetState>| write(txn, set, keys, ahead, bytes);
            keys =
                handle.write_blocking(Grouping::Alone, Demand::Room(Purpose::Free, bytes), job)?;
        }
    }
    handle.write_blocking(
        Grouping::Alone,
        Demand::Room(Purpose::Free, 0),
        |txn, set| {
            // The commit raises this to the present time.
            txn.counts_mut(set).as_of = 0;
            Ok(())
        },
    )
}

/// Rewinds the rows at these store keys, and returns the keys that did not fit in `bytes`.
fn write(
    txn: &mut Txn<'_>,
    set: &Arc<SetState>,
    mut keys: Vec<Slice>,
    ahead: Millis,
    bytes: usize,
) -> Result<Vec<Slice>> {
    txn.assert_untouched();
    while txn.batch.as_bytes().len() < bytes
        && let Some(store_key) = keys.pop()
    {
        write_key(txn, set, &store_key, ahead)?;
    }
    Ok(keys)
}

fn write_key(
    txn: &mut Txn<'_>,
    set: &Arc<SetState>,
    store_key: &[u8],
    ahead: Millis,
) -> Result<()> {
    let Some(old) = schema::read_row(&*txn.snapshot, store_key)? else {
        return Ok(());
    };
    let Some(new) = rewound(&old, txn.now, ahead) else {
        return Ok(());
    };

    let key = &store_key[PREFIX_LEN..];
    let mut unfinished = None;
    if let (Some(old_place), Some(new_place)) = (old.place, new.place) {
        let mut entry = schema::read_unfinished(&*txn.snapshot, set.id, old_place, key)?;
        entry.turn = new_place.turn;
        unfinished = Some(entry);
    }
    let at = RowKey::new(set, key);
    txn.write_row(at, Some(&old), Some((new.row, unfinished.as_ref())));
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
    if let Some(place) = &mut new.place
        && place.turn > now.midpoint(ahead)
    {
        place.turn = now;
    }
    if new == *old { None } else { Some(new) }
}
