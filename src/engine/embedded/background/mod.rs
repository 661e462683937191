//! Work that no request starts. `maintenance` schedules it, and each other file is one kind of job.

pub mod expiry;
pub mod filters;
pub mod garbage;
pub mod maintenance;
pub mod rewind;
pub mod saved_filters;
pub mod sweep;
