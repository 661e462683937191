//! One set's partitions: how a script reaches them (`handle`), what this server learns from the
//! replies (`mirror`), and the reads and the sweep that several operations share.

pub mod filter_task;
pub mod handle;
pub mod leases;
pub mod mirror;
pub mod scan;
pub mod status;
pub mod sweep;
