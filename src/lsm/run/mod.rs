//! Sorted runs of tables: how they are written and searched, and the manifest that lists them.

pub mod cached_indexes;
pub mod extents;
pub mod lookup;
pub mod manifest;
pub mod unreadable;
pub mod writer;
