//! The data folder as a place for files, and the record of a file's unreadable parts.

pub mod damage;
pub mod folder;
pub mod sync_pacer;
