//! Quick ways to a block that is in the page cache. Each may fail for any reason, and then the
//! ordinary read says why.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::mapping::Mapping;
use super::read::MAX_BLOCK_BYTES;
use super::sstable::SsTable;
use crate::util::MappedFile;

/// The processor fetches the rest of a longer block by itself.
const PREFETCHED_BYTES: u64 = 2 << 10;

impl SsTable {
    #[inline]
    pub fn prefetch_block(&self, place: &Range<u64>) {
        if let Some(mapped) = self.mapped() {
            let end = place.end.min(place.start + PREFETCHED_BYTES);
            mapped.prefetch(place.start as usize..end as usize);
        }
    }

    /// Copies a block from the mapping into `buffer`, and returns its length. This waits for the
    /// disk if the block is not in the page cache.
    #[inline]
    pub fn copy_block(&self, place: &Range<u64>, buffer: &mut Vec<u8>) -> Option<usize> {
        let mapped = self.mapped()?;
        mapped.copy(place.start as usize, self.sized_for(place, buffer)?);
        self.checked(place.start, buffer).map(<[u8]>::len)
    }

    /// Reads a block into `buffer` unless that would wait, and returns its length.
    #[cfg(target_os = "linux")]
    #[inline]
    pub fn try_read_block(&self, place: &Range<u64>, buffer: &mut Vec<u8>) -> Option<usize> {
        use std::fs::File;

        use rustix::io::{ReadWriteFlags, preadv2};
        let into = &mut [std::io::IoSliceMut::new(self.sized_for(place, buffer)?)];
        let read = |file: &File| Ok(preadv2(file, into, place.start, ReadWriteFlags::NOWAIT)?);
        let read = self.file.with_open(read).ok()?;
        self.checked(place.start, &buffer[..read]).map(<[u8]>::len)
    }

    /// Has the system start reading a block.
    #[cfg(target_os = "linux")]
    pub fn request_block(&self, place: &Range<u64>) {
        use std::fs::File;

        use rustix::fs::{Advice, fadvise};
        let len = std::num::NonZero::new(place.end - place.start);
        let advise = |file: &File| Ok(fadvise(file, place.start, len, Advice::WillNeed)?);
        let _ = self.file.with_open(advise);
    }

    #[cfg(not(target_os = "linux"))]
    pub fn try_read_block(&self, _: &Range<u64>, _: &mut Vec<u8>) -> Option<usize> {
        None
    }

    #[cfg(not(target_os = "linux"))]
    pub fn request_block(&self, _: &Range<u64>) {}

    /// Sizes `buffer` for a block, unless no block can be at `place`.
    #[inline]
    fn sized_for<'a>(&self, place: &Range<u64>, buffer: &'a mut Vec<u8>) -> Option<&'a mut [u8]> {
        let len = place.end - place.start;
        if len > MAX_BLOCK_BYTES || place.end > self.meta.block_bytes {
            return None;
        }
        buffer.resize(len as usize, 0);
        Some(buffer)
    }

    /// Maps the blocks at the first use at which the store may map that much more. If that attempt
    /// fails, there is no other.
    #[inline]
    fn mapped(&self) -> Option<&MappedFile> {
        let bytes = self.meta.block_bytes;
        let mapping = match self.mapping.get() {
            Some(mapping) => mapping,
            None if self.context.mappable_bytes.load(Relaxed) < bytes => return None,
            None => self
                .mapping
                .get_or_init(|| Mapping::new(&self.file, bytes, &self.context)),
        };
        Some(&mapping.as_ref()?.file)
    }
}
