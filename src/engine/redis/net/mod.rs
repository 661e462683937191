//! Carries scripts to the node that owns their slot, and waits for that node's replicas.
//!
//! `WAIT` covers only the writes of its own connection, and the `redis` crate's cluster client
//! neither keeps a pipeline on one connection nor lets it cross slots, so calls are routed here.
//!
//! A call goes from `router` to the `connection` of its primary, waits in that connection's
//! `backlog`, and is sent as part of a round through a `node` client that has passed `safety`.

mod address;
mod backlog;
mod call;
mod connection;
mod errors;
mod info;
mod node;
mod replication;
mod router;
mod safety;
mod slots;

pub use call::{ScriptCall, ScriptReply};
pub use replication::{CountedPrimary, RequiredReplicas};
pub use router::Router;
