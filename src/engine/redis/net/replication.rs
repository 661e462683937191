//! A primary's replicas: how many must confirm a write, and how many it has.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use redis::Value;

use super::ScriptCall;
use super::node::{self, Node, Primary};
use crate::util::millis;

/// A replica that takes longer than this to confirm a write is not in step.
pub const IN_STEP: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Default, PartialEq)]
pub struct RequiredReplicas {
    /// For every primary, those that a failover or a new node will bring included.
    pub least: u32,
    /// For the shards of a cluster that have had more, under the id of each of their nodes.
    pub more: BTreeMap<String, u32>,
}

impl RequiredReplicas {
    pub fn each(least: u32) -> Self {
        let more = BTreeMap::new();
        Self { least, more }
    }

    pub fn any(&self) -> bool {
        self.least > 0 || !self.more.is_empty()
    }

    pub fn of(&self, primary: &Primary) -> u32 {
        self.more.get(&primary.id).copied().unwrap_or(self.least)
    }

    /// `counts` has every primary that is in use, with its count if it answered. A shard's number
    /// rises to the replicas in step, and falls only when the cluster forgets a node.
    pub fn following(&self, counts: &[(Primary, Option<ReplicaCount>)]) -> Self {
        let (mut least, mut more) = (None, self.more.clone());
        for (primary, count) in counts {
            let mut number = self
                .of(primary)
                .max(count.as_ref().map_or(0, |count| count.in_step));
            if let Some(shard) = count.as_ref().and_then(|count| count.shard.as_ref()) {
                number = number
                    .min((shard.replicas.len() + shard.idle) as u32)
                    .max(self.least);
                more.extend(shard.replicas.iter().map(|id| (id.clone(), number)));
            }
            more.insert(primary.id.clone(), number);
            least = Some(number.min(least.unwrap_or(number)));
        }
        let least = least.unwrap_or(self.least);
        more.retain(|_, number| *number > least);
        Self { least, more }
    }
}

impl fmt::Display for RequiredReplicas {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of each primary's replicas", self.least)?;
        let most = self.more.values().max();
        most.map_or(Ok(()), |most| write!(f, ", and up to {most} on some"))
    }
}

pub struct ReplicaCount {
    pub in_step: u32,
    /// `None` for a lone server.
    shard: Option<Shard>,
}

/// The nodes that a cluster could promote in a primary's place, whether they are up or down.
struct Shard {
    /// Their ids.
    replicas: Vec<String>,
    /// Primaries with no slots. One that has been replaced is listed so until it comes back.
    idle: usize,
}

impl Shard {
    async fn of(primary: &mut Node) -> Result<Self, String> {
        let nodes: String = primary.ask(redis::cmd("CLUSTER").arg("NODES")).await?;
        // Each line has an id, an address, flags, a primary, four more fields, and the slots.
        let nodes = nodes
            .lines()
            .map(|line| Vec::from_iter(line.split_whitespace()));
        let nodes = Vec::from_iter(nodes.filter(|node| node.len() >= 8));
        let myself = nodes.iter().find(|node| node[2].contains("myself"));
        let follows_me = |node: &&Vec<&str>| myself.is_some_and(|myself| node[3] == myself[0]);
        let is_idle = |node: &&Vec<&str>| node[3] == "-" && node.len() == 8;
        Ok(Self {
            replicas: (nodes.iter().filter(follows_me).map(|node| node[0].into())).collect(),
            idle: nodes.iter().filter(is_idle).count(),
        })
    }
}

/// Those that are still syncing count, as do those that a cluster lists but that are down.
pub async fn count_all(primary: &mut Node, is_cluster: bool) -> Result<u32, String> {
    let mut replicas = primary.info().await?.replicas().len();
    if is_cluster {
        replicas = replicas.max(Shard::of(primary).await?.replicas.len());
    }
    Ok(replicas as u32)
}

pub async fn count(
    primary: &mut Node,
    write: ScriptCall,
    is_cluster: bool,
) -> Result<ReplicaCount, String> {
    let (in_step, mut shard) = (count_in_step(primary, write).await?, None);
    if is_cluster {
        shard = Some(Shard::of(primary).await?);
    }
    Ok(ReplicaCount { in_step, shard })
}

/// Those that confirm `write`. A tool that only copies the data confirms nothing.
async fn count_in_step(primary: &mut Node, write: ScriptCall) -> Result<u32, String> {
    let info = primary.info_on(Some("replication")).await?;
    if info.is_replica() {
        return Err(format!("the store at {} is a replica", primary.address));
    }
    // Kvrocks lists a replica only once it has its first copy, and gives no state.
    let is_online = |field: &String| info.part(field, "state").is_none_or(|s| s == "online");
    let online = info.followers().filter(is_online).count() as u32;
    if online == 0 {
        return Ok(0);
    }
    let mut trial = redis::pipe();
    trial.add_command(write.command);
    trial.cmd("WAIT").arg((online, millis(IN_STEP)));
    let replies = primary.exchange(&trial).await?;
    match (replies.iter().find_map(node::error_in), replies.last()) {
        (None, Some(&Value::Int(confirmed))) => Ok(confirmed as u32),
        // Claims then fail with the store's words, where they would have gone on unprotected.
        (Some(error), _) if node::is_denial(&error) => Ok(online.min(info.replicas().len() as u32)),
        (Some(error), _) => Err(node::explain(&primary.address, &error)),
        (None, _) => Ok(0),
    }
}

#[cfg(test)]
mod tests {
    use super::super::address::NodeAddress;
    use super::*;

    fn primary(id: &str) -> Primary {
        Primary {
            address: NodeAddress::new("host".into(), 1),
            id: id.into(),
        }
    }

    fn shard(
        id: &str,
        in_step: u32,
        replicas: &[&str],
        idle: usize,
    ) -> (Primary, Option<ReplicaCount>) {
        let replicas = replicas.iter().map(|&id| id.into()).collect();
        let shard = Some(Shard { replicas, idle });
        (primary(id), Some(ReplicaCount { in_step, shard }))
    }

    #[test]
    fn a_shards_number_outlasts_faults_and_falls_only_with_its_size() {
        let mut required = RequiredReplicas::default();
        for (counts, expected) in [
            (
                [shard("a", 0, &["a2"], 0), shard("b", 0, &[], 0)],
                [0, 0, 0],
            ),
            (
                [shard("a", 1, &["a2"], 0), shard("b", 0, &[], 0)],
                [1, 0, 0],
            ),
            // A failover, and a primary that does not answer.
            ([shard("a2", 0, &[], 1), (primary("b"), None)], [1, 0, 0]),
            (
                [shard("a2", 0, &["a"], 0), shard("b", 2, &["c", "d"], 0)],
                [1, 2, 1],
            ),
            (
                [(primary("a2"), None), shard("b", 0, &["c", "d"], 0)],
                [1, 2, 1],
            ),
            // Nodes are removed from the cluster.
            (
                [shard("a2", 0, &[], 0), shard("b", 1, &["c"], 0)],
                [1, 1, 1],
            ),
        ] {
            required = required.following(&counts);
            let primaries = [&counts[0].0, &counts[1].0, &primary("new")];
            assert_eq!(primaries.map(|primary| required.of(primary)), expected);
        }
        assert_eq!(required, RequiredReplicas::each(1));
    }
}
