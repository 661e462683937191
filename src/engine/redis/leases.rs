//! Which of a set's leases are live.

use std::collections::HashMap;
use std::time::Duration;

use super::codec;
use super::partitions::Partitions;
use super::store::Consistency;
use crate::model::{Holder, LeaseId};
use crate::{Error, Result};

/// Each live lease, with its `ttl`.
#[derive(Default)]
pub struct LiveLeases(pub HashMap<LeaseId, Duration>);

impl LiveLeases {
    /// Read the holder before the leases, or a lease that was just opened would look lapsed.
    pub fn has_lapsed(&self, holder: Holder) -> bool {
        matches!(holder, Holder::Lease(lease) if !self.0.contains_key(&lease))
    }
}

/// Runs an operation of leases.lua that returns a live lease's full `ttl`.
pub async fn ttl(
    partitions: &Partitions,
    op: &str,
    lease: LeaseId,
    consistency: Consistency,
) -> Result<Duration> {
    let ttl = partitions.ask_leases(op, lease.to_string(), consistency);
    match ttl.await? {
        0 => Err(Error::LeaseLapsed),
        ttl => Ok(Duration::from_millis(ttl)),
    }
}

/// Lists the live leases, and makes the lapse of all others final.
pub async fn live(partitions: &Partitions, consistency: Consistency) -> Result<LiveLeases> {
    let live: HashMap<String, u64> = partitions
        .ask_leases("live", None::<u8>, consistency)
        .await?;
    let lease = |(id, ttl): (String, u64)| {
        let id = id.parse().map_err(|_| codec::damaged())?;
        Ok((id, Duration::from_millis(ttl)))
    };
    let live: Result<_> = live.into_iter().map(lease).collect();
    live.map(LiveLeases)
}
