//! One sorted, immutable file: blocks, an index and a filter in pages, the keys' fingerprints, and a
//! directory of the pages.
//!
//! Every part is checked against its checksum whenever it is read. With the table's `CachedIndex`
//! in memory, finding a key takes one small read; without, up to three.
//!
//! `writer` makes a table, and `sstable` defines the open one. Its methods are grouped by job:
//! `read` for ordinary reads, `page_cache` for quick ones, `cached_index` for the index in memory,
//! and `flaws` for damage. `cursor` reads a range in order.

mod cached_index;
mod context;
mod cursor;
pub mod directory;
mod file;
mod filter;
mod fingerprints;
mod flaws;
mod mapping;
mod page_cache;
mod read;
mod sstable;
mod writer;

pub(super) use self::cached_index::CachedIndex;
pub(super) use self::context::TableContext;
pub(super) use self::cursor::TableCursor;
pub(super) use self::file::TableMeta;
pub(super) use self::filter::PAGE_BYTES as FILTER_PAGE_BYTES;
pub(super) use self::sstable::SsTable;
pub(super) use self::writer::SsTableWriter;
