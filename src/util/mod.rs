//! Plumbing that knows nothing of keys or sets.

pub mod clock;
pub mod memory;
pub mod threads;
pub mod units;
