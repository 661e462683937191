//! The settings that only a shared store has.

use std::time::Duration;

pub const DEFAULT_STORE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RedisOptions {
    /// How many of a primary's replicas must have a write before it is answered. It is recorded in
    /// the store. `None` keeps the recorded number; at first start, it takes the number found.
    pub replicas: Option<u32>,
    /// How many pieces each set is cut into. Fixed at first start; `None` means 64 on a cluster and
    /// 1 on a lone server.
    pub partitions: Option<u16>,
    /// The operator vouches for a store that hides its settings.
    pub assume_durable: bool,
    /// How long a node may take to answer.
    pub timeout: Duration,
}

impl Default for RedisOptions {
    fn default() -> Self {
        Self {
            replicas: None,
            partitions: None,
            assume_durable: false,
            timeout: DEFAULT_STORE_TIMEOUT,
        }
    }
}
