//! The `--store` URL. It may hold a password, so no message here quotes it.

use std::fmt;

use redis::io::tcp::TcpSettings;
use redis::{ConnectionAddr, ConnectionInfo, IntoConnectionInfo};

use crate::{Error, Result};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeAddress {
    pub host: String,
    pub port: u16,
    /// The host name that a cluster announces beside the node's address.
    pub name: Option<String>,
}

impl NodeAddress {
    pub fn new(host: String, port: u16) -> Self {
        Self {
            host,
            port,
            name: None,
        }
    }
}

impl fmt::Display for NodeAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.host.contains(':') {
            write!(f, "[{}]:{}", self.host, self.port)
        } else {
            write!(f, "{}:{}", self.host, self.port)
        }
    }
}

pub struct StoreUrl {
    pub cluster: bool,
    pub tls: bool,
    /// Never empty.
    pub seeds: Vec<NodeAddress>,
    login: ConnectionInfo,
}

impl StoreUrl {
    pub fn parse(url: &str) -> Result<Self> {
        let invalid = |why: &str| Error::Invalid(format!("the store's URL {why}"));

        let (scheme, rest) = url.trim().split_once("://").unwrap_or_default();
        let (scheme, cluster) = match scheme.to_ascii_lowercase().as_str() {
            "redis" => ("redis", false),
            "rediss" => ("rediss", false),
            "redis+cluster" => ("redis", true),
            "rediss+cluster" => ("rediss", true),
            _ => {
                return Err(invalid(
                    "must start with redis://, rediss://, redis+cluster:// or rediss+cluster://",
                ));
            }
        };

        let (user, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
        if user.contains(['/', '?', '#']) {
            return Err(invalid(
                "has `/`, `?` or `#` in its password: write them as %2F, %3F and %23",
            ));
        }
        if !user.is_empty() && !user.contains(':') {
            return Err(invalid("needs a colon before its password: `:PASSWORD@`"));
        }

        let (hosts, database) = rest.split_once('/').unwrap_or((rest, ""));
        let malformed = || invalid("is not of the form redis://[USER][:PASSWORD@]HOST[:PORT][/DB]");
        if rest.contains(['?', '#']) {
            return Err(malformed());
        }

        // The `redis` crate parses one host at a time. All hosts give the same login.
        let mut seeds = Vec::new();
        let mut login = None;
        for host in hosts.split(',') {
            let host_url = format!("{scheme}://{user}@{}/{database}", host.trim());
            let info = host_url.into_connection_info().map_err(|_| malformed())?;
            let (ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. }) =
                info.addr().clone()
            else {
                return Err(malformed());
            };
            seeds.push(NodeAddress::new(host, port));
            login = Some(info.set_tcp_settings(TcpSettings::default().set_nodelay(true)));
        }
        if seeds.len() > 1 && !cluster {
            return Err(invalid("lists several hosts, which needs redis+cluster://"));
        }
        Ok(Self {
            cluster,
            tls: scheme == "rediss",
            seeds,
            login: login.ok_or_else(malformed)?,
        })
    }

    /// Whether the URL names a database other than 0.
    pub fn has_database(&self) -> bool {
        self.login.redis_settings().db() != 0
    }

    /// How to reach any node of the store.
    pub fn login_at(&self, address: &NodeAddress) -> ConnectionInfo {
        let mut addr = self.login.addr().clone();
        if let ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } =
            &mut addr
        {
            host.clone_from(&address.host);
            *port = address.port;
        }
        self.login.clone().set_addr(addr)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cluster_lists_its_seeds_and_shares_one_password() {
        let url = StoreUrl::parse("redis+cluster://:p%2F@ss@a:7000,[::1]:7001, c").unwrap();
        let seeds: Vec<_> = url.seeds.iter().map(NodeAddress::to_string).collect();
        assert_eq!(seeds, ["a:7000", "[::1]:7001", "c:6379"]);
        let login = url.login_at(&url.seeds[0]);
        assert_eq!(login.redis_settings().password(), Some("p/@ss"));
        assert_eq!(login.addr().to_string(), "a:7000");
    }

    #[test]
    fn no_refusal_quotes_the_password() {
        for url in [
            "http://:hunter2@host",
            "hunter2@host",
            "redis://hunter2@host",
            "redis://:hunter2/x@host",
            "redis://:hunter2@",
            "redis://:hunter2@host:port",
            "redis://:hunter2@host/db",
            "redis://user:hunter2",
            "redis://host?password=hunter2",
            "redis://:hunter2@a,b",
        ] {
            let refusal = StoreUrl::parse(url).err().expect(url).to_string();
            assert!(!refusal.contains("hunter2"), "{refusal}");
        }
    }
}
