//! How sorted keys and values are laid out in bytes, searched and merged. Nothing here does I/O.

pub mod block;
pub mod fences;
pub mod index;
pub mod keys;
pub mod merge;
pub mod write_batch;
