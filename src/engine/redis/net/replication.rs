//! A primary's replicas: how many must confirm a write, and how many it has.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::time::Duration;

use redis::Value;

use super::call::ScriptCall;
use super::errors::{error_in, explain, is_denial};
use super::node::NodeClient;
use super::slots::PrimaryNode;
use crate::util::millis;

/// A replica that takes longer than this to confirm a write is not in step.
pub const IN_STEP: Duration = Duration::from_secs(1);

/// How many replicas must confirm a write. A *shard* is a cluster's primary with its replicas.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct RequiredReplicas {
    /// The number for every primary, including those that a failover or a new node will bring.
    pub least: u32,
    /// Higher numbers for the shards that have had more replicas, under the id of each of their
    /// nodes.
    pub more: BTreeMap<String, u32>,
}

impl RequiredReplicas {
    /// The same number for every primary.
    pub fn each(least: u32) -> Self {
        Self {
            least,
            more: BTreeMap::new(),
        }
    }

    pub fn any(&self) -> bool {
        self.least > 0 || !self.more.is_empty()
    }

    pub fn of(&self, primary: &PrimaryNode) -> u32 {
        self.more.get(&primary.id).copied().unwrap_or(self.least)
    }

    /// The numbers that follow from a new count of every primary that is in use. A shard's number
    /// rises to its replicas in step, and falls only when a node is forgotten or joins another shard.
    pub fn following(&self, counts: &[CountedPrimary]) -> Self {
        // Give each node the number of its shard.
        let mut numbers = BTreeMap::new();
        let mut adrift = HashSet::new();
        for counted in counts {
            let mut number = self.of(&counted.primary).max(counted.in_step());
            if let Some(count) = &counted.count
                && let Some(shard) = &count.shard
            {
                let former_members = shard.adrift.iter().filter(|&id| self.more.contains_key(id));
                let promotable = shard.replicas.len() + former_members.count();
                number = number.min(promotable as u32).max(self.least);
                for id in &shard.replicas {
                    numbers.insert(id.clone(), number);
                }
                adrift.extend(&shard.adrift);
            }
            numbers.insert(counted.primary.id.clone(), number);
        }

        // `least` never falls, so in a cluster it does not rise above one: every shard may have a
        // spare replica for a while, as when machines are replaced.
        let mut least = numbers.values().copied().min().unwrap_or(self.least);
        let is_cluster = counts.iter().any(|counted| !counted.primary.id.is_empty());
        if is_cluster {
            least = least.min(self.least.max(1));
        }

        // Forget the nodes that are gone, unless they may belong to a primary that did not answer.
        let mut more = self.more.clone();
        if counts.iter().all(|counted| counted.count.is_some()) {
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
        if let Some(most) = self.more.values().max() {
            write!(f, ", and up to {most} on some")?;
        }
        Ok(())
    }
}

pub struct CountedPrimary {
    pub primary: PrimaryNode,
    /// `None` if the count failed.
    pub count: Option<ReplicaCount>,
}

impl CountedPrimary {
    pub fn in_step(&self) -> u32 {
        self.count.as_ref().map_or(0, |count| count.in_step)
    }
}

pub struct ReplicaCount {
    in_step: u32,
    /// `None` outside a cluster.
    shard: Option<ShardMembers>,
}

/// The ids of the nodes that a cluster could promote in a primary's place, whether they are up or down.
struct ShardMembers {
    replicas: Vec<String>,
    /// The nodes that have no slots and follow no node that has any. After a failover, that is true
    /// of the old primary and of its other replicas until they have heard of the new one.
    adrift: Vec<String>,
}

impl ShardMembers {
    async fn of(primary: &mut NodeClient) -> Result<Self, String> {
        let nodes: String = primary.ask(redis::cmd("CLUSTER").arg("NODES")).await?;
        Ok(Self::parse(&nodes))
    }

    fn parse(reply: &str) -> Self {
        let nodes: Vec<ClusterNode> = reply.lines().filter_map(ClusterNode::parse).collect();
        let myself = nodes.iter().find(|node| node.is_myself);
        let slot_owners: HashSet<&str> = nodes
            .iter()
            .filter(|node| node.has_slots)
            .map(|node| node.id)
            .collect();

        let mut replicas = Vec::new();
        let mut adrift = Vec::new();
        for node in &nodes {
            if myself.is_some_and(|myself| node.follows == myself.id) {
                replicas.push(node.id.into());
            }
            if !slot_owners.contains(node.id) && !slot_owners.contains(node.follows) {
                adrift.push(node.id.into());
            }
        }
        Self { replicas, adrift }
    }
}

/// One line of the reply to `CLUSTER NODES`.
struct ClusterNode<'a> {
    id: &'a str,
    /// Whether this is the node that was asked.
    is_myself: bool,
    /// The id of the node's primary, or `-`.
    follows: &'a str,
    has_slots: bool,
}

impl<'a> ClusterNode<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let fields: Vec<&str> = line.split_whitespace().collect();
        let [id, _address, flags, follows, _, _, _, _, slots @ ..] = fields.as_slice() else {
            return None;
        };
        Some(Self {
            id,
            is_myself: flags.contains("myself"),
            follows,
            has_slots: !slots.is_empty(),
        })
    }
}

/// Counts all of a primary's replicas, including those that are still syncing, and those that a
/// cluster lists but that are down.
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
    let in_step = count_in_step(primary, write).await?;
    let shard = if is_cluster {
        Some(ShardMembers::of(primary).await?)
    } else {
        None
    };
    Ok(ReplicaCount { in_step, shard })
}

/// Counts the replicas that confirm `write`. A tool that only copies the data confirms nothing.
async fn count_in_step(primary: &mut NodeClient, write: ScriptCall) -> Result<u32, String> {
    let info = primary.info_on(Some("replication")).await?;
    if info.is_replica() {
        return Err(format!("the store at {} is a replica", primary.address));
    }

    // Kvrocks lists a replica only once it has its first copy, and gives no state.
    let is_online = |field: &String| matches!(info.subfield(field, "state"), None | Some("online"));
    let online = info.followers().filter(is_online).count() as u32;
    if online == 0 {
        return Ok(0);
    }

    let mut trial = redis::pipe();
    trial.add_command(write.command);
    trial.cmd("WAIT").arg((online, millis(IN_STEP)));
    let replies = primary.exchange(&trial).await?;
    if let Some(error) = replies.iter().find_map(error_in) {
        if !is_denial(&error) {
            return Err(explain(&primary.address, &error));
        }
        // The user may not run the trial, so count every replica that is online. Claims then fail
        // with the store's own error, instead of going on without waiting for replicas.
        return Ok(online.min(info.replicas().len() as u32));
    }
    match replies.last() {
        Some(&Value::Int(confirmed)) => Ok(confirmed as u32),
        _ => Ok(0),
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
    fn counted(id: &str, in_step: u32, cluster: &str) -> CountedPrimary {
        let line = |node: &str| {
            let (node, slots) = node.split_once(':').unwrap_or((node, ""));
            let (node, follows) = node.split_once('>').unwrap_or((node, "-"));
            let flags = if node == id { "myself" } else { "other" };
            format!("{node} host:1@2 {flags} {follows} 0 0 1 connected {slots}\n")
        };
        let shard = Some(ShardMembers::parse(&String::from_iter(
            cluster.split(' ').map(line),
        )));
        CountedPrimary {
            primary: primary(id),
            count: Some(ReplicaCount { in_step, shard }),
        }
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
            let unanswered = primaries.map(|(id, _)| CountedPrimary {
                primary: primary(id),
                count: None,
            });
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
