//! Which of a set's leases are live.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use super::handle::Partitions;
use crate::engine::redis::store::codec;
use crate::engine::redis::store::scripts::{CALL_KEYS, Consistency};
use crate::model::LeaseId;
use crate::{Error, Result};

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

pub async fn lapsed_among(
    partitions: &Partitions,
    leases: HashSet<LeaseId>,
) -> Result<HashSet<LeaseId>> {
    let mut lapsed = HashSet::new();
    for leases in Vec::from_iter(leases).chunks(CALL_KEYS) {
        let ttls = partitions.ask_leases("ttls", names(leases), Consistency::Primary);
        let ttls: Vec<u64> = ttls.await?;
        lapsed.extend(
            leases
                .iter()
                .zip(ttls)
                .filter(|lease| lease.1 == 0)
                .map(|lease| *lease.0),
        );
    }
    Ok(lapsed)
}

pub fn names(leases: &[LeaseId]) -> Vec<String> {
    leases.iter().map(LeaseId::to_string).collect()
}

/// The leases that have not ended.
pub struct OpenLeases {
    /// With each one's `ttl`.
    pub live: HashMap<LeaseId, Duration>,
    pub lapsed: Vec<LeaseId>,
}

/// Read keys' holders before this, or a lease that was just opened would look ended.
pub async fn list(partitions: &Partitions, consistency: Consistency) -> Result<OpenLeases> {
    let all = partitions.ask_leases::<HashMap<String, u64>>("list", None::<u8>, consistency);
    let (mut live, mut lapsed) = (HashMap::new(), Vec::new());
    for (id, ttl) in all.await? {
        let id = id.parse().map_err(|_| codec::damaged())?;
        match ttl {
            0 => lapsed.push(id),
            _ => _ = live.insert(id, Duration::from_millis(ttl)),
        }
    }
    Ok(OpenLeases { live, lapsed })
}
