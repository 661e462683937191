//! The engine on Redis, Valkey or Kvrocks, which any number of firstseen servers can share.
//!
//! A server holds no durable state. Each set is divided into partitions by key hash, and a Lua
//! script decides atomically for one partition, by the store's clock. A reply counts only once the
//! primary's replicas have every write that it depends on. In this engine a *server* is always a
//! firstseen process, a *node* is a process of the store, and a *replica* is a node that copies a
//! primary.
//!
//! Each module imports only from those above it.
//!
//! | Module | Contents |
//! |---|---|
//! | `options` | The settings that only a shared store has |
//! | `net` | Carries a script call to the primary that owns its slot, and waits for replicas |
//! | `store` | The names of the store's keys, their values, and the Lua scripts |
//! | `catalog` | The store's record of its sets and replicas, and the keys of each set |
//! | `context` | What all sets of one server share |
//! | `partitions` | Calls to one set's partitions, and the reads that operations share |
//! | `keys` | Claims, checks, lookups and removals |
//! | `work` | The operations on unfinished keys |
//! | `filter` | Rebuilding, saving and loading a set's filter |
//! | `set` | [`KeySet`](super::KeySet), on top of the modules above |
//! | `registry` | This server's view of the catalog, with its open sets |
//! | `maintenance` | The background work |
//! | `adopt` | Setting up, upgrading or refusing a store at start-up |
//! | `backup` | Dumping and restoring |
//! | `engine` | [`Engine`](super::Engine) |
//!
//! Everything that a store replies is outside input, which must never trip an assertion.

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
