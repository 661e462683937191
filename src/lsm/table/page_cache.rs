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

    /// Copies a block into `buffer`, and returns its length. It waits if that is not cached.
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
        use rustix::io::{ReadWriteFlags, preadv2};
        let into = &mut [std::io::IoSliceMut::new(self.sized_for(place, buffer)?)];
        let read = preadv2(&self.file.file, into, place.start, ReadWriteFlags::NOWAIT).ok()?;
        self.checked(place.start, &buffer[..read]).map(<[u8]>::len)
    }

    /// Has the system start reading a block.
    #[cfg(target_os = "linux")]
    pub fn request_block(&self, place: &Range<u64>) {
        let len = std::num::NonZero::new(place.end - place.start);
        let _ = rustix::fs::fadvise(
            &self.file.file,
            place.start,
            len,
            rustix::fs::Advice::WillNeed,
        );
    }

    #[cfg(not(target_os = "linux"))]
    pub fn try_read_block(&self, _: &Range<u64>, _: &mut Vec<u8>) -> Option<usize> {
        None
    }

    #[cfg(not(target_os = "linux"))]
    pub fn request_block(&self, _: &Range<u64>) {}

    #[inline]
    fn sized_for<'a>(&self, place: &Range<u64>, buffer: &'a mut Vec<u8>) -> Option<&'a mut [u8]> {
        let len = place.end - place.start;
        (len <= MAX_BLOCK_BYTES && place.end <= self.meta.block_bytes).then(|| {
            buffer.resize(len as usize, 0);
            &mut buffer[..]
        })
    }

    /// Maps the blocks at their first use, if there is room for them then.
    #[inline]
    fn mapped(&self) -> Option<&MappedFile> {
        let (bytes, mappable) = (self.meta.block_bytes, &self.context.mappable_bytes);
        let map = || {
            let file = MappedFile::new(&self.file.file, bytes.try_into().ok()?).ok()?;
            let context = self.context.clone();
            let taken = mappable.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(bytes));
            taken.ok().map(|_| Mapping {
                file,
                bytes,
                context,
            })
        };
        let mapping = match self.mapping.get() {
            None if mappable.load(Relaxed) >= bytes => self.mapping.get_or_init(map),
            mapping => mapping?,
        };
        mapping.as_ref().map(|mapping| &mapping.file)
    }
}
