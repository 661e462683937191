//! Rewrites a folder of format 1 in the current format.

use super::format_1;
use super::scanned_folder::ScannedFolder;
use crate::lsm::LsmOptions;
use crate::lsm::run::extents;
use crate::lsm::run::manifest::ManifestText;
use crate::lsm::run::writer::TableLimit;
use crate::util::Size;
use crate::{Error, Result};

/// Writes all that the folder holds as one run of the current format. Until the manifest is
/// replaced, the folder still has format 1, with some tables that it does not list.
pub fn upgrade(mut scanned: ScannedFolder, text: &ManifestText, options: LsmOptions) -> Result<()> {
    let folder = scanned.context.folder.clone();
    let needed = upgraded_bytes(&scanned, format_1::dead_share(&folder, text)?);
    let free = folder.free_bytes().unwrap_or(u64::MAX);
    let not_upgraded = |why: String| {
        Error::Unavailable(format!(
            "{} has format 1 and was left as it was, because its upgrade {why}",
            folder.path().display()
        ))
    };
    if needed > free {
        return Err(not_upgraded(format!(
            "needs about {} of free disk and there is {}: free some space, or move the folder to \
             a larger disk",
            Size(needed),
            Size(free)
        )));
    }

    tracing::info!(
        "upgrading the data folder from format 1: rewriting {}",
        Size(needed)
    );
    let limit = TableLimit::new(needed, free, options);
    match scanned.flush_logs(limit, true) {
        Ok(old_runs) => scanned.commit(&old_runs),
        Err(Error::Unavailable(why)) => Err(not_upgraded(format!("failed: {why}"))),
        Err(other) => Err(other),
    }
}

/// About how large the new run will be.
fn upgraded_bytes(scanned: &ScannedFolder, dead_share: f64) -> u64 {
    let tables = extents::extents(&scanned.runs).map(|extent| &extent.table);
    let table_bytes: u64 = tables.map(|table| table.meta.file_bytes()).sum();
    let from_tables = (table_bytes as f64 * (1.0 - dead_share)) as u64;

    // A table is taken to store a batch in half of its size.
    let batches = scanned.logs.iter().flat_map(|log| &log.batches);
    let from_logs: u64 = batches.map(|batch| batch.as_bytes().len() as u64 / 2).sum();
    from_tables + from_logs
}
