//! One set's partitions: how a script reaches them, and the reads that the operations share.

pub mod filter_task;
pub mod handle;
pub mod leases;
pub mod mirror;
pub mod scan;
pub mod status;
