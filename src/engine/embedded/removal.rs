//! Removal by key, by prefix and by expiry. Long removals go in steps, between which claims commit.

use std::sync::Arc;

use super::handle::EmbeddedSet;
use super::schema::{self, PREFIX_LEN, StoredRow};
use super::screen::{Need, Screen};
use super::state::SetState;
use super::txn::{RowKey, Txn};
use super::writer::Grouping;
use crate::Result;
use crate::model::{BatchBuilder, KeyBatch, MAX_KEY_BYTES};

const STEP_KEYS: usize = 2000;
const STEP_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Which {
    All,
    Expired,
}

pub async fn remove(handle: &EmbeddedSet, keys: Arc<KeyBatch>) -> Result<u64> {
    let screen = handle.screen(&keys, Need::Row).await?;
    if screen.rows().next().is_none() {
        return Ok(0);
    }
    let bytes = keys.memory_bytes();
    handle
        .write(Grouping::Grouped, bytes, move |txn, set| {
            delete(txn, set, &keys, &screen, Which::All)
        })
        .await
}

/// Removes rows under a prefix, and returns how many of them were live. `check_running` is asked
/// now and then, and its error ends the scan.
pub fn remove_scanned(
    handle: &EmbeddedSet,
    prefix: &[u8],
    which: Which,
    check_running: impl Fn() -> Result<()>,
) -> Result<u64> {
    let now = handle.core.now();
    let prefix = schema::row_key(handle.set.id, prefix);
    let mut rows = handle.core.store.snapshot().scan(&prefix);
    let mut removed = 0;
    loop {
        let mut step = BatchBuilder::new(&handle.set.rules, MAX_KEY_BYTES, STEP_KEYS, 0);
        let mut bytes = 0;
        while step.positions() < STEP_KEYS && bytes < STEP_BYTES {
            check_running()?;
            let Some((key, value)) = rows.next().transpose()? else {
                break;
            };
            if which == Which::All || !StoredRow::decode(&value)?.is_live(now) {
                step.push_stored(&key[PREFIX_LEN..]);
                bytes += key.len();
            }
        }
        let keys = step.finish();
        if keys.is_empty() {
            return handle.set.check_exists().map(|()| removed);
        }
        // The scan is old by now. Reading again here spares the writer from doing it.
        let screen = handle.screen_blocking(&keys, Need::Row)?;
        removed += handle.write_blocking(Grouping::Grouped, move |txn, set| {
            delete(txn, set, &keys, &screen, which)
        })?;
    }
}

fn delete(
    txn: &mut Txn<'_>,
    set: &Arc<SetState>,
    keys: &KeyBatch,
    screen: &Screen,
    which: Which,
) -> Result<u64> {
    let mut removed = 0;
    for (index, _) in screen.rows() {
        let at = RowKey::in_batch(set, keys, index);
        let Some(old) = txn.row(at, screen, index)? else {
            continue;
        };
        let live = old.is_live(txn.now);
        if which == Which::All || !live {
            txn.write_row(at, Some(&old), None);
            removed += u64::from(live);
        }
    }
    Ok(removed)
}
