//! Feeds filters from scans of their sets' rows.

use crate::Result;
use crate::engine::embedded::handle::EmbeddedSet;
use crate::engine::embedded::schema::{PREFIX_LEN, Space, StoredRow};
use crate::engine::embedded::state::damage;
use crate::engine::embedded::write::room::Demand;
use crate::engine::embedded::write::writer::Grouping;
use crate::filter::Rebuild;
use crate::lsm::{Scan, Snapshot};
use crate::util::{Millis, in_parallel};

/// The most rows whose hashes go to a filter at once.
const STEP_KEYS: usize = 4096;

/// Replaces a set's filter with one built from its rows. An error of `check_running` abandons the
/// rebuild.
pub fn rebuild(handle: &EmbeddedSet, check_running: impl Fn() -> Result<()> + Sync) -> Result<()> {
    // A filter without the keys of a damaged block would call them new.
    if damage::check_rows(&handle.engine, handle.set.id).is_err() {
        return Ok(());
    }
    // Between commits, so that each row is either in the snapshot or inserted afterwards.
    let (rebuild, counts, snapshot) =
        handle.write_blocking(Grouping::Alone, Demand::Nothing, |txn, set| {
            txn.assert_untouched();
            let counts = set.counts();
            let rebuild = set.filter.begin_rebuild(counts.rows);
            Ok((rebuild, counts, txn.engine.store.snapshot()))
        })?;
    let Some(rebuild) = rebuild else {
        return Ok(());
    };
    let parts = scan_rows(handle, &*snapshot, 0);
    drop(snapshot);
    let feed = |hashes: Vec<u64>| {
        check_running()?;
        rebuild.feed(&hashes);
        Ok(())
    };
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
    let feed = |hashes| {
        check_running()?;
        rebuild.feed_missing(hashes);
        Ok(())
    };
    let swept_through = handle.set.counts().swept_through;
    feed_rows(handle, rebuild, parts, swept_through, feed)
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
    in_parallel(parts, |mut rows| {
        while let Some(hashes) = next_hashes(handle, &mut rows, is_kept)?
            && !rebuild.is_futile()
        {
            feed(hashes)?;
        }
        Ok(())
    })?;
    Ok(())
}

fn scan_rows(handle: &EmbeddedSet, snapshot: &dyn Snapshot, after_commit: u64) -> Vec<Scan> {
    let threads = handle.engine.options.background_threads();
    snapshot.scan_in_parts(&Space::Row.prefix(handle.set.id), after_commit, threads)
}

/// Puts a rebuilt filter in place. This runs on the writer, so that it cannot come between a
/// removal's commit and that removal's change to the filter.
pub fn swap_in(handle: &EmbeddedSet, rebuild: Rebuild) -> Result<()> {
    handle.write_blocking(Grouping::Alone, Demand::Nothing, |_, set| {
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
    let mut rows = rows.take(STEP_KEYS).peekable();
    if rows.peek().is_none() {
        return Ok(None);
    }
    let mut hashes = Vec::new();
    for pair in rows {
        let (key, value) = pair?;
        if wanted(&value)? {
            hashes.push(handle.set.rules.hash(&key[PREFIX_LEN..]));
        }
    }
    Ok(Some(hashes))
}
