//! Rewrites a folder of format 1 in the current format.

use super::format_1::{OldManifest, OldTable};
use super::scanned_folder::ScannedFolder;
use crate::lsm::LsmOptions;
use crate::lsm::run::extents;
use crate::lsm::run::manifest::ManifestText;
use crate::lsm::run::writer::TableLimit;
use crate::util::Size;
use crate::{Error, Result};

/// Writes all that the folder holds as one run of today's format. Until the manifest is replaced,
/// the folder is still of format 1, with some tables that it does not list.
pub fn upgrade(mut scanned: ScannedFolder, text: &ManifestText, options: LsmOptions) -> Result<()> {
    let folder = scanned.context.folder.clone();
    let tables = text.parse::<OldManifest>(&folder)?.tables;
    let sum = |of: fn(&OldTable) -> u64| tables.iter().map(of).sum::<u64>();
    // Each deletion takes an older entry with it.
    let dead_share = 2.0 * sum(|table| table.deletions) as f64 / sum(|t| t.entries).max(1) as f64;
    let stored = extents::extents(&scanned.runs).map(|extent| extent.table.meta.file_bytes());
    let live_bytes = (stored.sum::<u64>() as f64 * (1.0 - dead_share)) as u64;
    let batches = scanned.logs.iter().flat_map(|log| &log.batches);
    let needed = live_bytes
        + batches
            .map(|it| it.as_bytes().len() as u64 / 2)
            .sum::<u64>();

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
    let old = scanned
        .flush_logs(limit, true)
        .map_err(|error| match error {
            Error::Unavailable(why) => not_upgraded(format!("failed: {why}")),
            other => other,
        })?;
    scanned.commit(&old)
}
