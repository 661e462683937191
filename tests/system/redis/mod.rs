//! The engine on Redis, Valkey and Kvrocks: the contract, the model, and what only a shared store
//! has.

mod backup;
mod connecting;
mod contract;
mod failover;
mod helpers;
mod load;
mod loss;
mod model;
mod safety;
mod servers;
mod store_replicas;
mod upgrade;
