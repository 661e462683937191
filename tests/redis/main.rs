//! The real binary on Redis, Valkey and Kvrocks: what only a shared store has.

#[path = "../support/mod.rs"]
pub mod support;

mod backup;
mod connecting;
mod failover;
mod helpers;
mod load;
mod loss;
mod replicas;
mod safety;
mod store_replicas;
mod upgrade;
