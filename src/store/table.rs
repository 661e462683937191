//! One sorted, immutable file in `lsm-tree`'s table format, in which every block has a checksum.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use lsm_tree::config::BloomConstructionPolicy;
use lsm_tree::table::Writer;
use lsm_tree::table::filter::standard_bloom::Builder;
use lsm_tree::{Cache, Checksum, CompressionType, InternalValue, SeqNo, ValueType};
use xxhash_rust::xxh3::xxh3_64;

use super::Slice;
use super::folder::{Folder, TABLE, cannot, cannot_read, damaged};
use super::manifest::TableEntry;
use super::merge::{Item, Source};
use crate::{Error, Result};

/// Of keys and values before compression. A read decodes one block; smaller ones compress worse.
const BLOCK_BYTES: u32 = 4096;
const TABLE_BYTES: usize = 256 << 20;
const TAIL_BYTES: u64 = 4096;

/// What all of a store's tables share.
pub struct Tables {
    pub folder: Folder,
    pub cache: Arc<Cache>,
    /// The first damage that any read has found.
    pub damage: OnceLock<Error>,
}

pub struct Table {
    inner: lsm_tree::Table,
    pub entry: TableEntry,
    tables: Arc<Tables>,
    file: Doomed,
}

/// A file that is deleted with its last reader, unless a manifest may list it.
struct Doomed {
    path: PathBuf,
    listed: AtomicBool,
}

impl Drop for Doomed {
    fn drop(&mut self) {
        if !*self.listed.get_mut() {
            // If it stays, the next start deletes it.
            let _ = std::fs::remove_file(&self.path);
        }
    }
}

/// The hash that every table's own filter is probed with.
pub fn filter_hash(key: &[u8]) -> u64 {
    Builder::get_hash(key)
}

impl Table {
    /// Writes the next items, up to a table's size; `None` if there were none.
    pub fn write(
        tables: &Arc<Tables>,
        id: u64,
        items: &mut impl Iterator<Item = Result<Item>>,
        with_filter: bool,
    ) -> Result<Option<Self>> {
        let Some(first) = items.next() else {
            return Ok(None);
        };
        let file = Doomed {
            path: tables.folder.numbered(id, TABLE),
            listed: false.into(),
        };
        let failed = |error| match error {
            lsm_tree::Error::Io(error) => cannot("write", &file.path)(error),
            other => cannot("write", &file.path)(std::io::Error::other(other)),
        };
        let mut writer = Writer::new(file.path.clone(), id, 0)
            .map_err(failed)?
            .use_partitioned_index()
            .use_data_block_size(BLOCK_BYTES)
            .use_data_block_hash_ratio(0.0)
            .use_data_block_compression(CompressionType::Lz4)
            .use_bloom_policy(BloomConstructionPolicy::BitsPerKey(if with_filter {
                10.0
            } else {
                0.0
            }));
        let mut bytes = 0;
        for item in std::iter::once(first).chain(items) {
            let (key, value) = item?;
            let kind = if value.is_some() {
                ValueType::Value
            } else {
                ValueType::Tombstone
            };
            let value = value.unwrap_or_else(Slice::empty);
            bytes += key.len() + value.len() + 32;
            writer
                .write(InternalValue::from_components(key, value, 0, kind))
                .map_err(failed)?;
            if bytes >= TABLE_BYTES {
                break;
            }
        }
        writer.finish().map_err(failed)?;
        Self::load(tables, describe(&file.path, id)?, file).map(Some)
    }

    pub fn open(tables: &Arc<Tables>, entry: TableEntry) -> Result<Self> {
        let path = tables.folder.numbered(entry.id, TABLE);
        if describe(&path, entry.id)? != entry {
            return Err(damaged(
                &path,
                "its length or its end is not what was written",
            ));
        }
        Self::load(
            tables,
            entry,
            Doomed {
                path,
                listed: true.into(),
            },
        )
    }

    fn load(tables: &Arc<Tables>, entry: TableEntry, file: Doomed) -> Result<Self> {
        let (path, cache) = (file.path.clone(), tables.cache.clone());
        let inner =
            lsm_tree::Table::recover(path, Checksum::from_raw(0), 0, 0, cache, None, true, true);
        let inner = inner.map_err(|error| read_error(&file.path, error))?;
        Ok(Self {
            inner,
            entry,
            tables: tables.clone(),
            file,
        })
    }

    pub fn set_listed(&self, listed: bool) {
        self.file.listed.store(listed, Ordering::Relaxed);
    }

    pub fn first_key(&self) -> &[u8] {
        self.inner.metadata.key_range.min()
    }

    pub fn last_key(&self) -> &[u8] {
        self.inner.metadata.key_range.max()
    }

    /// How many items it has, and how many of them are deletions.
    pub fn items_and_deletes(&self) -> (u64, u64) {
        (self.inner.metadata.item_count, self.inner.tombstone_count())
    }

    /// `Some(None)` if the key was deleted here.
    pub fn get(&self, key: &[u8], filter_hash: u64) -> Result<Option<Option<Slice>>> {
        let found = self
            .inner
            .get(key, SeqNo::MAX, filter_hash)
            .map_err(|e| self.failed(e))?;
        Ok(found.map(|found| item(found).1))
    }

    /// Its items from `from` on. A whole table is read past the block cache.
    pub fn scan(self: Arc<Self>, from: &Slice) -> Source {
        let items: Box<dyn Iterator<Item = _> + Send> = if **from > *self.first_key() {
            Box::new(self.inner.range(from.clone()..))
        } else {
            match self.inner.scan() {
                Ok(scanner) => Box::new(scanner),
                Err(error) => Box::new(std::iter::once(Err(error))),
            }
        };
        Box::new(items.map(move |found| found.map(item).map_err(|error| self.failed(error))))
    }

    #[cold]
    fn failed(&self, error: lsm_tree::Error) -> Error {
        let error = read_error(&self.file.path, error);
        if matches!(error, Error::Damaged { .. }) && self.tables.damage.set(error.clone()).is_ok() {
            tracing::error!("{error}");
        }
        error
    }
}

fn item(found: InternalValue) -> Item {
    let deleted = found.is_tombstone();
    (found.key.user_key, (!deleted).then_some(found.value))
}

fn describe(path: &Path, id: u64) -> Result<TableEntry> {
    let read = || {
        let file = File::open(path)?;
        let bytes = file.metadata()?.len();
        let mut tail = vec![0; bytes.min(TAIL_BYTES) as usize];
        file.read_exact_at(&mut tail, bytes.saturating_sub(TAIL_BYTES))?;
        Ok(TableEntry {
            id,
            bytes,
            tail_checksum: xxh3_64(&tail),
        })
    };
    read().map_err(cannot_read(path))
}

fn read_error(path: &Path, error: lsm_tree::Error) -> Error {
    match error {
        lsm_tree::Error::Io(error) => cannot_read(path)(error),
        _ => damaged(path, "a block fails its checksum"),
    }
}
