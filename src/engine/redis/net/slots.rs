//! Which nodes serve each range of slots, from a node's reply to `CLUSTER SLOTS`.

use std::ops::RangeInclusive;

use redis::{FromRedisValue, Value};

use super::address::NodeAddress;

// The reply describes each node as a list with these fields.
const ENDPOINT: usize = 0;
const PORT: usize = 1;
const NODE_ID: usize = 2;
const OTHER_ENDPOINTS: usize = 3;

#[derive(Clone, PartialEq)]
pub struct PrimaryNode {
    pub address: NodeAddress,
    /// The node's id in the cluster, which outlasts its address. Empty outside a cluster.
    pub id: String,
}

pub struct SlotRange {
    pub slots: RangeInclusive<u16>,
    pub primary: PrimaryNode,
    pub replicas: Vec<NodeAddress>,
}

impl SlotRange {
    /// The only range of a store that is not a cluster.
    pub fn everything_at(address: &NodeAddress) -> Self {
        Self {
            slots: 0..=u16::MAX,
            primary: PrimaryNode {
                address: address.clone(),
                id: String::new(),
            },
            replicas: Vec::new(),
        }
    }

    /// Parses one item of the reply that came from the node `asked`.
    pub fn parse(range: &[Value], asked: &NodeAddress) -> Option<Self> {
        let [first, last, primary, replicas @ ..] = range else {
            return None;
        };
        let id = primary.as_sequence()?.get(NODE_ID).and_then(text);
        let replicas = replicas.iter().filter_map(|node| address_of(node, asked));
        Some(Self {
            slots: number(first)?..=number(last)?,
            primary: PrimaryNode {
                address: address_of(primary, asked)?,
                id: id.unwrap_or_default(),
            },
            replicas: replicas.collect(),
        })
    }
}

fn address_of(node: &Value, asked: &NodeAddress) -> Option<NodeAddress> {
    let fields = node.as_sequence()?;
    let host = match text(fields.get(ENDPOINT)?) {
        // The cluster prefers host names, and this node has announced none.
        Some(host) if host == "?" => other_endpoint(fields, "ip")?,
        Some(host) => host,
        // A node that does not know its own address leaves it out.
        None => asked.host.clone(),
    };
    Some(NodeAddress {
        host,
        port: number(fields.get(PORT)?)?,
        name: other_endpoint(fields, "hostname"),
    })
}

fn other_endpoint(fields: &[Value], kind: &str) -> Option<String> {
    let mut endpoints = fields.get(OTHER_ENDPOINTS)?.as_map_iter()?;
    let (_, endpoint) = endpoints.find(|(key, _)| text(key).as_deref() == Some(kind))?;
    text(endpoint)
}

fn number(value: &Value) -> Option<u16> {
    u16::from_redis_value_ref(value).ok()
}

/// The value as a string, unless it is empty.
fn text(value: &Value) -> Option<String> {
    let text = String::from_redis_value_ref(value).ok();
    text.filter(|text| !text.is_empty())
}
