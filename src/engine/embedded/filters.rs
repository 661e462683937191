//! Feeds filters from scans of their sets' rows.

use super::damage;
use super::handle::EmbeddedSet;
use super::schema::{PREFIX_LEN, Space, StoredRow};
use super::writer::Grouping;
use crate::Result;
use crate::filter::Rebuild;
use crate::lsm::Scan;

const STEP_KEYS: usize = 4096;

/// An error of `check_running` abandons the rebuild.
pub fn rebuild(handle: &EmbeddedSet, check_running: impl Fn() -> Result<()>) -> Result<()> {
    // A filter without the keys of a damaged block would call them new.
    if damage::check_rows(&handle.core, handle.set.id).is_err() {
        return Ok(());
    }
    // Between commits, so that each row is either in the snapshot or inserted afterwards.
    let (rebuild, counts, snapshot) = handle.write_blocking(Grouping::Alone, |txn, set| {
        let counts = set.counts();
        Ok((
            set.filter.begin_rebuild(counts.rows),
            counts,
            txn.core.store.snapshot(),
        ))
    })?;
    let Some(rebuild) = rebuild else {
        return Ok(());
    };
    let mut rows = snapshot.scan(&Space::Row.prefix(handle.set.id));
    drop(snapshot);
    let is_kept = |value: &[u8]| {
        Ok(counts.swept_through == 0 || !StoredRow::decode(value)?.is_swept(counts.swept_through))
    };
    while let Some(hashes) = next_hashes(handle, &mut rows, is_kept)?
        && !rebuild.is_futile()
    {
        check_running()?;
        rebuild.feed(&hashes);
    }
    swap_in(handle, rebuild)
}

/// On the writer, so that no removal falls between its commit and its filter.
pub fn swap_in(handle: &EmbeddedSet, rebuild: Rebuild) -> Result<()> {
    handle.write_blocking(Grouping::Alone, |_, set| {
        if set.filter.finish_rebuild(rebuild) {
            set.counters.filter_replaced();
        }
        Ok(())
    })
}

/// The hashes of those among the next rows whose value is `wanted`; `None` after the last.
pub fn next_hashes(
    handle: &EmbeddedSet,
    rows: &mut Scan,
    wanted: impl Fn(&[u8]) -> Result<bool>,
) -> Result<Option<Vec<u64>>> {
    handle.set.check_exists()?;
    let mut hashes = None;
    for pair in rows.take(STEP_KEYS) {
        let ((key, value), hashes) = (pair?, hashes.get_or_insert_with(Vec::new));
        hashes.extend(wanted(&value)?.then(|| handle.set.rules.hash(&key[PREFIX_LEN..])));
    }
    Ok(hashes)
}
