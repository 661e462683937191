//! Carries scripts to the node that owns their slot, and waits for that node's replicas.
//!
//! `WAIT` speaks only for its own connection, and the `redis` crate's cluster client neither keeps
//! a pipeline on one connection nor lets it cross slots, so calls are routed here.

mod address;
mod backlog;
mod connection;
mod node;
mod replication;
mod router;
mod safety;

use redis::{Cmd, Value};

pub use node::PrimaryNode;
pub use replication::{ReplicaCount, RequiredReplicas};
pub use router::Router;

/// One script to run.
pub struct ScriptCall {
    pub slot: u16,
    pub command: Cmd,
    /// Whether the primary's replicas must have what the script saw and wrote before its reply counts.
    pub waits: bool,
    pub observer: Option<Observer>,
}

/// Sees a reply, and whether the replicas confirmed it, in the order in which the node ran its
/// calls and even if the caller has gone.
pub type Observer = Box<dyn Fn(&Value, bool) + Send + Sync>;

pub struct ScriptReply {
    pub value: Value,
    /// Two replies with the same number came from the same process.
    pub connection: u64,
}

impl ScriptCall {
    pub fn bytes(&self) -> usize {
        let length = |argument| match argument {
            redis::Arg::Simple(bytes) => <[u8]>::len(bytes),
            _ => 0,
        };
        self.command.args_iter().map(length).sum()
    }

    /// A script's first key, which is in its slot and never holds anything.
    fn scratch_key(&self) -> &[u8] {
        match self.command.args_iter().nth(3) {
            Some(redis::Arg::Simple(key)) => key,
            _ => unreachable!("a call is EVALSHA, a digest, a count and at least one key"),
        }
    }
}
