//! The damage that has been found in a table, and the ways around it.
//!
//! Only a block holds anything that cannot be worked out again. A damaged filter lets every key
//! through, and a damaged index is rebuilt from the blocks, which end where their checksums match.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::read::MAX_BLOCK_BYTES;
use super::sstable::{Flaw, IndexPage, SsTable};
use crate::Error;
use crate::lsm::encoding::block::BlockReader;
use crate::lsm::encoding::index::{Groups, IndexWriter};
use crate::lsm::encoding::keys::{self, END, KeyRange};
use crate::lsm::files::damage::{Damage, Loss, mend_one_bit};

/// Long enough for whoever watches the damage to notice one that passes.
const SHORTEST_FLAW: Duration = Duration::from_secs(5);

impl SsTable {
    pub fn flaws(&self) -> Vec<Flaw> {
        self.flaws.lock().clone()
    }

    pub fn has_flaws(&self) -> bool {
        !self.flaws.lock().is_empty()
    }

    pub fn has_lost_blocks(&self) -> bool {
        self.flaws
            .lock()
            .iter()
            .any(|flaw| flaw.damage.loss != Loss::Nothing)
    }

    /// Reads all but the blocks from the disk, and notes any flaws.
    pub fn check_summary(&self) {
        if self.meta.directory_bytes > 0 {
            self.read_directory();
        }
        (0..self.directory.pages.len()).for_each(|number| drop(self.index_page(number)));
        (0..self.directory.filter_checksums.len()).for_each(|page| drop(self.filter_page(page)));
    }

    /// Forgets the damaged blocks that read well now, as after a passing fault of the disk.
    pub fn recheck_blocks(&self) {
        let mut lost = self.flaws();
        lost.retain(|it| it.damage.loss != Loss::Nothing && it.found.elapsed() >= SHORTEST_FLAW);
        if !lost.is_empty() {
            // A page that was rebuilt during the fault has taken many blocks for one.
            self.rebuilt_pages.lock().clear();
        }
        for Flaw { place, .. } in lost {
            let mut stored = Vec::new();
            let is_sound = self.block_at(place.start).is_ok_and(|(block, _)| {
                self.read(block.clone(), &mut stored).is_ok()
                    && self.checked(block.start, &stored).is_some()
            });
            if is_sound {
                self.flaws.lock().retain(|flaw| flaw.place != place);
            }
        }
    }

    /// A damaged block as it was written, if one bit is all that is wrong with it.
    pub fn mended_block(&self, place: Range<u64>) -> Option<Vec<u8>> {
        let mut stored = Vec::new();
        self.read(place.clone(), &mut stored).ok()?;
        let (len, is_sound) = (stored.len(), |it: &[u8]| {
            self.checked(place.start, it).is_some()
        });
        let is_mended = is_sound(&stored) || mend_one_bit(&mut stored, len, is_sound);
        is_mended.then(|| stored[..len - 8].into())
    }

    #[cold]
    pub(super) fn damaged_block(&self, place: Range<u64>, cause: Option<io::Error>) -> Error {
        let bounds = self.block_at(place.start).map(|(_, bounds)| bounds);
        let (before, bound) = bounds.unwrap_or((None, END.into()));
        let start = before.map_or(Vec::new(), |before| keys::successor(&before));
        let keys = start..keys::successor(&bound);
        self.context.has_met_damage.store(true, Relaxed);
        self.note_flaw(place, "block", cause, Some(keys)).to_error()
    }

    #[cold]
    pub(super) fn note_flaw(
        &self,
        place: Range<u64>,
        part: &str,
        cause: Option<io::Error>,
        keys: Option<KeyRange>,
    ) -> Damage {
        let fault = cause.map_or("fails its checksum".into(), |cause| {
            format!("cannot be read: {cause}")
        });
        let detail = format!("the {part} at byte {} {fault}", place.start);
        let damage = Damage::new(self.path(), detail, keys.map_or(Loss::Nothing, Loss::Keys));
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
            let damage = damage.clone();
            flaws.push(Flaw {
                place,
                damage,
                found: Instant::now(),
            });
        }
        damage
    }

    /// If a block is damaged too, it and the rest of the page's blocks count as one.
    #[cold]
    pub(super) fn rebuilt_page(&self, number: usize) -> Arc<IndexPage> {
        let mut rebuilt = self.rebuilt_pages.lock();
        let page = rebuilt.entry(number).or_insert_with(|| {
            let entry = &self.directory.pages[number];
            let (mut index, mut rest) = (IndexWriter::default(), entry.blocks.clone());
            while let Some((last_key, len)) = self.first_block_in(rest.clone()) {
                let place = rest.start..rest.start + len as u64;
                rest.start = place.end;
                let is_last = rest.is_empty();
                index.add(if is_last { &entry.bound } else { &last_key }, place);
            }
            if !rest.is_empty() {
                index.add(&entry.bound, rest);
            }
            let bytes = index.finish();
            let groups = Groups::read(&bytes, entry.blocks.start).expect("an index just written");
            Arc::new(IndexPage { bytes, groups })
        });
        page.clone()
    }

    /// The last key and the length of the sound block that starts `place`.
    fn first_block_in(&self, place: Range<u64>) -> Option<(Vec<u8>, usize)> {
        let end = place.end.min(self.file.file.metadata().ok()?.len());
        let (mut window, mut bytes) = (2 << 10, Vec::new());
        while (bytes.len() as u64) < end.saturating_sub(place.start) && window <= MAX_BLOCK_BYTES {
            self.read(place.start..end.min(place.start + window), &mut bytes)
                .ok()?;
            let (mut reader, mut key) = (BlockReader::default(), Vec::new());
            // Format 1 has the most entries in a block: 1,536 bytes of the shortest.
            for _ in 0..512 {
                let stepped = reader.step_key(&bytes, &mut key);
                let stored = bytes.get(..reader.position() + 8);
                match stored.filter(|_| matches!(stepped, Ok(Some(_)))) {
                    Some(stored) if self.checked(place.start, stored).is_some() => {
                        return Some((key, stored.len()));
                    }
                    Some(_) => {}
                    None => break,
                }
            }
            window *= 4;
        }
        None
    }
}
