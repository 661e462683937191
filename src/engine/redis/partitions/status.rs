//! What each partition of a set holds.

use std::collections::HashMap;

use futures_util::future::try_join_all;

use super::handle::Partitions;
use super::leases::OpenLeases;
use crate::Result;
use crate::engine::LeaseStats;
use crate::engine::redis::store::client::Consistency::Primary;
use crate::engine::redis::store::codec;
use crate::model::Holder;

pub struct SetStatus {
    partitions: Vec<PartitionStatus>,
}

struct PartitionStatus {
    rows: u64,
    has_expired: bool,
    /// Delayed keys whose turn has come.
    due: u64,
    holdings: Vec<Holding>,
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
        self.partitions.iter().map(|status| status.rows).sum()
    }

    pub fn has_expired(&self) -> bool {
        self.partitions.iter().any(|status| status.has_expired)
    }

    pub fn partitions_with_expired(&self) -> Vec<usize> {
        let all = 0..self.partitions.len();
        all.filter(|&partition| self.partitions[partition].has_expired)
            .collect()
    }

    /// How many delayed keys are due to be queued.
    pub fn due(&self) -> u64 {
        self.partitions.iter().map(|status| status.due).sum()
    }

    pub fn holdings(&self) -> impl Iterator<Item = Holding> {
        self.partitions
            .iter()
            .flat_map(|status| status.holdings.iter().copied())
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

/// Reads every partition, and so shows every fence to the mirror. Writes nothing.
pub async fn read(partitions: &Partitions) -> Result<SetStatus> {
    let asking = (0..partitions.keyspace.partitions())
        .map(|partition| partition_status(partitions, partition));
    Ok(SetStatus {
        partitions: try_join_all(asking).await?,
    })
}

async fn partition_status(partitions: &Partitions, partition: usize) -> Result<PartitionStatus> {
    let call = partitions.keyspace.keys_call(partition, "status", Primary);
    let (rows, has_expired, due, holders): (u64, bool, u64, HashMap<String, u64>) =
        partitions.ask(partition, call).await?;

    let mut holdings = Vec::new();
    for (name, keys) in holders {
        // The field `LEASE!` counts that lease's isolated keys a second time.
        if !name.ends_with('!') {
            let holder = codec::read_holder(name.as_bytes())?;
            holdings.push(Holding {
                partition,
                holder,
                keys,
            });
        }
    }
    Ok(PartitionStatus {
        rows,
        has_expired,
        due,
        holdings,
    })
}
