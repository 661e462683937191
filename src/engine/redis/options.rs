//! The settings that only a shared store has.

use std::path::PathBuf;
use std::time::Duration;

pub const DEFAULT_STORE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RedisOptions {
    /// How many of a primary's replicas must have a write before it is answered. It is recorded in
    /// the store. With `None`, the recorded number rises as replicas come into step.
    pub replicas: Option<u32>,
    /// How many partitions each set has. Fixed at first start; `None` means 64 on a cluster and 1
    /// otherwise.
    pub partitions: Option<u16>,
    /// Whether to accept a store that hides its settings, because the operator has checked them.
    pub assume_durable: bool,
    /// How long a node may take to answer.
    pub timeout: Duration,
    /// The id that the store must have. A restore gives it this one.
    pub id: Option<String>,
    /// The id of lost data that the operator has given up.
    pub start_afresh: Option<String>,
    /// The PEM files of a client certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
}

impl Default for RedisOptions {
    fn default() -> Self {
        Self {
            replicas: None,
            partitions: None,
            assume_durable: false,
            timeout: DEFAULT_STORE_TIMEOUT,
            id: None,
            start_afresh: None,
            identity: None,
        }
    }
}
