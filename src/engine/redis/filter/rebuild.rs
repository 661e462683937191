//! Making a set's filter complete by a scan, in the background.

use std::time::{Duration, Instant};

use std::sync::Arc;

use crate::Result;
use crate::engine::redis::partitions::handle::Partitions;
use crate::engine::redis::partitions::scan::{KeyScan, ScanForm};
use crate::engine::redis::partitions::status;

/// How long other writers must have been silent before the filter is built again. After a long scan
/// it is longer, so that replicas which take turns spend at most a tenth of their time scanning.
const QUIET_PERIOD: Duration = Duration::from_secs(5);

pub fn rebuild_if_due(partitions: &Arc<Partitions>, rows: u64) {
    let quiet = QUIET_PERIOD.max(10 * partitions.filter_task.last_scan());
    if partitions.mirror.quiet_for(quiet) && partitions.mirror.filter.wants_rebuild(rows) {
        start_rebuild(partitions);
    }
}

pub fn start_rebuild(partitions: &Arc<Partitions>) {
    let owned = partitions.clone();
    partitions.filter_task.start(async move {
        let (set, started) = (&owned.name, Instant::now());
        match scan_into_filter(&owned).await {
            Ok(true) => tracing::info!(set, "rebuilt the filter"),
            Ok(false) => {}
            Err(why) => tracing::warn!(set, "the filter's rebuild failed: {why}"),
        }
        owned.filter_task.note_scan(started.elapsed());
    });
}

/// Completes the filter of a set that was found empty. It must come before the set is served, so
/// that no key is added in between.
pub fn complete_empty(partitions: &Partitions) {
    if let Some(rebuild) = partitions.mirror.filter.begin_rebuild(0) {
        partitions.mirror.finish(rebuild);
    }
}

/// False if it gave way to another writer, or no filter fits.
async fn scan_into_filter(partitions: &Arc<Partitions>) -> Result<bool> {
    let rows = status::read(partitions).await?.rows();
    let Some(rebuild) = partitions.mirror.filter.begin_rebuild(rows) else {
        return Ok(false);
    };
    let mut scan = KeyScan::new(partitions.clone(), ScanForm::All, Vec::new());
    while !rebuild.is_futile()
        && let Some((_, keys)) = scan.next().await?
    {
        rebuild.feed(&partitions.mirror.hashes(&keys));
    }
    Ok(partitions.mirror.finish(rebuild))
}
