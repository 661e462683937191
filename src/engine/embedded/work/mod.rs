//! The operations on leases and unfinished keys.

mod batch;
pub mod leases;
pub mod outcomes;
pub mod reclaim;
pub mod refill;
mod scan;
