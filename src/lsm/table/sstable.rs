//! An open table, and what it keeps in memory.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;

use super::context::TableContext;
use super::directory::Directory;
use super::file::{TableFile, TableMeta};
use super::fingerprints::Fingerprints;
use super::mapping::Mapping;
use crate::Result;
use crate::lsm::encoding::index::Groups;
use crate::lsm::encoding::keys::END;
use crate::lsm::files::damage::Damage;
use crate::lsm::files::folder::{TABLE, cannot_read, damaged};

/// A part of a table that failed a read.
#[derive(Clone)]
pub struct Flaw {
    /// Where the part is in the file.
    pub place: Range<u64>,
    pub damage: Damage,
    pub(super) found: Instant,
    /// Those of a block's keys, read on first use. `None` if the table has none that are sound.
    pub(super) fingerprints: Arc<OnceLock<Option<Fingerprints>>>,
}

/// A page of the index, ready to be searched.
pub(super) struct IndexPage {
    pub(super) bytes: Vec<u8>,
    pub(super) groups: Groups,
}

pub struct SsTable {
    pub meta: TableMeta,
    pub(super) context: Arc<TableContext>,
    pub(super) file: TableFile,
    pub(super) directory: Directory,
    /// Unset until a mapping is tried, and `None` if that failed.
    pub(super) mapping: OnceLock<Option<Mapping>>,
    pub(super) flaws: Mutex<Vec<Flaw>>,
    /// Damaged pages of the index, as worked out again from their blocks.
    pub(super) rebuilt_pages: Mutex<HashMap<usize, Arc<IndexPage>>>,
}

impl SsTable {
    /// Opens a listed table, and reads its directory. If the directory is damaged, the table is
    /// still whole, but slow to search.
    pub fn open(context: &Arc<TableContext>, meta: TableMeta) -> Result<Self> {
        let mut table = Self::with_directory(context, meta, None)?;
        if let Some(directory) = table.read_directory() {
            table.directory = directory;
        }
        Ok(table)
    }

    /// Opens a listed table with a given directory. Without one, all blocks count as covered by
    /// one damaged page of the index.
    pub fn with_directory(
        context: &Arc<TableContext>,
        meta: TableMeta,
        directory: Option<Directory>,
    ) -> Result<Self> {
        let file = TableFile::new(context.folder.numbered(meta.id, TABLE), true);
        file.length().map_err(cannot_read(&file.path))?;
        let directory = directory.unwrap_or_else(|| {
            let mut directory = Directory::default();
            directory.push(END, meta.block_bytes, 0, 0);
            directory
        });
        Ok(Self::new(context, meta, file, directory))
    }

    pub(super) fn new(
        context: &Arc<TableContext>,
        meta: TableMeta,
        file: TableFile,
        directory: Directory,
    ) -> Self {
        Self {
            meta,
            context: context.clone(),
            file,
            directory,
            mapping: OnceLock::new(),
            flaws: Mutex::default(),
            rebuilt_pages: Mutex::default(),
        }
    }

    pub fn failed_reads_of_store(&self) -> u64 {
        self.context.failed_reads()
    }

    pub fn path(&self) -> &Path {
        &self.file.path
    }

    pub fn check_length(&self) -> Result<()> {
        let length = self.file.length().map_err(cannot_read(self.path()))?;
        if length != self.meta.file_bytes() {
            return Err(damaged(self.path(), "its length is not what was written"));
        }
        Ok(())
    }

    /// Whether a manifest may list the table. If not, its file is deleted when it is dropped.
    pub fn is_listed(&self) -> bool {
        self.file.listed.load(Ordering::Relaxed)
    }

    pub fn set_listed(&self, listed: bool) {
        self.file.listed.store(listed, Ordering::Relaxed);
    }
}
