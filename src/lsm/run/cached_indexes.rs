//! Decides which tables keep their index and filter in memory. The newest runs come first, since
//! most reads pass through them.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::extents::Run;
use crate::lsm::table::{CachedIndex, SsTable, TableContext};

#[derive(Default)]
pub struct Assigned {
    /// Whether an index was read from the disk.
    pub has_loaded: bool,
    /// Whether a table has a share of the memory but no index yet: an old snapshot still holds
    /// that memory, or the table has a flaw. Only then can another try on the same runs load more.
    pub has_missing: bool,
}

/// Sets `cached_index` in every extent, within `memory` bytes in all.
pub fn assign(runs: &mut [Run], context: &TableContext, memory: u64) -> Assigned {
    let mut assigned = Assigned::default();
    let mut memory_left = memory;
    // Several extents may share a table.
    let mut by_table = HashMap::new();
    for extent in runs.iter_mut().flat_map(|run| &mut run.extents) {
        let table = &extent.table;
        let present = extent.cached_index.take();
        let index = by_table.entry(table.meta.id).or_insert_with(|| {
            if table.cached_index_bytes() > memory_left {
                return None;
            }
            memory_left -= table.cached_index_bytes();
            if present.is_some() {
                return present;
            }
            let loaded = load(table, context, memory);
            assigned.has_loaded |= loaded.is_some();
            assigned.has_missing |= loaded.is_none();
            loaded
        });
        extent.cached_index = index.clone();
    }
    assigned
}

fn load(table: &SsTable, context: &TableContext, memory: u64) -> Option<Arc<CachedIndex>> {
    let in_use = context.cached_index_bytes.load(Relaxed);
    if in_use + table.cached_index_bytes() > memory || table.has_flaws() {
        return None;
    }
    table.load_cached_index().map(Arc::new)
}
