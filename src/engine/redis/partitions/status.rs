//! What each partition of a set holds, and the sweep of its expired keys.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;

use super::handle::Partitions;
use super::leases::OpenLeases;
use crate::Result;
use crate::engine::LeaseStats;
use crate::engine::redis::store::codec;
use crate::engine::redis::store::scripts::CALL_KEYS;
use crate::engine::redis::store::scripts::Consistency::Primary;
use crate::model::Holder;

/// How long one caller sweeps before it leaves the rest to the next.
const SWEEP_TIME: Duration = Duration::from_millis(500);

pub struct SetStatus(Vec<PartitionStatus>);

struct PartitionStatus {
    rows: u64,
    has_expired: bool,
    /// Delayed keys whose turn has come.
    due: u64,
    holders: Vec<(Holder, u64)>,
}

/// The unfinished keys of one holder in one partition.
#[derive(Clone, Copy)]
pub struct Holding {
    pub partition: usize,
    pub holder: Holder,
    pub keys: u64,
}

impl SetStatus {
    /// Expired rows count until they are swept.
    pub fn rows(&self) -> u64 {
        self.0.iter().map(|status| status.rows).sum()
    }

    pub fn has_expired(&self) -> bool {
        self.0.iter().any(|status| status.has_expired)
    }

    pub fn due(&self) -> u64 {
        self.0.iter().map(|status| status.due).sum()
    }

    pub fn holdings(&self) -> impl Iterator<Item = Holding> {
        self.0.iter().enumerate().flat_map(|(partition, status)| {
            status.holders.iter().map(move |&(holder, keys)| Holding {
                partition,
                holder,
                keys,
            })
        })
    }

    pub fn lease_stats(&self, leases: &OpenLeases) -> LeaseStats {
        let mut stats = LeaseStats {
            leases: leases.live.len() as u64,
            reclaimable: self.due(),
            ..LeaseStats::default()
        };
        for Holding { holder, keys, .. } in self.holdings() {
            stats.count(holder, keys, |id| leases.live.contains_key(&id));
        }
        stats
    }
}

/// Writes nothing, and shows every fence to the mirror.
pub async fn read(partitions: &Partitions) -> Result<SetStatus> {
    let asking = (0..partitions.keyspace.partitions())
        .map(|partition| partition_status(partitions, partition));
    Ok(SetStatus(try_join_all(asking).await?))
}

async fn partition_status(partitions: &Partitions, partition: usize) -> Result<PartitionStatus> {
    let call = partitions.keyspace.keys_call(partition, "status", Primary);
    let (rows, has_expired, due, mut holders): (u64, bool, u64, HashMap<String, u64>) =
        partitions.ask(partition, call).await?;
    // Those fields count a lease's isolated keys a second time.
    holders.retain(|holder, _| !holder.ends_with('!'));
    let holder = |(text, keys): (String, u64)| Ok((codec::read_holder(text.as_bytes())?, keys));
    Ok(PartitionStatus {
        rows,
        has_expired,
        due,
        holders: holders.into_iter().map(holder).collect::<Result<_>>()?,
    })
}

/// Sweeps for up to `SWEEP_TIME`, then returns the status, even if the store refuses writes.
pub async fn after_sweep(partitions: &Partitions) -> Result<SetStatus> {
    let started = Instant::now();
    loop {
        let status = read(partitions).await?;
        if !status.has_expired()
            || started.elapsed() > SWEEP_TIME
            || sweep(partitions, &status).await.is_err()
        {
            return Ok(status);
        }
    }
}

/// One step. Partitions go a few at a time, so that claims get through between them.
async fn sweep(partitions: &Partitions, status: &SetStatus) -> Result<()> {
    let due = (0..status.0.len()).filter(|&partition| status.0[partition].has_expired);
    let mut due: Vec<usize> = due.collect();
    fastrand::shuffle(&mut due);
    for group in due.chunks(8) {
        let sweeping = group.iter().map(|&partition| {
            let call = partitions.call(partition, "sweep");
            partitions.send_removal(partition, call.with(CALL_KEYS))
        });
        try_join_all(sweeping).await?;
    }
    Ok(())
}
