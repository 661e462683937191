//! Reads the files of format 1.
//!
//! The current readers know its blocks, index and filter. But each table is a whole run, with no
//! directory: it has one checksum for its index and one for its filter. A frame of its logs lacks
//! the commit's number.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::Arc;

use serde::Deserialize;
use xxhash_rust::xxh3::{Xxh3, xxh3_64_with_seed};

use super::listing::{ListedExtent, Listing};
use crate::Result;
use crate::lsm::WriteBatch;
use crate::lsm::encoding::{index, keys};
use crate::lsm::files::folder::{Folder, TABLE};
use crate::lsm::run::manifest::ManifestText;
use crate::lsm::table::directory::{Directory, is_page_full};
use crate::lsm::table::{FILTER_PAGE_BYTES, SsTable, TableContext, TableMeta};

/// A frame starts with its batch's length (`u32`) and the checksum (`u64`).
const OLD_FRAME_HEADER: usize = 12;

/// No group of 16 bounds is longer.
const MAX_GROUP_BYTES: u32 = 2 << 20;

#[derive(Deserialize)]
struct OldManifest {
    salt: u64,
    flushed: u64,
    tables: Vec<OldTable>,
}

#[derive(Deserialize)]
struct OldTable {
    id: u64,
    entries: u64,
    deletions: u64,
    block_bytes: u64,
    index_bytes: u64,
    filter_bytes: u64,
    /// The checksums of the whole index and of the whole filter.
    checksums: [u64; 2],
}

/// Parses the manifest.
pub fn listing(folder: &Folder, text: &ManifestText) -> Result<Listing> {
    let manifest: OldManifest = text.parse(folder)?;
    let run = |table: &OldTable| {
        let meta = TableMeta {
            id: table.id,
            block_bytes: table.block_bytes,
            index_bytes: table.index_bytes,
            filter_bytes: table.filter_bytes,
            ..TableMeta::default()
        };
        vec![ListedExtent {
            table: meta,
            keys: keys::everything(),
            is_cut: false,
            last_commit: manifest.flushed,
        }]
    };
    let runs = manifest.tables.iter().map(run).collect();
    Ok(Listing {
        salt: manifest.salt,
        flushed: manifest.flushed,
        runs,
    })
}

/// About what share of the tables' entries a merge of them all would drop.
pub fn dead_share(folder: &Folder, text: &ManifestText) -> Result<f64> {
    let manifest: OldManifest = text.parse(folder)?;
    let deletions: u64 = manifest.tables.iter().map(|table| table.deletions).sum();
    let entries: u64 = manifest.tables.iter().map(|table| table.entries).sum();
    // Each deletion takes an older entry with it.
    Ok(2.0 * deletions as f64 / entries.max(1) as f64)
}

/// Opens a table with a directory that is worked out here, or with none if the table is damaged.
pub fn open_table(
    context: &Arc<TableContext>,
    text: &ManifestText,
    meta: TableMeta,
) -> Result<SsTable> {
    let manifest: OldManifest = text.parse(&context.folder)?;
    let directory = match manifest.tables.iter().find(|table| table.id == meta.id) {
        Some(table) => make_directory(context, table).ok(),
        None => None,
    };
    SsTable::with_directory(context, meta, directory)
}

/// Cuts the index and the filter into pages. Fails unless both are sound.
fn make_directory(context: &TableContext, table: &OldTable) -> io::Result<Directory> {
    let mut file = BufReader::new(File::open(context.folder.numbered(table.id, TABLE))?);
    file.seek(SeekFrom::Start(table.block_bytes))?;
    let mut directory = Directory::default();
    let index_checksum = add_index_pages(context, table, &mut file, &mut directory)?;
    let filter_checksum = add_filter_pages(context, table, &mut file, &mut directory)?;
    if [index_checksum, filter_checksum] != table.checksums {
        return Err(malformed());
    }
    Ok(directory)
}

/// Reads the index from `file` into pages of `directory`, and returns the checksum of all of it.
fn add_index_pages(
    context: &TableContext,
    table: &OldTable,
    file: impl Read,
    directory: &mut Directory,
) -> io::Result<u64> {
    let mut whole = Xxh3::with_seed(context.seed(table.id, 0));
    let mut index = file.take(table.index_bytes);
    let mut page = Vec::new();
    // The length of the blocks that `page` covers.
    let mut block_bytes = 0;
    while index.limit() > 0 {
        let group_start = page.len();
        let mut len = [0; 4];
        index.read_exact(&mut len)?;
        page.extend(len);
        let len = u32::from_le_bytes(len).min(MAX_GROUP_BYTES);
        index.by_ref().take(len.into()).read_to_end(&mut page)?;

        let entries = index::entries(&page[group_start..]).map_err(|_| malformed())?;
        block_bytes += entries.iter().map(|entry| entry.block_len).sum::<u64>();
        let bound = &entries.last().ok_or_else(malformed)?.bound;

        if index.limit() == 0 || is_page_full(page.len(), bound) {
            whole.update(&page);
            let offset = table.block_bytes + directory.index_bytes() as u64;
            let checksum = context.checksum(table.id, offset, &page);
            directory.push(bound, block_bytes, page.len(), checksum);
            block_bytes = 0;
            page.clear();
        }
    }
    Ok(whole.digest())
}

/// Reads the filter from `file` into pages of `directory`, and returns the checksum of all of it.
fn add_filter_pages(
    context: &TableContext,
    table: &OldTable,
    mut file: impl Read,
    directory: &mut Directory,
) -> io::Result<u64> {
    let mut whole = Xxh3::with_seed(context.seed(table.id, 0));
    let filter_offset = table.block_bytes + table.index_bytes;
    let mut page = Vec::new();
    for start in (0..table.filter_bytes).step_by(FILTER_PAGE_BYTES) {
        let len = FILTER_PAGE_BYTES.min((table.filter_bytes - start) as usize);
        page.resize(len, 0);
        file.read_exact(&mut page)?;
        whole.update(&page);
        let checksum = context.checksum(table.id, filter_offset + start, &page);
        directory.filter_checksums.push(checksum);
    }
    Ok(whole.digest())
}

fn malformed() -> io::Error {
    io::ErrorKind::InvalidData.into()
}

/// Gives each frame of a log its commit's number, as the current format has it. Damage before a
/// sound frame stays one bad frame.
pub fn transcode_log(old: Vec<u8>, salt: u64, first_commit: u64) -> Vec<u8> {
    let mut new = Vec::new();
    let mut rest = &old[..];
    let mut commit = first_commit;
    while let Some(frame) = next_sound_frame(rest, salt, commit) {
        if frame.place.start > 0 {
            push_numbered(&mut new, &rest[..frame.place.start], commit);
        }
        push_numbered(&mut new, &rest[frame.place.clone()], frame.commit);
        rest = &rest[frame.place.end..];
        commit = frame.commit + 1;
    }
    // Keep what follows the last sound frame, since a repair may yet mend it.
    push_numbered(&mut new, rest, commit);
    new
}

/// Appends an old frame, with the low half of the commit's number put in after its length.
fn push_numbered(log: &mut Vec<u8>, frame: &[u8], commit: u64) {
    let (len, rest) = frame.split_at(frame.len().min(size_of::<u32>()));
    log.extend_from_slice(len);
    log.extend((commit as u32).to_le_bytes());
    log.extend_from_slice(rest);
}

struct OldFrame {
    place: Range<usize>,
    commit: u64,
}

/// The first sound frame in `bytes`, which start where the frame of `expected` should.
fn next_sound_frame(bytes: &[u8], salt: u64, expected: u64) -> Option<OldFrame> {
    for start in 0..bytes.len() {
        let Some((len, rest)) = bytes[start..].split_first_chunk() else {
            break;
        };
        let Some((&checksum, rest)) = rest.split_first_chunk() else {
            break;
        };
        let Some(batch) = rest.get(..u32::from_le_bytes(*len) as usize) else {
            continue;
        };
        if batch.is_empty() || WriteBatch::decode(batch).is_none() {
            continue;
        }

        // Only the checksum tells a frame's commit. Each frame that was skipped took a header.
        let most_skipped = (start / OLD_FRAME_HEADER) as u64;
        for commit in expected..=expected + most_skipped {
            if xxh3_64_with_seed(batch, salt ^ commit) == u64::from_le_bytes(checksum) {
                let place = start..start + OLD_FRAME_HEADER + batch.len();
                return Some(OldFrame { place, commit });
            }
        }
    }
    None
}
