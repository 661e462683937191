//! A table's blocks, mapped into memory.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::context::TableContext;
use crate::util::MappedFile;

/// A table's blocks, which count against the store's `mappable_bytes`.
pub struct Mapping {
    pub(super) file: MappedFile,
    pub(super) bytes: u64,
    pub(super) context: Arc<TableContext>,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        self.context.mappable_bytes.fetch_add(self.bytes, Relaxed);
    }
}
