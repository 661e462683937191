//! The manifest: the folder's format version, and which tables hold which commits. Replacing it is
//! the one atomic step of writing or merging tables.

use std::fs::{self, File};
use std::io::Write;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::folder::{Folder, cannot, cannot_read, damaged};
use crate::{Error, Result};

pub const HEADER: &str = "firstseen data format ";
pub const FORMAT: u32 = 2;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    /// The version of the files and of what the engine keeps in them. It is in the first line.
    #[serde(skip)]
    pub format: u32,
    /// Random. It seeds every hash and checksum, so that no key can pass for a frame and no other
    /// folder's file for one of ours.
    pub salt: u64,
    /// The tables hold every commit up to this one, and the logs hold the rest.
    pub flushed: u64,
    /// Newest first.
    pub tables: Vec<TableMeta>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableMeta {
    pub id: u64,
    pub entries: u64,
    /// How many of the entries are deletions.
    pub deletions: u64,
    /// The lengths of the file's three parts, in order.
    pub block_bytes: u64,
    pub index_bytes: usize,
    pub filter_bytes: usize,
    /// Of the index and of the filter.
    pub checksums: [u64; 2],
}

impl TableMeta {
    pub fn file_bytes(&self) -> u64 {
        self.block_bytes + (self.index_bytes + self.filter_bytes) as u64
    }
}

impl Manifest {
    pub fn read(folder: &Folder) -> Result<Self> {
        let path = folder.manifest();
        let bytes = fs::read(&path).map_err(cannot_read(&path))?;
        let mut lines = bytes
            .split(|&byte| byte == b'\n')
            .map(|line| str::from_utf8(line).ok());
        let mut line = || lines.next().flatten();
        let format = line().and_then(|line| line.strip_prefix(HEADER)?.parse::<u32>().ok());
        if let Some(newer) = format.filter(|&format| format > FORMAT) {
            return Err(Error::Conflict(format!(
                "{} says data format {newer}, which is newer than this firstseen's format {FORMAT}: \
                 upgrade firstseen, or run `firstseen restore` with a backup into an empty folder",
                path.display()
            )));
        }
        let manifest = line().and_then(|json| serde_json::from_str::<Self>(json).ok());
        let manifest = manifest.zip(format.filter(|&format| format > 0));
        let manifest = manifest.map(|(manifest, format)| Self { format, ..manifest });
        let manifest = manifest.filter(|manifest| manifest.encode().as_bytes() == bytes);
        manifest.ok_or_else(|| damaged(&path, "its checksum does not match"))
    }

    /// Writes it to a temporary file. The present manifest still applies.
    pub fn stage(&self, folder: &Folder) -> Result<()> {
        let path = folder.manifest().with_extension("new");
        let written = File::create(&path).and_then(|mut file| {
            file.write_all(self.encode().as_bytes())?;
            file.sync_all()
        });
        written.map_err(cannot("write", &path))?;
        folder.sync()
    }

    /// Renames the staged manifest into place. That is durable once the folder is synced.
    pub fn switch(folder: &Folder) -> Result<()> {
        let path = folder.manifest();
        fs::rename(path.with_extension("new"), &path).map_err(cannot("replace", &path))
    }

    fn encode(&self) -> String {
        let json = serde_json::to_string(self).expect("a manifest is plain data");
        format!(
            "{HEADER}{}\n{json}\n{:016x}\n",
            self.format,
            xxh3_64(json.as_bytes())
        )
    }
}
