//! The tests that need root and outside programs: Redis, Valkey, Kvrocks, Chromium, Node, promtool
//! and Docker. Only `cargo test --test system` runs them.

#[path = "../contract/mod.rs"]
pub mod contract;
#[path = "../support/mod.rs"]
pub mod support;

mod full_disk;
mod memory;
mod monitoring;
mod node;
mod recipes;
mod redis;
