//! Reads the files of format 1.
//!
//! Today's readers know its blocks, index and filter. But each table is a whole run, with one checksum for
//! its index and one for its filter. A frame of its logs lacks the commit's number.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::Deserialize;
use xxhash_rust::xxh3::{Xxh3, xxh3_64_with_seed};

use super::listing::ListedExtent;
use crate::Result;
use crate::lsm::WriteBatch;
use crate::lsm::encoding::{index, keys};
use crate::lsm::files::folder::{Folder, TABLE};
use crate::lsm::run::manifest::ManifestText;
use crate::lsm::table::directory::{Directory, is_page_full};
use crate::lsm::table::{FILTER_PAGE_BYTES, SsTable, TableContext, TableMeta};

#[derive(Deserialize)]
pub struct OldManifest {
    salt: u64,
    flushed: u64,
    pub tables: Vec<OldTable>,
}

#[derive(Deserialize)]
pub struct OldTable {
    id: u64,
    pub entries: u64,
    pub deletions: u64,
    block_bytes: u64,
    index_bytes: u64,
    filter_bytes: u64,
    /// Of the index and of the filter.
    checksums: [u64; 2],
}

pub fn listed_runs(
    folder: &Folder,
    text: &ManifestText,
) -> Result<(u64, u64, Vec<Vec<ListedExtent>>)> {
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
    Ok((manifest.salt, manifest.flushed, runs))
}

pub fn open_table(
    context: &Arc<TableContext>,
    text: &ManifestText,
    meta: TableMeta,
) -> Result<SsTable> {
    let manifest: OldManifest = text.parse(&context.folder)?;
    let table = manifest.tables.iter().find(|table| table.id == meta.id);
    let directory = table.and_then(|table| read_directory(context, table).ok());
    SsTable::with_directory(context, meta, directory)
}

/// Cuts the index and the filter into pages. It fails unless both are sound.
fn read_directory(context: &TableContext, table: &OldTable) -> io::Result<Directory> {
    let mut file = BufReader::new(File::open(context.folder.numbered(table.id, TABLE))?);
    let mut offset = file.seek(SeekFrom::Start(table.block_bytes))?;
    let mut sums = [0; 2].map(|_| Xxh3::with_seed(context.seed(table.id, 0)));
    let (mut directory, mut page, mut block_bytes) = (Directory::default(), Vec::new(), 0);
    let malformed = || io::Error::from(io::ErrorKind::InvalidData);

    let mut index = file.by_ref().take(table.index_bytes);
    while index.limit() > 0 {
        let (start, mut len) = (page.len(), [0; 4]);
        index.read_exact(&mut len)?;
        page.extend(len);
        // No group of 16 bounds is longer.
        let len = u32::from_le_bytes(len).min(2 << 20);
        index.by_ref().take(len.into()).read_to_end(&mut page)?;
        let bounds = index::bounds(&page[start..]).map_err(|_| malformed())?;
        block_bytes += bounds.iter().map(|block| block.1).sum::<u64>();
        let (bound, _) = bounds.last().ok_or_else(malformed)?;
        if index.limit() == 0 || is_page_full(page.len(), bound) {
            sums[0].update(&page);
            let checksum = context.checksum(table.id, offset, &page);
            directory.push(bound, block_bytes, page.len(), checksum);
            (offset, block_bytes) = (offset + page.len() as u64, 0);
            page.clear();
        }
    }
    for start in (0..table.filter_bytes).step_by(FILTER_PAGE_BYTES) {
        page.resize(
            FILTER_PAGE_BYTES.min((table.filter_bytes - start) as usize),
            0,
        );
        file.read_exact(&mut page)?;
        sums[1].update(&page);
        let checksum = context.checksum(table.id, offset + start, &page);
        directory.filter_checksums.push(checksum);
    }
    let is_sound = sums.map(|sum| sum.digest()) == table.checksums;
    is_sound.then_some(directory).ok_or_else(malformed)
}

/// Numbers the frames. Damage before a sound frame stays one bad frame.
pub fn transcode_log(old: Vec<u8>, salt: u64, mut commit: u64) -> Vec<u8> {
    let (mut new, mut rest) = (Vec::new(), &old[..]);
    let mut push = |frame: &[u8], commit: u64| {
        let (len, rest) = frame.split_at(frame.len().min(4));
        new.extend([len, &(commit as u32).to_le_bytes(), rest].concat());
    };
    while let Some((at, len, found)) = (0..rest.len()).find_map(|at| {
        let (len, found) = sound_frame(&rest[at..], salt, commit..=commit + at as u64 / 12)?;
        Some((at, len, found))
    }) {
        if at > 0 {
            push(&rest[..at], commit);
        }
        push(&rest[at..at + len], found);
        (rest, commit) = (&rest[at + len..], found + 1);
    }
    // A repair may yet mend it.
    push(rest, commit);
    new
}

/// The length and the commit of the frame that `bytes` start with, if it is one of `commits`.
fn sound_frame(bytes: &[u8], salt: u64, mut commits: RangeInclusive<u64>) -> Option<(usize, u64)> {
    let (len, rest) = bytes.split_first_chunk()?;
    let (checksum, rest) = rest.split_first_chunk()?;
    let batch = rest.get(..u32::from_le_bytes(*len) as usize);
    let batch = batch.filter(|batch| !batch.is_empty() && WriteBatch::decode(batch).is_some())?;
    let is_its = |commit: &u64| xxh3_64_with_seed(batch, salt ^ commit).to_le_bytes() == *checksum;
    Some((12 + batch.len(), commits.find(is_its)?))
}
