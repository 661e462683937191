//! What a node says about itself in its reply to `INFO`.

use std::collections::{BTreeSet, HashMap};

use super::address::NodeAddress;

pub struct NodeInfo {
    fields: HashMap<String, String>,
}

impl NodeInfo {
    pub fn parse(text: &str) -> Self {
        let pairs = text.lines().filter_map(|line| line.split_once(':'));
        let fields = pairs
            .map(|(name, value)| (name.into(), value.into()))
            .collect();
        Self { fields }
    }

    pub fn get(&self, field: &str) -> Option<&str> {
        self.fields.get(field).map(String::as_str)
    }

    /// Early releases of Kvrocks have only the field `version`.
    pub fn kvrocks_version(&self) -> Option<&str> {
        self.get("kvrocks_version").or(self.get("version"))
    }

    pub fn is_kvrocks(&self) -> bool {
        self.kvrocks_version().is_some()
    }

    pub fn is_replica(&self) -> bool {
        self.get("role") == Some("slave")
    }

    /// One named value in a field such as `ip=10.0.0.2,port=6379`.
    pub fn subfield(&self, field: &str, name: &str) -> Option<&str> {
        let mut parts = self.get(field)?.split(',');
        parts.find_map(|part| part.strip_prefix(name)?.strip_prefix('='))
    }

    /// The names of the fields that describe this node's followers: replicas, and tools that copy
    /// its data.
    pub fn followers(&self) -> impl Iterator<Item = String> {
        let fields = (0..).map(|number| format!("slave{number}"));
        fields.take_while(|field| self.fields.contains_key(field))
    }

    /// The followers that are nodes. A tool such as `redis-cli --rdb` listens on no port.
    pub fn replicas(&self) -> BTreeSet<NodeAddress> {
        let address = |field: String| {
            let port = self.subfield(&field, "port")?.parse().ok()?;
            if port == 0 {
                return None;
            }
            Some(NodeAddress::new(self.subfield(&field, "ip")?.into(), port))
        };
        self.followers().filter_map(address).collect()
    }
}
