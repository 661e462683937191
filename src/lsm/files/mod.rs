//! Files, whatever they hold: the data folder with its lock and names, paced syncs, and the record
//! of a file's unreadable parts.

pub mod damage;
pub mod folder;
pub mod sync_pacer;
