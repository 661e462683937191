//! Finds many keys in the runs at once.
//!
//! A lookup is a chain of waits: for a filter, an index and a block, from memory or from the disk.
//! Each link is taken for all keys before the next, so that their waits overlap.

use std::ops::Range;
use std::ptr;
use std::time::{Duration, Instant};

use super::extents::{Extent, Runs};
use crate::Result;
use crate::lsm::Reach;
use crate::lsm::encoding::block::BlockReader;
use crate::lsm::encoding::fences::{Search, Ties};
use crate::lsm::table::SsTable;

/// Fewer blocks than this are not worth the wait that a mapped page may bring.
const MIN_MAPPED_READS: usize = 32;

/// How many keys ahead of the present one an index or a block is prefetched.
const AHEAD: usize = 4;

/// `STALL_READS` mapped reads that take this long have probably waited for the disk.
const STALL: Duration = Duration::from_micros(40);
const STALL_READS: usize = 8;

#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    /// What the caller knows it by.
    pub index: usize,
    pub key: &'a [u8],
    hash: u64,
    /// The newer runs do not have it.
    next_run: usize,
}

impl<'a> Wanted<'a> {
    /// `hash` is under the store's salt.
    #[inline]
    pub fn new(index: usize, key: &'a [u8], hash: u64) -> Self {
        let next_run = 0;
        Self {
            index,
            key,
            hash,
            next_run,
        }
    }

    #[inline]
    pub fn hash(&self) -> u64 {
        self.hash
    }
}

struct BlockRead<'a> {
    wanted: Wanted<'a>,
    table: &'a SsTable,
    place: Range<u64>,
}

/// Calls `found` with the newest entry that the first `depth` runs have for each key; `None` is a
/// deletion. Returns the keys that are out of `reach`.
pub fn find_each<'a>(
    (runs, depth): (&'a Runs, usize),
    wanted: Vec<Wanted<'a>>,
    reach: Reach,
    found: impl FnMut(usize, Option<&[u8]>) -> Result<()>,
) -> Result<Vec<usize>> {
    let mut lookup = Lookup {
        runs,
        depth,
        reach,
        wanted,
        out_of_reach: Vec::new(),
        found,
    };
    // A key comes round again after a table's filter has wrongly let it through.
    while !lookup.wanted.is_empty() {
        let reads = lookup.find_blocks()?;
        lookup.read_blocks(&reads)?;
    }
    Ok(lookup.out_of_reach)
}

struct Lookup<'a, F> {
    runs: &'a Runs,
    depth: usize,
    reach: Reach,
    wanted: Vec<Wanted<'a>>,
    out_of_reach: Vec<usize>,
    found: F,
}

impl<'a, F: FnMut(usize, Option<&[u8]>) -> Result<()>> Lookup<'a, F> {
    /// Takes the wanted keys, and gives each one's next block.
    fn find_blocks(&mut self) -> Result<Vec<BlockRead<'a>>> {
        let candidates = self.pass_filters();
        let ties = Vec::from_iter(candidates.iter().map(|(wanted, extent, search)| {
            let summary = extent.cached_index.as_ref();
            summary.map_or_else(Ties::default, |summary| summary.narrow(*search, wanted.key))
        }));
        let prefetch = |nth: usize| {
            let summary = candidates
                .get(nth)
                .and_then(|it| it.1.cached_index.as_ref());
            summary.inspect(|summary| summary.prefetch_groups(&ties[nth]));
        };
        (0..AHEAD).for_each(prefetch);
        let mut reads = Vec::with_capacity(candidates.len());
        for (nth, (&(wanted, extent, _), ties)) in candidates.iter().zip(&ties).enumerate() {
            prefetch(nth + AHEAD);
            let table = &*extent.table;
            let place = match &extent.cached_index {
                Some(summary) => table.parsed(summary.find(ties, wanted.key))?,
                None => table.find(wanted.key)?,
            };
            match place {
                Some(place) => reads.push(BlockRead {
                    wanted,
                    table,
                    place,
                }),
                None => self.wanted.push(wanted),
            }
        }
        Ok(reads)
    }

    /// Takes the wanted keys, and gives the next extent that may hold each, with the search of
    /// its summary begun.
    fn pass_filters(&mut self) -> Vec<(Wanted<'a>, &'a Extent, Search)> {
        let mut candidates = Vec::with_capacity(self.wanted.len());
        let mut extents = Vec::with_capacity(self.wanted.len());
        for run in 0..self.depth {
            extents.extend(self.wanted.iter().map(|wanted| {
                let extent =
                    (wanted.next_run <= run).then(|| self.runs.reaching(run, wanted.key))??;
                (extent.cached_index.as_ref())
                    .inspect(|summary| summary.prefetch_filter(wanted.hash));
                Some(extent)
            }));
            let mut extents = extents.drain(..);
            self.wanted.retain(|&wanted| {
                let Some(Some(extent)) = extents.next() else {
                    return true;
                };
                let is_inside = || *extent.keys.start <= *wanted.key;
                let search = match &extent.cached_index {
                    Some(summary) if summary.may_hold(wanted.hash) && is_inside() => {
                        summary.begin(wanted.key)
                    }
                    Some(_) => return true,
                    None if !is_inside() => return true,
                    None if self.reach == Reach::Memory => {
                        self.out_of_reach.push(wanted.index);
                        return false;
                    }
                    None if extent.table.may_hold(wanted.hash) == Some(false) => return true,
                    None => Search::default(),
                };
                let next_run = run + 1;
                candidates.push((Wanted { next_run, ..wanted }, extent, search));
                false
            });
        }
        self.wanted.clear();
        candidates
    }

    fn read_blocks(&mut self, reads: &[BlockRead<'a>]) -> Result<()> {
        let (mut buffer, mut len, mut missed) = (Vec::new(), None, Vec::new());
        let may_map = self.reach == Reach::Disk && reads.len() > MIN_MAPPED_READS;
        let mut mapping_since = None;
        for (nth, read) in reads.iter().enumerate() {
            let BlockRead { table, place, .. } = read;
            // Mapped reads would wait for the disk one at a time. So they pause after a stall, and
            // end once a block turns out not to be cached.
            if may_map && (nth == 1 || nth % STALL_READS == 0) {
                let now = Instant::now();
                let has_stalled = mapping_since.is_some_and(|since| now - since > STALL);
                mapping_since = (!has_stalled && missed.is_empty()).then_some(now);
            }
            // The links of one page are often neighbours in the store too.
            let is_same =
                |last: &BlockRead<'_>| last.place == *place && ptr::eq(last.table, *table);
            len = len.filter(|_| is_same(&reads[nth - 1]));
            let copy = |_| {
                (reads.get(nth + AHEAD)).inspect(|later| later.table.prefetch_block(&later.place));
                table.copy_block(place, &mut buffer)
            };
            len = len.or_else(|| mapping_since.and_then(copy));
            len = len.or_else(|| table.try_read_block(place, &mut buffer));
            match len {
                Some(len) => self.search(read, &buffer[..len])?,
                None if self.reach == Reach::Memory => self.out_of_reach.push(read.wanted.index),
                None => missed.push(read),
            }
        }
        (missed.iter().skip(1)).for_each(|read| read.table.request_block(&read.place));
        for read in missed {
            self.search(read, read.table.block(read.place.clone(), &mut buffer)?)?;
        }
        Ok(())
    }

    #[inline]
    fn search(&mut self, read: &BlockRead<'a>, block: &[u8]) -> Result<()> {
        let mut reader = BlockReader::default();
        let is_equal = reader.seek(block, read.wanted.key, |_| {});
        if read.table.parsed(is_equal)? == Some(true) {
            return (self.found)(read.wanted.index, reader.value(block));
        }
        self.wanted.push(read.wanted);
        Ok(())
    }
}
