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
    /// The key's index in the caller's list.
    pub index: usize,
    pub key: &'a [u8],
    hash: u64,
    /// The first run that may have the key. The newer ones do not.
    next_run: usize,
}

impl<'a> Wanted<'a> {
    /// `hash` is the key's hash, seeded with the store's salt.
    #[inline]
    pub fn new(index: usize, key: &'a [u8], hash: u64) -> Self {
        Self {
            index,
            key,
            hash,
            next_run: 0,
        }
    }

    #[inline]
    pub fn hash(&self) -> u64 {
        self.hash
    }
}

/// A key, and the next extent that may hold it.
struct FilterHit<'a> {
    wanted: Wanted<'a>,
    extent: &'a Extent,
    /// The search of the extent's cached index, if it has one.
    search: Search,
}

/// A key, and the block that may hold it.
struct BlockRead<'a> {
    wanted: Wanted<'a>,
    table: &'a SsTable,
    place: Range<u64>,
}

impl BlockRead<'_> {
    #[inline]
    fn is_of_same_block(&self, other: &Self) -> bool {
        self.place == other.place && ptr::eq(self.table, other.table)
    }
}

/// Calls `found` with the newest entry that the first `depth` runs have for each key; `None` is a
/// deletion. Returns the indexes of the keys that are out of `reach`.
pub fn find_each<'a>(
    runs: &'a Runs,
    depth: usize,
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
        let hits = self.pass_filters();
        let ties: Vec<Ties> = hits
            .iter()
            .map(|hit| match &hit.extent.cached_index {
                Some(index) => index.narrow(hit.search, hit.wanted.key),
                None => Ties::default(),
            })
            .collect();
        let prefetch = |nth: usize| {
            if let Some(hit) = hits.get(nth)
                && let Some(index) = &hit.extent.cached_index
            {
                index.prefetch_groups(&ties[nth]);
            }
        };
        for nth in 0..AHEAD {
            prefetch(nth);
        }

        let mut reads = Vec::with_capacity(hits.len());
        for (nth, (&FilterHit { wanted, extent, .. }, ties)) in hits.iter().zip(&ties).enumerate() {
            prefetch(nth + AHEAD);
            let table = &*extent.table;
            let place = match &extent.cached_index {
                Some(index) => table.parsed(index.find(ties, wanted.key))?,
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

    /// Takes the wanted keys, and gives the next extent that may hold each. A key that no run may
    /// hold is dropped.
    fn pass_filters(&mut self) -> Vec<FilterHit<'a>> {
        let mut hits = Vec::with_capacity(self.wanted.len());
        let mut extents = Vec::with_capacity(self.wanted.len());
        for run in 0..self.depth {
            // First find each key's extent in this run, and start fetching its filter.
            extents.extend(self.wanted.iter().map(|wanted| {
                if run < wanted.next_run {
                    return None;
                }
                let extent = self.runs.reaching(run, wanted.key)?;
                if let Some(index) = &extent.cached_index {
                    index.prefetch_filter(wanted.hash);
                }
                Some(extent)
            }));

            // Then ask the filters. A key stays wanted, for the next run, unless it passes.
            let mut extents = extents.drain(..);
            self.wanted.retain(|&wanted| {
                let Some(Some(extent)) = extents.next() else {
                    return true;
                };
                let is_inside = || *extent.keys.start <= *wanted.key;
                let search = match &extent.cached_index {
                    Some(index) if index.may_hold(wanted.hash) && is_inside() => {
                        index.begin(wanted.key)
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
                hits.push(FilterHit {
                    wanted: Wanted { next_run, ..wanted },
                    extent,
                    search,
                });
                false
            });
        }
        self.wanted.clear();
        hits
    }

    /// Searches the blocks that are in the page cache, and then reads the others from the disk.
    fn read_blocks(&mut self, reads: &[BlockRead<'a>]) -> Result<()> {
        let may_map = self.reach == Reach::Disk && reads.len() > MIN_MAPPED_READS;
        // When the present series of mapped reads began. `None` while reads are not mapped.
        let mut mapping_since = None;
        let mut buffer = Vec::new();
        // The length of the block in `buffer`, if it has one.
        let mut len = None;
        let mut missed = Vec::new();
        for (nth, read) in reads.iter().enumerate() {
            // Mapped reads would wait for the disk one at a time. So they pause after a stall, and
            // end once a block turns out not to be cached.
            if may_map && (nth == 1 || nth % STALL_READS == 0) {
                let now = Instant::now();
                let has_stalled = mapping_since.is_some_and(|since| now - since > STALL);
                mapping_since = if has_stalled || !missed.is_empty() {
                    None
                } else {
                    Some(now)
                };
            }

            // The links of one web page are often neighbours in the store too, and share a block.
            if len.is_some() && !read.is_of_same_block(&reads[nth - 1]) {
                len = None;
            }
            if len.is_none() && mapping_since.is_some() {
                if let Some(later) = reads.get(nth + AHEAD) {
                    later.table.prefetch_block(&later.place);
                }
                len = read.table.copy_block(&read.place, &mut buffer);
            }
            if len.is_none() {
                len = read.table.try_read_block(&read.place, &mut buffer);
            }

            match len {
                Some(len) => self.search(read, &buffer[..len])?,
                None if self.reach == Reach::Memory => self.out_of_reach.push(read.wanted.index),
                None => missed.push(read),
            }
        }

        // The system fetches the later blocks while this thread waits for the first.
        for read in missed.iter().skip(1) {
            read.table.request_block(&read.place);
        }
        for read in missed {
            match read.table.block(read.place.clone(), &mut buffer) {
                Ok(block) => self.search(read, block)?,
                // A damaged block fails only the keys that it may have held.
                Err(_) if read.table.has_lost(&read.place, read.wanted.hash) == Some(false) => {
                    self.wanted.push(read.wanted);
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Reports the key if the block has it. Otherwise the key is wanted again, from the next run.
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
