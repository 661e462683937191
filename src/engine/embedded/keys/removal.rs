//! Removal by key and by prefix. Long removals go in steps, between which claims commit.

use std::ops::Range;
use std::sync::Arc;

use crate::Result;
use crate::engine::embedded::handle::EmbeddedSet;
use crate::engine::embedded::read::screen::{Need, Screen};
use crate::engine::embedded::schema::{self, PREFIX_LEN, Space, StoredRow};
use crate::engine::embedded::state::SetState;
use crate::engine::embedded::write::room::{self, Demand, ENTRY_BYTES};
use crate::engine::embedded::write::txn::{RowKey, Txn};
use crate::engine::embedded::write::writer::Grouping;
use crate::engine::{STEP_BYTES, STEP_ROWS};
use crate::lsm::Purpose;
use crate::lsm::keys::successor;
use crate::model::{BatchBuilder, Holder, KeyBatch, MAX_KEY_BYTES};

/// Which of the given keys a removal takes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Scope {
    All,
    Expired,
}

/// Takes one commit, unless the disk is too full for that. Returns how many of the rows were live.
pub async fn remove(handle: &EmbeddedSet, keys: Arc<KeyBatch>) -> Result<u64> {
    let screen = Arc::new(handle.screen(&keys, Need::Row).await?);
    if screen.rows().next().is_none() {
        return Ok(0);
    }
    let mut removed = 0;
    let mut start = 0;
    while start < keys.len() {
        let step_bytes = room::step_bytes(&handle.engine, Purpose::Free, usize::MAX);
        let mut indexes = start..start;
        let mut bytes = 0;
        while indexes.end < keys.len() && bytes < step_bytes {
            bytes += keys.key(indexes.end).len() + ENTRY_BYTES;
            indexes.end += 1;
        }
        start = indexes.end;

        let keys = keys.clone();
        let screen = screen.clone();
        let demand = demand(&keys, &screen, &indexes);
        let job = move |txn: &mut Txn<'_>, set: &Arc<SetState>| {
            delete(txn, set, &keys, &screen, indexes, Scope::All)
        };
        removed += handle.write(Grouping::Grouped, demand, job).await?;
    }
    Ok(removed)
}

/// What it takes to delete the rows of the keys at `indexes`, and their entries.
fn demand(keys: &KeyBatch, screen: &Screen, indexes: &Range<usize>) -> Demand {
    let mut bytes = 0;
    for (index, stored) in screen.rows().filter(|(index, _)| indexes.contains(index)) {
        let entries = if stored.place.is_some() { 2 } else { 1 };
        bytes += entries * (keys.key(index).len() + ENTRY_BYTES);
    }
    Demand::Room(Purpose::Free, bytes)
}

/// Returns how many of the rows were live.
pub fn remove_prefix(handle: &EmbeddedSet, prefix: &[u8]) -> Result<u64> {
    let rows = schema::row_key(handle.set.id, prefix);
    remove_listed(handle, &rows, PREFIX_LEN, Scope::All, || Ok(()))
}

/// Removes the set-aside keys that have expired. An error of `check_running` ends the work.
pub fn remove_expired_set_aside(
    handle: &EmbeddedSet,
    check_running: impl Fn() -> Result<()>,
) -> Result<()> {
    let entries = Space::Unfinished.key(handle.set.id, &[Holder::SetAside.to_stored()]);
    remove_listed(
        handle,
        &entries,
        entries.len(),
        Scope::Expired,
        check_running,
    )?;
    Ok(())
}

/// Removes a key for each store key under `prefix`: the one that starts at its byte `key_start`.
fn remove_listed(
    handle: &EmbeddedSet,
    prefix: &[u8],
    key_start: usize,
    scope: Scope,
    check_running: impl Fn() -> Result<()>,
) -> Result<u64> {
    let mut from = prefix.to_vec();
    let mut removed = 0;
    loop {
        check_running()?;
        let Listed {
            keys,
            screen,
            next_from,
        } = list_step(handle, prefix, &from, key_start)?;
        let demand = demand(&keys, &screen, &(0..keys.len()));
        removed += handle.write_blocking(Grouping::Grouped, demand, move |txn, set| {
            delete(txn, set, &keys, &screen, 0..keys.len(), scope)
        })?;
        match next_from {
            Some(next_from) => from = next_from,
            None => return Ok(removed),
        }
    }
}

/// The keys of one step of a removal.
struct Listed {
    keys: KeyBatch,
    /// Their rows, so that the writer need not read them.
    screen: Screen,
    /// The store key at which the next step starts, unless this is the last.
    next_from: Option<Vec<u8>>,
}

/// Each step has its own snapshot, as a single one would keep the removed keys' tables on the disk.
fn list_step(handle: &EmbeddedSet, prefix: &[u8], from: &[u8], key_start: usize) -> Result<Listed> {
    let mut keys = BatchBuilder::new(&handle.set.rules, MAX_KEY_BYTES, STEP_ROWS, 0);
    let mut rows = Vec::new();
    let mut bytes = 0;
    let mut next_from = None;
    let step_bytes = room::step_bytes(&handle.engine, Purpose::Free, STEP_BYTES);
    let settled = handle.engine.conflicts.settled();
    let pairs = handle.engine.store.snapshot().scan_from(prefix, from);
    for pair in pairs {
        let (store_key, value) = pair?;
        if store_key[0] == Space::Row as u8 {
            rows.push(StoredRow::decode(&value)?);
        }
        keys.push_stored(&store_key[key_start..]);
        bytes += store_key.len() + value.len();
        if keys.positions() == STEP_ROWS || bytes >= step_bytes {
            next_from = Some(successor(&store_key));
            break;
        }
    }

    let keys = keys.finish();
    let screen = if rows.len() == keys.len() {
        Screen::of_rows(settled, handle.engine.now(), rows)
    } else {
        handle.screen_blocking(&keys, Need::Row)?
    };
    Ok(Listed {
        keys,
        screen,
        next_from,
    })
}

/// Deletes the rows of the keys at `indexes`, and returns how many of them were live.
fn delete(
    txn: &mut Txn<'_>,
    set: &Arc<SetState>,
    keys: &KeyBatch,
    screen: &Screen,
    indexes: Range<usize>,
    scope: Scope,
) -> Result<u64> {
    let mut removed = 0;
    for (index, _) in screen.rows().filter(|(index, _)| indexes.contains(index)) {
        let at = RowKey::in_batch(set, keys, index);
        let Some(old) = txn.row(at, screen, index)? else {
            continue;
        };
        if scope == Scope::All || !old.is_live(txn.engine.time.trusted()) {
            txn.write_row(at, Some(&old), None);
            if old.is_live(txn.now) {
                removed += 1;
            }
        }
    }
    Ok(removed)
}
