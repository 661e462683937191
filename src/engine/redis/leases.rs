//! A set's leases, and their reclaims' receipts.

use std::collections::HashMap;
use std::time::Duration;

use super::codec;
use super::partitions::Partitions;
use super::store::Consistency;
use crate::model::key::RetryId;
use crate::model::{Holder, LeaseId};
use crate::{Error, Result};

/// With each lease's whole time.
#[derive(Default)]
pub struct LiveLeases(pub HashMap<LeaseId, Duration>);

impl LiveLeases {
    /// The holder must have been read before the leases were, or it may be one that is just opened.
    pub fn has_lapsed(&self, holder: Holder) -> bool {
        matches!(holder, Holder::Lease(lease) if !self.0.contains_key(&lease))
    }
}

/// Runs an operation of leases.lua that returns a live lease's whole time.
pub async fn lease_ttl(
    partitions: &Partitions,
    op: &str,
    lease: LeaseId,
    consistency: Consistency,
) -> Result<Duration> {
    let call = partitions
        .keyspace
        .leases_call(op, consistency)
        .with(lease.to_string());
    match partitions.ask_leases(call).await? {
        0 => Err(Error::LeaseLapsed),
        ttl => Ok(Duration::from_millis(ttl)),
    }
}

/// Also makes the lapse of all others final.
pub async fn live_leases(partitions: &Partitions, consistency: Consistency) -> Result<LiveLeases> {
    let call = partitions.keyspace.leases_call("live", consistency);
    let live: HashMap<String, u64> = partitions.ask_leases(call).await?;
    let lease = |(id, ttl): (String, u64)| {
        let id = id.parse().map_err(|_| codec::damaged())?;
        Ok((id, Duration::from_millis(ttl)))
    };
    let live: Result<_> = live.into_iter().map(lease).collect();
    live.map(LiveLeases)
}

/// Replaces the receipt if it still is `expected`, and returns it as it is then.
pub async fn swap_receipt(
    partitions: &Partitions,
    lease: LeaseId,
    retry_id: RetryId,
    expected: &[u8],
    replacement: &[u8],
) -> Result<Vec<u8>> {
    let call = (partitions
        .keyspace
        .leases_call("swap_receipt", Consistency::Replicated))
    .with((lease.to_string(), retry_id.0.get()))
    .with((expected, replacement));
    let (live, receipt): (bool, Vec<u8>) = partitions.ask_leases(call).await?;
    live.then_some(receipt).ok_or(Error::LeaseLapsed)
}
