//! One connection to one node.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, Cmd, FromRedisValue, Pipeline, RedisError, Value};

use super::address::{NodeAddress, StoreUrl};

/// What it takes to connect to any node of the store.
pub struct Dialer {
    pub url: StoreUrl,
    pub timeout: Duration,
    pub assume_durable: bool,
    pub scripts: Vec<&'static str>,
}

pub struct Node {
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

    pub fn is_kvrocks(&self) -> bool {
        self.get("kvrocks_version").is_some()
    }
}

impl Node {
    pub async fn dial(dialer: &Dialer, address: &NodeAddress) -> Result<Self, String> {
        static CONNECTIONS: AtomicU64 = AtomicU64::new(0);
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(dialer.timeout / 2))
            .set_response_timeout(Some(dialer.timeout));
        let connecting = async {
            let client = Client::open(dialer.url.login_at(address))?;
            (client.get_multiplexed_async_connection_with_config(&config)).await
        };
        Ok(Self {
            connection: connecting.await.map_err(|e| explain(address, &e))?,
            address: address.clone(),
            id: CONNECTIONS.fetch_add(1, Relaxed),
        })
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
        let text: String = self.ask(&redis::cmd("INFO")).await?;
        let fields = text.lines().filter_map(|line| line.split_once(':'));
        Ok(Info(fields.map(|(k, v)| (k.into(), v.into())).collect()))
    }

    pub async fn has_key_like(&mut self, pattern: &str) -> Result<bool, String> {
        let mut cursor = String::from("0");
        loop {
            let mut scan = redis::cmd("SCAN");
            scan.arg((&cursor, "MATCH", pattern, "COUNT", 10_000));
            let (next, keys): (String, Vec<Value>) = self.ask(&scan).await?;
            if !keys.is_empty() || next == "0" {
                return Ok(!keys.is_empty());
            }
            cursor = next;
        }
    }

    /// Primaries and their replicas for each range of slots.
    pub async fn slots(&mut self) -> Result<Vec<SlotRange>, String> {
        let ranges: Vec<Vec<Value>> = self.ask(redis::cmd("CLUSTER").arg("SLOTS")).await?;
        let shards = ranges.iter().map(|range| self.shard(range));
        let shards: Option<_> = shards.collect();
        shards.ok_or_else(|| format!("the store at {} sent a bad slot map", self.address))
    }

    fn shard(&self, range: &[Value]) -> Option<SlotRange> {
        let number = |value| u16::from_redis_value_ref(value).ok();
        let [first, last, primary, replicas @ ..] = range else {
            return None;
        };
        let address = |node: &Value| {
            let fields = node.as_sequence()?;
            // A node that does not know its own address leaves it out.
            let host = String::from_redis_value_ref(fields.first()?).ok();
            let host = host.filter(|host| !host.is_empty());
            Some(NodeAddress {
                host: host.unwrap_or_else(|| self.address.host.clone()),
                port: u16::from_redis_value_ref(fields.get(1)?).ok()?,
            })
        };
        Some(SlotRange {
            slots: number(first)?..=number(last)?,
            primary: address(primary)?,
            replicas: replicas.iter().filter_map(address).collect(),
        })
    }
}

pub struct SlotRange {
    pub slots: std::ops::RangeInclusive<u16>,
    pub primary: NodeAddress,
    pub replicas: Vec<NodeAddress>,
}

pub fn explain(address: &NodeAddress, error: &RedisError) -> String {
    let locked_out = error.kind() == redis::ErrorKind::AuthenticationFailed
        || matches!(error.code(), Some("NOAUTH" | "WRONGPASS"));
    if locked_out {
        return format!(
            "the store at {address} refused the login: check the user and password in its URL"
        );
    }
    if error.code() == Some("OOM") {
        return format!("the store at {address} is full: raise its `maxmemory`, or remove keys");
    }
    // A server quotes the arguments of a command that it does not know.
    let text = error.to_string();
    let cause = text.split("with args").next().unwrap_or_default();
    format!("the store at {address} failed: {cause}")
}
