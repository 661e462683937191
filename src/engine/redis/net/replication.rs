//! A primary's replicas: how many must confirm a write, and how many it has.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::time::Duration;

use redis::Value;

use super::ScriptCall;
use super::node::{self, NodeClient, PrimaryNode};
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

    pub fn of(&self, primary: &PrimaryNode) -> u32 {
        self.more.get(&primary.id).copied().unwrap_or(self.least)
    }

    /// `counts` has every primary that is in use, with its count if it answered. A shard's number
    /// rises to the replicas in step, and falls only when a node is forgotten or joins another shard.
    pub fn following(&self, counts: &[(PrimaryNode, Option<ReplicaCount>)]) -> Self {
        let (mut numbers, mut adrift) = (BTreeMap::new(), HashSet::new());
        for (primary, count) in counts {
            let in_step = count.as_ref().map_or(0, |count| count.in_step);
            let mut number = self.of(primary).max(in_step);
            if let Some(shard) = count.as_ref().and_then(|count| count.shard.as_ref()) {
                let were_its_own = shard.adrift.iter().filter(|&id| self.more.contains_key(id));
                let candidates = shard.replicas.len() + were_its_own.count();
                number = number.min(candidates as u32).max(self.least);
                numbers.extend(shard.replicas.iter().map(|id| (id.clone(), number)));
                adrift.extend(&shard.adrift);
            }
            numbers.insert(primary.id.clone(), number);
        }
        let mut least = numbers.values().copied().min().unwrap_or(self.least);
        // `least` never falls, and a cluster's shards all have a spare while machines are replaced.
        if counts.iter().any(|(primary, _)| !primary.id.is_empty()) {
            least = least.min(self.least.max(1));
        }
        let mut more = self.more.clone();
        if counts.iter().all(|(_, count)| count.is_some()) {
            more.retain(|id, _| adrift.contains(id));
        }
        more.append(&mut numbers);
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
    shard: Option<ShardMembers>,
}

/// The ids of the nodes that a cluster could promote in a primary's place, whether they are up or down.
struct ShardMembers {
    replicas: Vec<String>,
    /// Those that have no slots and follow no node that has any. After a failover, that is true of
    /// the old primary and of its other replicas until they have heard of the new one.
    adrift: Vec<String>,
}

impl ShardMembers {
    async fn of(primary: &mut NodeClient) -> Result<Self, String> {
        let nodes: String = primary.ask(redis::cmd("CLUSTER").arg("NODES")).await?;
        Ok(Self::parse(&nodes))
    }

    /// Each line has an id, an address, flags, a primary, four more fields, and any slots.
    fn parse(nodes: &str) -> Self {
        let nodes = nodes
            .lines()
            .map(|line| Vec::from_iter(line.split_whitespace()));
        let nodes = Vec::from_iter(nodes.filter(|node| node.len() >= 8));
        let myself = nodes.iter().find(|node| node[2].contains("myself"));
        let owners = HashSet::<_>::from_iter(nodes.iter().filter(|n| n.len() > 8).map(|n| n[0]));
        let ids = |is_wanted: &dyn Fn(&str, &str) -> bool| {
            let wanted = nodes.iter().filter(|node| is_wanted(node[0], node[3]));
            wanted.map(|node| node[0].into()).collect()
        };
        Self {
            replicas: ids(&|_, primary| myself.is_some_and(|myself| primary == myself[0])),
            adrift: ids(&|id, primary| !owners.contains(id) && !owners.contains(primary)),
        }
    }
}

/// Those that are still syncing count, as do those that a cluster lists but that are down.
pub async fn count_all(primary: &mut NodeClient, is_cluster: bool) -> Result<u32, String> {
    let mut replicas = primary.info().await?.replicas().len();
    if is_cluster {
        replicas = replicas.max(ShardMembers::of(primary).await?.replicas.len());
    }
    Ok(replicas as u32)
}

pub async fn count(
    primary: &mut NodeClient,
    write: ScriptCall,
    is_cluster: bool,
) -> Result<ReplicaCount, String> {
    let (in_step, mut shard) = (count_in_step(primary, write).await?, None);
    if is_cluster {
        shard = Some(ShardMembers::of(primary).await?);
    }
    Ok(ReplicaCount { in_step, shard })
}

/// Those that confirm `write`. A tool that only copies the data confirms nothing.
async fn count_in_step(primary: &mut NodeClient, write: ScriptCall) -> Result<u32, String> {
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

    fn primary(id: &str) -> PrimaryNode {
        PrimaryNode {
            address: NodeAddress::new("host".into(), 1),
            id: id.into(),
        }
    }

    /// Each node is its id, and its primary's, its slots or neither: `a:0-9 b>a c`.
    fn counted(id: &str, in_step: u32, cluster: &str) -> (PrimaryNode, Option<ReplicaCount>) {
        let line = |node: &str| {
            let (node, slots) = node.split_once(':').unwrap_or((node, ""));
            let (node, follows) = node.split_once('>').unwrap_or((node, "-"));
            let flags = if node == id { "myself" } else { "other" };
            format!("{node} host:1@2 {flags} {follows} 0 0 1 connected {slots}\n")
        };
        let shard = Some(ShardMembers::parse(&String::from_iter(
            cluster.split(' ').map(line),
        )));
        (primary(id), Some(ReplicaCount { in_step, shard }))
    }

    #[test]
    fn a_shards_number_outlasts_faults_and_falls_only_with_its_size() {
        let mut required = RequiredReplicas::default();
        // The cluster, its two primaries with their replicas in step, and what those two and a new
        // primary then need.
        for (cluster, primaries, expected) in [
            ("a:0 a1>a b:1", [("a", 0), ("b", 0)], [0, 0, 0]),
            ("a:0 a1>a b:1", [("a", 1), ("b", 0)], [1, 0, 0]),
            ("a:0 a1>a a2>a b:1 b1>b", [("a", 2), ("b", 1)], [2, 1, 1]),
            // A failover that one replica has not heard of.
            ("a a1:0 a2>a b:1 b1>b", [("a1", 0), ("b", 1)], [2, 1, 1]),
            ("a>a1 a1:0 a2>a1 b:1 b1>b", [("a1", 0), ("b", 0)], [2, 1, 1]),
            // The spare replica moves to the other shard after a failover there.
            ("a>a1 a1:0 a2>b1 b b1:1", [("a1", 1), ("b1", 1)], [1, 1, 1]),
            ("a1:0 a2>b1 b>b1 b1:1", [("a1", 0), ("b1", 2)], [1, 2, 1]),
            ("a1:0 a2>b1 b1:1", [("a1", 0), ("b1", 1)], [1, 1, 1]),
            // Every replica is replaced, the new ones first.
            (
                "a1:0 c>a1 d>a1 b1:1 a2>b1 e>b1",
                [("a1", 2), ("b1", 2)],
                [2, 2, 1],
            ),
            ("a1:0 d>a1 b1:1 e>b1", [("a1", 1), ("b1", 1)], [1, 1, 1]),
        ] {
            let counts = primaries.map(|(id, in_step)| counted(id, in_step, cluster));
            required = required.following(&counts);
            let unanswered = primaries.map(|(id, _)| (primary(id), None));
            assert_eq!(required.following(&unanswered), required, "{cluster}");
            let ids = [primaries[0].0, primaries[1].0, "new"];
            assert_eq!(
                ids.map(|id| required.of(&primary(id))),
                expected,
                "{cluster}"
            );
        }
        assert_eq!(required, RequiredReplicas::each(1));
    }
}
