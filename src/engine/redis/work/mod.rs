//! The operations on unfinished keys.

pub mod outcomes;
pub mod reclaim;
pub mod refill;
