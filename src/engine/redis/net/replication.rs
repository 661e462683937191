//! A primary's replicas: how many must confirm a write, and how many it has.

use std::collections::BTreeMap;
use std::fmt;

use redis::Value;

use super::ScriptCall;
use super::node::{self, Node, Primary};

/// A replica that takes longer than this to confirm a write is not in step.
const IN_STEP_MILLIS: u32 = 1000;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct RequiredReplicas {
    /// For every primary, those that a failover or a new node will bring included.
    pub least: u32,
    /// For the primaries of a cluster that have had more, by id.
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

    /// No number falls. `in_step` has every primary that is in use.
    pub fn raised_to(&self, in_step: &[(Primary, u32)]) -> Self {
        let raise =
            |(primary, count): &(Primary, u32)| (primary.id.clone(), self.of(primary).max(*count));
        let least = in_step.iter().map(|found| raise(found).1).min();
        let (least, mut more) = (least.unwrap_or(self.least), self.more.clone());
        more.extend(in_step.iter().map(raise));
        more.retain(|_, count| *count > least);
        Self { least, more }
    }
}

impl fmt::Display for RequiredReplicas {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of each primary's replicas", self.least)?;
        (self.more.iter()).try_for_each(|(id, count)| write!(f, ", and {count} on the node {id}"))
    }
}

/// Those that are still syncing count, as do those that a cluster lists but that are down.
pub async fn count_all(primary: &mut Node, is_cluster: bool) -> Result<u32, String> {
    let connected = primary.info().await?.replicas().len();
    let mut listed = 0;
    if is_cluster {
        let nodes: String = primary.ask(redis::cmd("CLUSTER").arg("NODES")).await?;
        let myself = nodes.lines().find(|line| line.contains("myself"));
        let id = myself.and_then(|line| line.split(' ').next());
        let follows_me = |line: &&str| id.is_some() && line.split(' ').nth(3) == id;
        listed = nodes.lines().filter(follows_me).count();
    }
    Ok(connected.max(listed) as u32)
}

/// Those that confirm `write`. A tool that only copies the data confirms nothing.
pub async fn count_in_step(primary: &mut Node, write: ScriptCall) -> Result<u32, String> {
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
    trial.cmd("WAIT").arg((online, IN_STEP_MILLIS));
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

    #[test]
    fn each_primarys_number_rises_alone_and_never_falls() {
        let primary = |id: &str| Primary {
            address: NodeAddress::new("host".into(), 1),
            id: id.into(),
        };
        let mut required = RequiredReplicas::default();
        for (in_step, expected, for_a_newcomer) in [
            ([0, 0], [0, 0], 0),
            ([1, 0], [1, 0], 0),
            ([0, 2], [1, 2], 1),
            ([0, 0], [1, 2], 1),
            ([2, 1], [2, 2], 2),
        ] {
            required =
                required.raised_to(&[(primary("a"), in_step[0]), (primary("b"), in_step[1])]);
            assert_eq!(["a", "b"].map(|id| required.of(&primary(id))), expected);
            assert_eq!(required.of(&primary("c")), for_a_newcomer);
        }
        assert_eq!(required, RequiredReplicas::each(2));
    }
}
