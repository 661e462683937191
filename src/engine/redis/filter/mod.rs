//! The two ways to make a set's filter complete: a scan, or a copy that was saved in the store.

pub mod rebuild;
pub mod saved;
