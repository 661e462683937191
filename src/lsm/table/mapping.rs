//! A table's blocks, mapped into memory.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::context::TableContext;
use super::file::TableFile;
use crate::util::MappedFile;

/// While it lives, a mapping counts against the store's `mappable_bytes`.
pub struct Mapping {
    pub file: MappedFile,
    bytes: u64,
    context: Arc<TableContext>,
}

impl Mapping {
    /// Maps the first `bytes` of a file, unless the system refuses or the store may not map that
    /// much more.
    pub(super) fn new(file: &TableFile, bytes: u64, context: &Arc<TableContext>) -> Option<Self> {
        let len = bytes.try_into().ok()?;
        let file = file.with_open(|file| MappedFile::new(file, len)).ok()?;
        let take = |left: u64| left.checked_sub(bytes);
        context
            .mappable_bytes
            .fetch_update(Relaxed, Relaxed, take)
            .ok()?;
        Some(Self {
            file,
            bytes,
            context: context.clone(),
        })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        self.context.mappable_bytes.fetch_add(self.bytes, Relaxed);
    }
}
