//! One connection to one node.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::select_ok;
use redis::aio::MultiplexedConnection;
use redis::{
    AsyncConnectionConfig, Client, ClientTlsConfig, Cmd, FromRedisValue, Pipeline, RedisError,
    TlsCertificates, Value,
};

use super::address::{NodeAddress, StoreUrl};
use crate::util::Identity;

/// What it takes to connect to any node of the store.
pub struct Dialer {
    pub url: StoreUrl,
    /// The files of a client certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    pub timeout: Duration,
    pub assume_durable: bool,
    pub scripts: Vec<&'static str>,
}

impl Dialer {
    /// The files are read for each connection, as certificates are renewed while a server runs.
    fn certificates(&self) -> Result<Option<TlsCertificates>, String> {
        let Some((cert, key)) = &self.identity else {
            return Ok(None);
        };
        let identity = Identity::read("store_tls", cert, key).map_err(|why| why.to_string())?;
        Ok(Some(TlsCertificates {
            client_tls: Some(ClientTlsConfig {
                client_cert: identity.cert_pem,
                client_key: identity.key_pem,
            }),
            root_cert: None,
        }))
    }

    async fn connect(&self, address: NodeAddress) -> Result<MultiplexedConnection, String> {
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(self.timeout / 2))
            .set_response_timeout(Some(self.timeout));
        let (login, certificates) = (self.url.login_at(&address), self.certificates()?);
        let connecting = async {
            let client = match certificates {
                Some(certificates) => Client::build_with_tls(login, certificates)?,
                None => Client::open(login)?,
            };
            (client.get_multiplexed_async_connection_with_config(&config)).await
        };
        connecting.await.map_err(|error| {
            let why = explain(&address, &error);
            // The store sends an alert and hangs up, and we may see only the second.
            let is_turned_away = why.contains("fatal alert")
                || (error.is_connection_dropped() && !error.is_connection_refusal());
            if is_turned_away && self.url.tls && self.identity.is_none() {
                return format!(
                    "{why}. If it asks for a client certificate, set `store_tls_cert` and \
                     `store_tls_key`"
                );
            }
            why
        })
    }
}

pub struct NodeClient {
    connection: MultiplexedConnection,
    pub address: NodeAddress,
    /// Unique to this connection.
    pub id: u64,
}

/// The fields of `INFO`.
pub struct Info(HashMap<String, String>);

impl Info {
    pub fn get(&self, field: &str) -> Option<&str> {
        self.0.get(field).map(String::as_str)
    }

    /// Early releases have only the second field.
    pub fn kvrocks_version(&self) -> Option<&str> {
        self.get("kvrocks_version").or(self.get("version"))
    }

    pub fn is_kvrocks(&self) -> bool {
        self.kvrocks_version().is_some()
    }

    pub fn is_replica(&self) -> bool {
        self.get("role") == Some("slave")
    }

    /// One part of a field such as `ip=10.0.0.2,port=6379`.
    pub fn part(&self, field: &str, name: &str) -> Option<&str> {
        let mut parts = self.get(field)?.split(',');
        parts.find_map(|part| part.strip_prefix(name)?.strip_prefix('='))
    }

    /// The fields that describe whatever copies this node.
    pub fn followers(&self) -> impl Iterator<Item = String> {
        let fields = (0..).map(|number| format!("slave{number}"));
        fields.take_while(|field| self.0.contains_key(field))
    }

    /// The followers that are servers. A tool such as `redis-cli --rdb` listens on no port.
    pub fn replicas(&self) -> BTreeSet<NodeAddress> {
        let address = |field: String| {
            let port = self.part(&field, "port")?.parse().ok()?;
            (port != 0).then_some(NodeAddress::new(self.part(&field, "ip")?.into(), port))
        };
        self.followers().filter_map(address).collect()
    }
}

impl NodeClient {
    /// A certificate may be only for the name that is announced beside an address, so both are tried.
    pub async fn dial(dialer: &Dialer, address: &NodeAddress) -> Result<Self, String> {
        static CONNECTIONS: AtomicU64 = AtomicU64::new(0);
        let name = address.name.iter().filter(|_| dialer.url.tls);
        let attempts = [&address.host]
            .into_iter()
            .chain(name)
            .map(|host| Box::pin(dialer.connect(NodeAddress::new(host.clone(), address.port))));
        Ok(Self {
            connection: select_ok(Vec::from_iter(attempts)).await?.0,
            address: address.clone(),
            id: CONNECTIONS.fetch_add(1, Relaxed),
        })
    }

    pub async fn dial_for_scripts(dialer: &Dialer, address: &NodeAddress) -> Result<Self, String> {
        let mut node = Self::dial(dialer, address).await?;
        for script in &dialer.scripts {
            (node.ask::<()>(redis::cmd("SCRIPT").arg("LOAD").arg(script))).await?;
        }
        Ok(node)
    }

    pub async fn ask<T: FromRedisValue>(&mut self, command: &Cmd) -> Result<T, String> {
        let answer = command.query_async(&mut self.connection).await;
        answer.map_err(|e| explain(&self.address, &e))
    }

    /// One value for each command; a command that failed gives a `Value::ServerError`.
    pub async fn exchange(&mut self, commands: &Pipeline) -> Result<Vec<Value>, String> {
        let replies = (self.connection).send_packed_commands(commands, 0, commands.len());
        replies.await.map_err(|e| explain(&self.address, &e))
    }

    pub async fn info(&mut self) -> Result<Info, String> {
        self.info_on(None).await
    }

    pub async fn info_on(&mut self, section: Option<&str>) -> Result<Info, String> {
        let text: String = self.ask(redis::cmd("INFO").arg(section)).await?;
        let fields = text.lines().filter_map(|line| line.split_once(':'));
        Ok(Info(fields.map(|(k, v)| (k.into(), v.into())).collect()))
    }

    pub async fn has_key_like(&mut self, pattern: &str, except: &str) -> Result<bool, String> {
        let mut cursor = String::from("0");
        loop {
            let mut scan = redis::cmd("SCAN");
            scan.arg((&cursor, "MATCH", pattern, "COUNT", 10_000));
            let (next, keys): (String, Vec<Vec<u8>>) = self.ask(&scan).await?;
            let found = keys.iter().any(|key| key != except.as_bytes());
            if found || next == "0" {
                return Ok(found);
            }
            cursor = next;
        }
    }

    /// Primaries and their replicas for each range of slots.
    pub async fn slots(&mut self) -> Result<Vec<SlotRange>, String> {
        let ranges: Vec<Vec<Value>> = self.ask(redis::cmd("CLUSTER").arg("SLOTS")).await?;
        let ranges = ranges.iter().map(|range| self.slot_range(range));
        let ranges: Option<_> = ranges.collect();
        ranges.ok_or_else(|| format!("the store at {} sent a bad slot map", self.address))
    }

    fn slot_range(&self, range: &[Value]) -> Option<SlotRange> {
        let number = |value| u16::from_redis_value_ref(value).ok();
        let [first, last, primary, replicas @ ..] = range else {
            return None;
        };
        let id = primary.as_sequence()?.get(2);
        Some(SlotRange {
            slots: number(first)?..=number(last)?,
            primary: PrimaryNode {
                address: self.address_in(primary)?,
                id: id.and_then(text).unwrap_or_default(),
            },
            replicas: (replicas.iter().filter_map(|node| self.address_in(node))).collect(),
        })
    }

    /// A node of a slot map is its endpoint, its port, its id, and a map of its other endpoints.
    fn address_in(&self, node: &Value) -> Option<NodeAddress> {
        let fields = node.as_sequence()?;
        let other = |kind: &str| {
            let mut endpoints = fields.get(3)?.as_map_iter()?;
            text(
                endpoints
                    .find(|(key, _)| text(key).as_deref() == Some(kind))?
                    .1,
            )
        };
        let host = match text(fields.first()?) {
            // The cluster prefers host names, and this node has announced none.
            Some(host) if host == "?" => other("ip")?,
            Some(host) => host,
            // A node that does not know its own address leaves it out.
            None => self.address.host.clone(),
        };
        Some(NodeAddress {
            host,
            port: u16::from_redis_value_ref(fields.get(1)?).ok()?,
            name: other("hostname"),
        })
    }
}

fn text(value: &Value) -> Option<String> {
    let text = String::from_redis_value_ref(value).ok();
    text.filter(|text| !text.is_empty())
}

#[derive(Clone, PartialEq)]
pub struct PrimaryNode {
    pub address: NodeAddress,
    /// Its id in the cluster, which outlasts its address. Empty for a lone server.
    pub id: String,
}

pub struct SlotRange {
    pub slots: std::ops::RangeInclusive<u16>,
    pub primary: PrimaryNode,
    pub replicas: Vec<NodeAddress>,
}

pub fn error_in(reply: &Value) -> Option<RedisError> {
    match reply {
        Value::ServerError(error) => Some(error.clone().into()),
        _ => None,
    }
}

/// The store's own words, or the system's.
pub fn words(error: &RedisError) -> String {
    let text = match (error.code(), error.detail()) {
        (Some(code), Some(detail)) => format!("{code} {detail}"),
        _ => error.to_string(),
    };
    // A server quotes the arguments of a command that it does not know.
    let cause = text.split("with args").next().unwrap_or_default();
    cause.trim_end_matches([' ', ',', '.']).into()
}

/// Whether the store's user lacks a right. Redis has other codes for that inside a script.
pub fn is_denial(error: &RedisError) -> bool {
    error.code() == Some("NOPERM") || words(error).contains("permission")
}

pub fn explain(address: &NodeAddress, error: &RedisError) -> String {
    let words = words(error);
    let locked_out = error.kind() == redis::ErrorKind::AuthenticationFailed
        || matches!(error.code(), Some("NOAUTH" | "WRONGPASS"));
    let (state, remedy) = if locked_out {
        (
            "refused the login",
            "check the user and password in its URL",
        )
    } else if is_denial(error) {
        ("refused a command", "give its user that permission")
    } else if words.contains("UnknownIssuer") {
        (
            "is not trusted",
            "name its authority's certificate in SSL_CERT_FILE",
        )
    } else if error.code() == Some("OOM") {
        ("is full", "raise its `maxmemory`, or remove keys")
    } else if words.contains("max-db-size") {
        ("is full", "raise its `max-db-size`")
    } else {
        return format!("the store at {address} failed: {words}");
    };
    format!("the store at {address} {state} ({words}): {remedy}")
}
