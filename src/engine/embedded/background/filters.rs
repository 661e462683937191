//! Feeds filters from scans of their sets' rows.

use crate::Result;
use crate::engine::embedded::handle::EmbeddedSet;
use crate::engine::embedded::schema::{PREFIX_LEN, Space, StoredRow};
use crate::engine::embedded::state::damage;
use crate::engine::embedded::write::writer::Grouping;
use crate::filter::Rebuild;
use crate::lsm::{Scan, Snapshot};
use crate::util::{Millis, in_parallel};

const STEP_KEYS: usize = 4096;

/// An error of `check_running` abandons the rebuild.
pub fn rebuild(handle: &EmbeddedSet, check_running: impl Fn() -> Result<()> + Sync) -> Result<()> {
    // A filter without the keys of a damaged block would call them new.
    if damage::check_rows(&handle.engine, handle.set.id).is_err() {
        return Ok(());
    }
    // Between commits, so that each row is either in the snapshot or inserted afterwards.
    let (rebuild, counts, snapshot) = handle.write_blocking(Grouping::Alone, |txn, set| {
        let counts = set.counts();
        Ok((
            set.filter.begin_rebuild(counts.rows),
            counts,
            txn.engine.store.snapshot(),
        ))
    })?;
    let Some(rebuild) = rebuild else {
        return Ok(());
    };
    let parts = scan_rows(handle, &*snapshot, 0);
    drop(snapshot);
    let feed = |hashes: Vec<u64>| check_running().map(|()| rebuild.feed(&hashes));
    feed_rows(handle, &rebuild, parts, counts.swept_through, feed)?;
    swap_in(handle, rebuild)
}

/// Adds the rows written after a commit to a Bloom filter that was saved then.
pub fn catch_up(
    handle: &EmbeddedSet,
    rebuild: &Rebuild,
    commit: u64,
    check_running: impl Fn() -> Result<()> + Sync,
) -> Result<()> {
    let parts = scan_rows(handle, &*handle.engine.store.snapshot(), commit);
    let feed = |hashes| check_running().map(|()| rebuild.feed_missing(hashes));
    feed_rows(
        handle,
        rebuild,
        parts,
        handle.set.counts().swept_through,
        feed,
    )
}

/// Passes on the hashes of the rows that are not swept, unless the rebuild becomes futile.
fn feed_rows(
    handle: &EmbeddedSet,
    rebuild: &Rebuild,
    parts: Vec<Scan>,
    swept_through: Millis,
    feed: impl Fn(Vec<u64>) -> Result<()> + Sync,
) -> Result<()> {
    let is_kept =
        |value: &[u8]| Ok(swept_through == 0 || !StoredRow::decode(value)?.is_swept(swept_through));
    let fed = in_parallel(parts, |mut rows| {
        while let Some(hashes) = next_hashes(handle, &mut rows, is_kept)?
            && !rebuild.is_futile()
        {
            feed(hashes)?;
        }
        Ok(())
    });
    fed.map(drop)
}

fn scan_rows(handle: &EmbeddedSet, snapshot: &dyn Snapshot, after_commit: u64) -> Vec<Scan> {
    let threads = handle.engine.options.background_threads();
    snapshot.scan_in_parts(&Space::Row.prefix(handle.set.id), after_commit, threads)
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
