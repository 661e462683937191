//! Making a set's filter complete by a scan, in the background.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::Result;
use crate::engine::redis::partitions::handle::Partitions;
use crate::engine::redis::partitions::scan::{KeyScan, ScanForm};
use crate::engine::redis::partitions::status;

/// How long other writers must have been silent before the filter is built again.
const QUIET_PERIOD: Duration = Duration::from_secs(5);

/// The silence must also last this many times as long as the last scan, so that servers that take
/// turns at writing spend at most a tenth of their time scanning.
const QUIET_PER_SCAN: u32 = 10;

pub fn rebuild_if_due(partitions: &Arc<Partitions>, rows: u64) {
    let quiet = QUIET_PERIOD.max(QUIET_PER_SCAN * partitions.filter_task.last_scan());
    if partitions.mirror.quiet_for(quiet) && partitions.mirror.filter.wants_rebuild(rows) {
        start_rebuild(partitions);
    }
}

pub fn start_rebuild(partitions: &Arc<Partitions>) {
    let owned = partitions.clone();
    partitions.filter_task.start(async move {
        let set = &owned.name;
        let started = Instant::now();
        match scan_into_filter(&owned).await {
            Ok(true) => tracing::info!(set, "rebuilt the filter"),
            Ok(false) => {}
            Err(why) => tracing::warn!(set, "the filter's rebuild failed: {why}"),
        }
        owned.filter_task.note_scan(started.elapsed());
    });
}

/// Completes the filter of a set that was found empty. Call this before the set is served, so
/// that no key is added in between.
pub fn complete_empty(partitions: &Partitions) {
    if let Some(rebuild) = partitions.mirror.filter.begin_rebuild(0) {
        partitions.mirror.finish(rebuild);
    }
}

/// Returns false if another writer spoiled the scan, or no filter fits in memory.
async fn scan_into_filter(partitions: &Arc<Partitions>) -> Result<bool> {
    let rows = status::read(partitions).await?.rows();
    let Some(rebuild) = partitions.mirror.filter.begin_rebuild(rows) else {
        return Ok(false);
    };
    let mut scan = KeyScan::new(partitions.clone(), ScanForm::All, Vec::new());
    while !rebuild.is_futile()
        && let Some(page) = scan.next().await?
    {
        rebuild.feed(&partitions.mirror.hashes(&page.items));
    }
    Ok(partitions.mirror.finish(rebuild))
}
