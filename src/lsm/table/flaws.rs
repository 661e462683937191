//! The damage that has been found in a table, and the ways around it.
//!
//! Only a block holds anything that cannot be worked out again. A damaged filter lets every key
//! through, and a damaged index is rebuilt from the blocks, which end where their checksums match.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::directory::PageEntry;
use super::file::CHECKSUM_BYTES;
use super::fingerprints::Fingerprints;
use super::read::MAX_BLOCK_BYTES;
use super::sstable::{Flaw, IndexPage, SsTable};
use crate::Error;
use crate::lsm::encoding::block::{BlockReader, Malformed};
use crate::lsm::encoding::index::{Groups, IndexWriter};
use crate::lsm::encoding::keys::{self, END};
use crate::lsm::files::damage::{Damage, Loss, mend_one_bit};

/// A damaged block is remembered for at least this long, so that an operator's monitoring can notice
/// even a passing fault.
const SHORTEST_FLAW: Duration = Duration::from_secs(5);

/// The search for a block's end reads this much at first, and four times as much on each retry.
const FIRST_WINDOW: u64 = 2 << 10;

/// No block has more entries. Format 1 has the most: 1,536 bytes of the shortest.
const MAX_BLOCK_ENTRIES: usize = 512;

/// A sound block that was found without the index.
struct FoundBlock {
    last_key: Vec<u8>,
    /// Its length with the checksum.
    len: u64,
}

impl SsTable {
    pub fn flaws(&self) -> Vec<Flaw> {
        self.flaws.lock().clone()
    }

    pub fn has_flaws(&self) -> bool {
        !self.flaws.lock().is_empty()
    }

    pub fn has_damaged_blocks(&self) -> bool {
        self.flaws
            .lock()
            .iter()
            .any(|flaw| flaw.damage.loss != Loss::Nothing)
    }

    /// Reads all but the blocks from the disk, and notes any flaws.
    pub fn check_index_and_filter(&self) {
        if self.meta.directory_bytes > 0 {
            self.read_directory();
        }
        for number in 0..self.directory.pages.len() {
            self.index_page(number);
        }
        for number in 0..self.directory.filter_checksums.len() {
            self.filter_page(number);
        }
        self.read_fingerprints();
    }

    /// Whether the damaged block at `place` held a key with this hash, unless nothing tells.
    #[cold]
    pub fn has_lost(&self, place: &Range<u64>, hash: u64) -> Option<bool> {
        let flaws = self.flaws.lock();
        let flaw = flaws.iter().find(|flaw| flaw.place == *place)?;
        let fingerprints = flaw.fingerprints.clone();
        drop(flaws);

        let read = || Fingerprints::of_blocks(&self.read_fingerprints()?, place);
        Some(fingerprints.get_or_init(read).as_ref()?.contains(hash))
    }

    /// Forgets the damaged blocks that read well now, as after a passing fault of the disk. Returns
    /// whether there were any.
    pub fn recheck_blocks(&self) -> bool {
        for flaw in self.flaws.lock().iter_mut() {
            // The read of the fingerprints may have met a passing fault too.
            if flaw.fingerprints.get().is_some_and(Option::is_none) {
                flaw.fingerprints = Arc::default();
            }
        }

        let mut lost = self.flaws();
        lost.retain(|flaw| {
            flaw.damage.loss != Loss::Nothing && flaw.found.elapsed() >= SHORTEST_FLAW
        });
        if !lost.is_empty() {
            // A page that was rebuilt during the fault has taken many blocks for one.
            self.rebuilt_pages.lock().clear();
        }
        lost.retain(|flaw| self.is_block_sound(flaw.place.start));
        for Flaw { place, .. } in &lost {
            self.flaws.lock().retain(|flaw| flaw.place != *place);
        }
        !lost.is_empty()
    }

    /// Reads the block that has this byte, without noting a flaw in it.
    fn is_block_sound(&self, offset: u64) -> bool {
        let Ok(block) = self.block_at(offset) else {
            return false;
        };
        let mut stored = Vec::new();
        self.read(block.place.clone(), &mut stored).is_ok()
            && self.checked(block.place.start, &stored).is_some()
    }

    /// A damaged block as it was written, if one bit is all that is wrong with it.
    pub fn mended_block(&self, place: Range<u64>) -> Option<Vec<u8>> {
        let mut stored = Vec::new();
        self.read(place.clone(), &mut stored).ok()?;
        let len = stored.len();
        let is_sound = |stored: &[u8]| self.checked(place.start, stored).is_some();
        if !is_sound(&stored) && !mend_one_bit(&mut stored, len, is_sound) {
            return None;
        }
        stored.truncate(len - CHECKSUM_BYTES);
        Some(stored)
    }

    /// Notes that a block failed a read, and returns the error for that read.
    #[cold]
    pub(super) fn damaged_block(&self, place: Range<u64>, cause: Option<io::Error>) -> Error {
        let keys = match self.block_at(place.start) {
            Ok(block) => {
                let start = match &block.previous_bound {
                    Some(previous) => keys::successor(previous),
                    None => Vec::new(),
                };
                start..keys::successor(&block.bound)
            }
            // For all that is known, the block may hold any key.
            Err(Malformed) => Vec::new()..keys::successor(END),
        };
        self.context.failed_reads.fetch_add(1, Relaxed);
        self.note_flaw(place, "block", cause, Loss::Keys(keys))
            .to_error()
    }

    /// Records and logs a flaw, unless it is known already. Without a `cause`, the part was read
    /// but failed its checksum.
    #[cold]
    pub(super) fn note_flaw(
        &self,
        place: Range<u64>,
        part: &str,
        cause: Option<io::Error>,
        loss: Loss,
    ) -> Damage {
        let fault = match cause {
            Some(cause) => format!("cannot be read: {cause}"),
            None => "fails its checksum".into(),
        };
        let detail = format!("the {part} at byte {} {fault}", place.start);
        let damage = Damage::new(self.path(), detail, loss);

        let mut flaws = self.flaws.lock();
        if !flaws.iter().any(|flaw| flaw.place == place) {
            match damage.loss {
                Loss::Nothing => tracing::warn!(
                    "{} is damaged ({}); that part costs no key, and can be written again",
                    self.path().display(),
                    damage.detail
                ),
                _ => tracing::error!("{}", damage.to_error()),
            }
            flaws.push(Flaw {
                place,
                damage: damage.clone(),
                found: Instant::now(),
                fingerprints: Arc::default(),
            });
        }
        damage
    }

    /// The stand-in for a damaged page of the index, which is built on first use and then kept.
    #[cold]
    pub(super) fn rebuilt_page(&self, number: usize) -> Arc<IndexPage> {
        let mut rebuilt = self.rebuilt_pages.lock();
        let build = || Arc::new(self.index_blocks(&self.directory.pages[number]));
        rebuilt.entry(number).or_insert_with(build).clone()
    }

    /// Works a page out from its blocks. If a block is damaged too, it and the rest of the page's
    /// blocks count as one.
    fn index_blocks(&self, page: &PageEntry) -> IndexPage {
        let mut index = IndexWriter::default();
        let mut rest = page.blocks.clone();
        while let Some(block) = self.first_block_in(rest.clone()) {
            let place = rest.start..rest.start + block.len;
            rest.start = place.end;
            if rest.is_empty() {
                index.add(&page.bound, place);
            } else {
                index.add(&block.last_key, place);
            }
        }
        if !rest.is_empty() {
            index.add(&page.bound, rest);
        }

        let bytes = index.finish();
        let groups = Groups::read(&bytes, page.blocks.start).expect("an index just written");
        IndexPage { bytes, groups }
    }

    /// The block that starts `place`, if it is sound.
    fn first_block_in(&self, place: Range<u64>) -> Option<FoundBlock> {
        let file_len = self.file.length().ok()?;
        let end = place.end.min(file_len);
        let mut window = FIRST_WINDOW;
        let mut bytes = Vec::new();
        while (bytes.len() as u64) < end.saturating_sub(place.start) && window <= MAX_BLOCK_BYTES {
            let window_end = end.min(place.start + window);
            self.read(place.start..window_end, &mut bytes).ok()?;
            if let Some(block) = self.find_block_end(place.start, &bytes) {
                return Some(block);
            }
            window *= 4;
        }
        None
    }

    /// Tries the end of each entry as the end of the block that `bytes`, read at `offset`, start
    /// with.
    fn find_block_end(&self, offset: u64, bytes: &[u8]) -> Option<FoundBlock> {
        let mut reader = BlockReader::default();
        let mut last_key = Vec::new();
        for _ in 0..MAX_BLOCK_ENTRIES {
            let Ok(Some(_)) = reader.step_key(bytes, &mut last_key) else {
                return None;
            };
            let stored = bytes.get(..reader.position() + CHECKSUM_BYTES)?;
            if self.checked(offset, stored).is_some() {
                let len = stored.len() as u64;
                return Some(FoundBlock { last_key, len });
            }
        }
        None
    }
}
