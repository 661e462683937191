//! The operations on leases and unfinished keys.
//!
//! `reclaim` takes keys from the queue and `refill` adds to it, both through `scan`. `outcomes`
//! changes the keys that a caller names. All but an acknowledgement read their keys into a `batch`.

mod batch;
pub mod leases;
pub mod outcomes;
pub mod reclaim;
pub mod refill;
mod scan;
