//! Which of a set's leases are live.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use super::handle::Partitions;
use crate::engine::redis::store::client::{CALL_KEYS, Consistency, NO_ARGUMENTS};
use crate::engine::redis::store::codec;
use crate::model::LeaseId;
use crate::{Error, Result};

/// Fails with `LeaseLapsed` unless the lease is live on the primary.
pub async fn check_live(partitions: &Partitions, lease: LeaseId) -> Result<()> {
    ask_ttl(partitions, "ttl", lease, Consistency::Primary).await?;
    Ok(())
}

/// Gives a live lease its full `ttl` again, and returns that.
pub async fn renew(partitions: &Partitions, lease: LeaseId) -> Result<Duration> {
    ask_ttl(partitions, "renew", lease, Consistency::Replicated).await
}

/// Runs an operation of leases.lua that returns a lease's full `ttl`, or zero if it has lapsed.
async fn ask_ttl(
    partitions: &Partitions,
    op: &str,
    lease: LeaseId,
    consistency: Consistency,
) -> Result<Duration> {
    match partitions
        .ask_leases(op, lease.to_string(), consistency)
        .await?
    {
        0 => Err(Error::LeaseLapsed),
        ttl => Ok(Duration::from_millis(ttl)),
    }
}

pub async fn lapsed_among(
    partitions: &Partitions,
    leases: HashSet<LeaseId>,
) -> Result<HashSet<LeaseId>> {
    let mut lapsed = HashSet::new();
    for leases in Vec::from_iter(leases).chunks(CALL_KEYS) {
        let ttls: Vec<u64> = partitions
            .ask_leases("ttls", names(leases), Consistency::Primary)
            .await?;
        for (&lease, ttl) in leases.iter().zip(ttls) {
            if ttl == 0 {
                lapsed.insert(lease);
            }
        }
    }
    Ok(lapsed)
}

/// The leases as the scripts name them.
pub fn names(leases: &[LeaseId]) -> Vec<String> {
    leases.iter().map(LeaseId::to_string).collect()
}

/// The leases that have not ended.
pub struct OpenLeases {
    /// Each live lease with its full `ttl`.
    pub live: HashMap<LeaseId, Duration>,
    pub lapsed: Vec<LeaseId>,
}

/// To compare keys' holders with this list, read the holders first. Otherwise a lease that was opened
/// in between would look ended.
pub async fn list(partitions: &Partitions, consistency: Consistency) -> Result<OpenLeases> {
    let ttls: HashMap<String, u64> = partitions
        .ask_leases("list", NO_ARGUMENTS, consistency)
        .await?;
    let mut live = HashMap::new();
    let mut lapsed = Vec::new();
    for (id, ttl) in ttls {
        let id = id.parse().map_err(|_| codec::damaged())?;
        if ttl == 0 {
            lapsed.push(id);
        } else {
            live.insert(id, Duration::from_millis(ttl));
        }
    }
    Ok(OpenLeases { live, lapsed })
}
