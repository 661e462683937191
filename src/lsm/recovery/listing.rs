//! What a manifest lists, in a form that is the same for every format.

use crate::Result;
use crate::lsm::encoding::keys::KeyRange;
use crate::lsm::files::folder::{Folder, damaged};
use crate::lsm::run::manifest::{self, Manifest};
use crate::lsm::table::TableMeta;

/// An extent as a manifest lists it.
pub struct ListedExtent {
    pub table: TableMeta,
    pub keys: KeyRange,
    pub is_cut: bool,
    pub last_commit: u64,
}

pub fn listed_runs(
    folder: &Folder,
    manifest: Manifest,
) -> Result<(u64, u64, Vec<Vec<ListedExtent>>)> {
    let listed = |run: &Vec<manifest::ExtentMeta>| {
        let extents = run.iter().zip(manifest::ranges(run)?);
        let listed = |(it, keys): (&manifest::ExtentMeta, _)| ListedExtent {
            table: it.table,
            keys,
            is_cut: it.cut,
            last_commit: it.last_commit,
        };
        Some(extents.map(listed).collect())
    };
    let runs = manifest.runs.iter().map(listed).collect::<Option<_>>();
    let runs = runs.ok_or_else(|| damaged(&folder.manifest(), "a key in it is malformed"))?;
    Ok((manifest.salt, manifest.flushed, runs))
}
