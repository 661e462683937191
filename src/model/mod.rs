//! The values that every layer speaks of. Nothing here does I/O.

pub mod key;
mod lease;
mod record;
pub mod set;
pub mod sizing;

pub use lease::{Holder, LeaseId, Reclaim, Unfinished, UnfinishedKey};
pub use record::{Record, Row};
