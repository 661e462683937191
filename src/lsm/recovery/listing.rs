//! What a manifest lists, in a form that is the same for every format.

use crate::Result;
use crate::lsm::encoding::keys::KeyRange;
use crate::lsm::files::folder::{Folder, damaged};
use crate::lsm::run::manifest::{self, Manifest, ManifestText};
use crate::lsm::table::TableMeta;

pub struct Listing {
    pub salt: u64,
    /// The last commit that the runs hold.
    pub flushed: u64,
    /// Newest first.
    pub runs: Vec<Vec<ListedExtent>>,
}

/// An extent as a manifest lists it.
pub struct ListedExtent {
    pub table: TableMeta,
    pub keys: KeyRange,
    pub is_cut: bool,
    pub last_commit: u64,
}

impl Listing {
    /// Parses a manifest of format 2 or later.
    pub fn parse(folder: &Folder, text: &ManifestText) -> Result<Self> {
        let manifest: Manifest = text.parse(folder)?;
        let mut runs = Vec::new();
        for run in &manifest.runs {
            let Some(ranges) = manifest::ranges(run) else {
                return Err(damaged(&folder.manifest(), "a key in it is malformed"));
            };
            let extents = run.iter().zip(ranges).map(|(extent, keys)| ListedExtent {
                table: extent.table,
                keys,
                is_cut: extent.cut,
                last_commit: extent.last_commit,
            });
            runs.push(extents.collect());
        }
        Ok(Self {
            salt: manifest.salt,
            flushed: manifest.flushed,
            runs,
        })
    }
}
