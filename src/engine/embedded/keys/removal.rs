//! Removal by key and by prefix. Long removals go in steps, between which claims commit.

use std::ops::Range;
use std::sync::Arc;

use crate::Result;
use crate::engine::embedded::handle::EmbeddedSet;
use crate::engine::embedded::read::screen::{Need, Screen};
use crate::engine::embedded::schema::{self, PREFIX_LEN, Space, StoredRow};
use crate::engine::embedded::state::SetState;
use crate::engine::embedded::write::txn::{RowKey, Txn};
use crate::engine::embedded::write::writer::Grouping;
use crate::engine::{STEP_BYTES, STEP_ROWS};
use crate::lsm::keys::successor;
use crate::model::{BatchBuilder, Holder, KeyBatch, MAX_KEY_BYTES};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Scope {
    All,
    Expired,
}

/// One commit, unless the disk has no room for that.
pub async fn remove(handle: &EmbeddedSet, keys: Arc<KeyBatch>) -> Result<u64> {
    let screen = Arc::new(handle.screen(&keys, Need::Row).await?);
    if screen.rows().next().is_none() {
        return Ok(0);
    }
    let bytes = keys.memory_bytes();
    let has_free_disk = handle.engine.store.check_free_disk(2 * bytes).is_ok();
    let steps = if has_free_disk {
        1
    } else {
        bytes.div_ceil(STEP_BYTES)
    };
    let (step_keys, mut removed) = (keys.len().div_ceil(steps), 0);
    for start in (0..keys.len()).step_by(step_keys) {
        let (keys, screen) = (keys.clone(), screen.clone());
        let job = move |txn: &mut Txn<'_>, set: &Arc<SetState>| {
            delete(
                txn,
                set,
                (&keys, &screen),
                start..start + step_keys,
                Scope::All,
            )
        };
        removed += handle.write(Grouping::Grouped, bytes, job).await?;
    }
    Ok(removed)
}

/// Returns how many of the rows were live.
pub fn remove_prefix(handle: &EmbeddedSet, prefix: &[u8]) -> Result<u64> {
    let rows = schema::row_key(handle.set.id, prefix);
    remove_listed(handle, &rows, PREFIX_LEN, Scope::All, || Ok(()))
}

/// An error of `check_running` ends the work.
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
    )
    .map(drop)
}

/// Removes the keys that the store's keys under `prefix` name from their byte `key_start` on.
fn remove_listed(
    handle: &EmbeddedSet,
    prefix: &[u8],
    key_start: usize,
    scope: Scope,
    check_running: impl Fn() -> Result<()>,
) -> Result<u64> {
    let (mut from, mut removed) = (prefix.to_vec(), 0);
    loop {
        check_running()?;
        let mut step = BatchBuilder::new(&handle.set.rules, MAX_KEY_BYTES, STEP_ROWS, 0);
        // Each step has its own snapshot, as one would keep the removed keys' tables on the disk.
        let settled = handle.engine.conflicts.settled();
        let listed = handle.engine.store.snapshot().scan_from(prefix, &from);
        let (mut bytes, mut rows) = (0, Vec::new());
        for pair in listed {
            let (key, value) = pair?;
            if key[0] == Space::Row as u8 {
                rows.push(StoredRow::decode(&value)?);
            }
            step.push_stored(&key[key_start..]);
            bytes += key.len() + value.len();
            if step.positions() == STEP_ROWS || bytes >= STEP_BYTES {
                from = successor(&key);
                break;
            }
        }
        let is_last = step.positions() < STEP_ROWS && bytes < STEP_BYTES;
        let keys = step.finish();
        // Reading the rows here spares the writer from doing it.
        let screen = if rows.len() == keys.len() {
            Screen::of_rows(settled, handle.engine.now(), rows)
        } else {
            handle.screen_blocking(&keys, Need::Row)?
        };
        removed += handle.write_blocking(Grouping::Grouped, move |txn, set| {
            delete(txn, set, (&keys, &screen), 0..keys.len(), scope)
        })?;
        if is_last {
            return Ok(removed);
        }
    }
}

fn delete(
    txn: &mut Txn<'_>,
    set: &Arc<SetState>,
    (keys, screen): (&KeyBatch, &Screen),
    indexes: Range<usize>,
    scope: Scope,
) -> Result<u64> {
    let mut removed = 0;
    for (index, _) in screen.rows().filter(|row| indexes.contains(&row.0)) {
        let at = RowKey::in_batch(set, keys, index);
        let Some(old) = txn.row(at, screen, index)? else {
            continue;
        };
        let live = old.is_live(txn.now);
        if scope == Scope::All || !old.is_live(txn.engine.time.trusted()) {
            txn.write_row(at, Some(&old), None);
            removed += u64::from(live);
        }
    }
    Ok(removed)
}
