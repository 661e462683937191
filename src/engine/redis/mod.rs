//! The engine on Redis, Valkey or Kvrocks, which any number of replicas can share.
//!
//! `set` maps the contract to `keys`, `leases`, `reclaim` and `status`. Those send one script call
//! for each partition through `partitions`, and `net` carries it to the primary that owns the slot.
//! `mirror` sees each reply, and drops the set's filter if it has missed a write.
//!
//! A replica of firstseen holds no durable state. Each script decides atomically for its partition,
//! by the store's clock, and its reply counts only once the primary's replicas have every write
//! that it depends on.

mod adopt;
mod backup;
mod catalog;
mod context;
mod engine;
mod filter;
mod keys;
mod maintenance;
mod net;
mod options;
mod partitions;
mod registry;
mod set;
mod store;
mod work;

pub use backup::restore::restore_into;
pub use engine::RedisEngine;
pub use options::{DEFAULT_STORE_TIMEOUT, RedisOptions};
