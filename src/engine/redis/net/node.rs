//! Dials a node of the store, and sends it commands over one connection.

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
use super::errors::explain;
use super::info::NodeInfo;
use super::slots::SlotRange;
use crate::util::Identity;

/// How many keys each `SCAN` looks at.
const SCAN_COUNT: u32 = 10_000;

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
        let login = self.url.login_at(&address);
        let certificates = self.certificates()?;
        let explain = |error| self.explain_failed_dial(&address, &error);

        let client = match certificates {
            Some(certificates) => Client::build_with_tls(login, certificates),
            None => Client::open(login),
        };
        let client = client.map_err(explain)?;
        let connecting = client.get_multiplexed_async_connection_with_config(&config);
        connecting.await.map_err(explain)
    }

    fn explain_failed_dial(&self, address: &NodeAddress, error: &RedisError) -> String {
        let why = explain(address, error);
        // A node that wants a client certificate sends a TLS alert and hangs up. We may see only
        // that it hung up.
        let is_turned_away = why.contains("fatal alert")
            || (error.is_connection_dropped() && !error.is_connection_refusal());
        if is_turned_away && self.url.tls && self.identity.is_none() {
            return format!(
                "{why}. If it asks for a client certificate, set `store_tls_cert` and \
                 `store_tls_key`"
            );
        }
        why
    }
}

pub struct NodeClient {
    connection: MultiplexedConnection,
    pub address: NodeAddress,
    /// No other connection of this server has the same id.
    pub connection_id: u64,
}

impl NodeClient {
    pub async fn dial(dialer: &Dialer, address: &NodeAddress) -> Result<Self, String> {
        static NEXT_CONNECTION_ID: AtomicU64 = AtomicU64::new(0);
        let attempt =
            |host: &str| Box::pin(dialer.connect(NodeAddress::new(host.into(), address.port)));

        let mut attempts = vec![attempt(&address.host)];
        // The node's certificate may be valid only for the host name that its cluster announces.
        if dialer.url.tls
            && let Some(name) = &address.name
        {
            attempts.push(attempt(name));
        }
        let (connection, _) = select_ok(attempts).await?;
        Ok(Self {
            connection,
            address: address.clone(),
            connection_id: NEXT_CONNECTION_ID.fetch_add(1, Relaxed),
        })
    }

    /// Dials the node and loads the scripts into it.
    pub async fn dial_for_scripts(dialer: &Dialer, address: &NodeAddress) -> Result<Self, String> {
        let mut node = Self::dial(dialer, address).await?;
        for script in &dialer.scripts {
            node.ask::<()>(redis::cmd("SCRIPT").arg("LOAD").arg(script))
                .await?;
        }
        Ok(node)
    }

    pub async fn ask<T: FromRedisValue>(&mut self, command: &Cmd) -> Result<T, String> {
        let answer = command.query_async(&mut self.connection).await;
        answer.map_err(|e| explain(&self.address, &e))
    }

    /// One value for each command; a command that failed gives a `Value::ServerError`.
    pub async fn exchange(&mut self, commands: &Pipeline) -> Result<Vec<Value>, String> {
        let replies = self
            .connection
            .send_packed_commands(commands, 0, commands.len());
        replies.await.map_err(|e| explain(&self.address, &e))
    }

    pub async fn info(&mut self) -> Result<NodeInfo, String> {
        self.info_on(None).await
    }

    pub async fn info_on(&mut self, section: Option<&str>) -> Result<NodeInfo, String> {
        let text: String = self.ask(redis::cmd("INFO").arg(section)).await?;
        Ok(NodeInfo::parse(&text))
    }

    /// Whether any key of this node but `except` matches the pattern.
    pub async fn has_key_like(&mut self, pattern: &str, except: &str) -> Result<bool, String> {
        let mut cursor = String::from("0");
        loop {
            let mut scan = redis::cmd("SCAN");
            scan.arg((&cursor, "MATCH", pattern, "COUNT", SCAN_COUNT));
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
        let items: Vec<Vec<Value>> = self.ask(redis::cmd("CLUSTER").arg("SLOTS")).await?;
        let parse = |item: &Vec<Value>| SlotRange::parse(item, &self.address);
        let ranges: Option<Vec<SlotRange>> = items.iter().map(parse).collect();
        ranges.ok_or_else(|| format!("the store at {} sent a bad slot map", self.address))
    }
}
