//! Which node owns which slot, and sending a call again when that changes.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use parking_lot::RwLock;
use tokio::sync::{Mutex, oneshot};
use tokio::time::{sleep, timeout};

use super::address::{NodeAddress, StoreUrl};
use super::call::{ScriptCall, ScriptReply};
use super::connection::{self, CallQueue, Fault, Outcome, QueuedCall};
use super::node::{Dialer, NodeClient};
use super::replication::{self, ReplicaCount, RequiredReplicas};
use super::safety;
use super::slots::{PrimaryNode, SlotRange};
use crate::engine::redis::options::RedisOptions;
use crate::{Error, Result};

/// The least time between two tries of a call, and between two requests for the slot map.
const RETRY_PAUSE: Duration = Duration::from_millis(50);

pub struct Router {
    dialer: Arc<Dialer>,
    map: RwLock<SlotMap>,
    /// When the map was last asked for. The lock is held while asking.
    asked_at: Mutex<Instant>,
    ordered: bool,
    /// The numbers that the catalog records.
    required: RwLock<RequiredReplicas>,
    /// Connections for counting replicas. A count waits for slow replicas, so it must not share a
    /// connection with calls.
    side_connections: parking_lot::Mutex<HashMap<NodeAddress, NodeClient>>,
}

#[derive(Default)]
struct SlotMap {
    /// Sorted by first slot.
    ranges: Vec<SlotRange>,
    connections: HashMap<NodeAddress, CallQueue>,
}

impl Router {
    /// Fails unless every node that can be reached is safe to use. The others are checked when a
    /// call first goes to them.
    pub async fn connect(
        url: &str,
        options: &RedisOptions,
        scripts: Vec<&'static str>,
    ) -> Result<Self> {
        let url = StoreUrl::parse(url)?;
        if options.identity.is_some() && !url.tls {
            return Err(Error::Invalid(
                "`store_tls_cert` is set, but the store's URL does not use TLS: start it with rediss"
                    .into(),
            ));
        }
        let mut router = Self {
            dialer: Arc::new(Dialer {
                url,
                identity: options.identity.clone(),
                timeout: options.timeout,
                assume_durable: options.assume_durable,
                scripts,
            }),
            map: RwLock::default(),
            asked_at: Mutex::new(Instant::now()),
            ordered: false,
            required: RwLock::default(),
            side_connections: parking_lot::Mutex::default(),
        };
        router.discover().await.map_err(Error::Unavailable)?;
        let has_kvrocks = router.check_nodes().await.map_err(Error::Unavailable)?;
        router.ordered = has_kvrocks;
        Ok(router)
    }

    /// Checks every node that can be reached, and returns whether any of them is Kvrocks.
    async fn check_nodes(&self) -> Result<bool, String> {
        let dialer = &self.dialer;
        let checks = self.nodes().into_iter().map(|address| async move {
            let Ok(mut node) = NodeClient::dial(dialer, &address).await else {
                return Ok(false);
            };
            let info = node.info().await?;
            safety::check(&mut node, &info, dialer, false).await?;
            safety::check_replicas(&info, dialer).await?;
            Ok::<bool, String>(info.is_kvrocks())
        });
        Ok(try_join_all(checks).await?.contains(&true))
    }

    pub fn is_cluster(&self) -> bool {
        self.dialer.url.cluster
    }

    /// Whether the store keeps a hash's fields in order, as Kvrocks does.
    pub fn is_ordered(&self) -> bool {
        self.ordered
    }

    pub fn timeout(&self) -> Duration {
        self.dialer.timeout
    }

    pub fn required(&self) -> RequiredReplicas {
        self.required.read().clone()
    }

    pub fn requires_replicas(&self) -> bool {
        self.required.read().any()
    }

    /// Sets how many replicas calls wait for. Returns whether that is a change.
    pub fn require(&self, required: &RequiredReplicas) -> bool {
        let previous = std::mem::replace(&mut *self.required.write(), required.clone());
        previous != *required
    }

    pub fn primary_of(&self, slot: u16) -> Option<PrimaryNode> {
        self.map.read().owner(slot).cloned()
    }

    /// The fewest replicas that any primary has, in step or not.
    pub async fn fewest_replicas(&self) -> Result<u32> {
        let mut counts = Vec::new();
        for primary in self.primaries() {
            let mut node = self.dial(&primary).await?;
            let count = replication::count_all(&mut node, self.is_cluster()).await;
            counts.push(count.map_err(Error::Unavailable)?);
        }
        Ok(counts.into_iter().min().unwrap_or(0))
    }

    /// Counts a primary's replicas by whether they confirm `write`.
    pub async fn count_replicas(
        &self,
        primary: &PrimaryNode,
        write: ScriptCall,
    ) -> Result<ReplicaCount> {
        let address = &primary.address;
        let counting = async {
            let mut node = self.take_side_connection(address).await?;
            let count = replication::count(&mut node, write, self.is_cluster()).await?;
            self.side_connections.lock().insert(address.clone(), node);
            Ok(count)
        };
        match timeout(2 * replication::IN_STEP, counting).await {
            Ok(count) => count.map_err(Error::Unavailable),
            Err(_) => Err(Error::Unavailable(format!(
                "the store at {address} did not answer in time"
            ))),
        }
    }

    async fn take_side_connection(&self, address: &NodeAddress) -> Result<NodeClient, String> {
        let idle = self.side_connections.lock().remove(address);
        // The store may have closed an idle connection, so try a command on it first.
        if let Some(mut node) = idle
            && node.ask::<()>(&redis::cmd("TIME")).await.is_ok()
        {
            return Ok(node);
        }
        NodeClient::dial_for_scripts(&self.dialer, address).await
    }

    async fn dial(&self, address: &NodeAddress) -> Result<NodeClient> {
        NodeClient::dial(&self.dialer, address)
            .await
            .map_err(Error::Unavailable)
    }

    /// Whether any key but `except` matches the pattern. Finding none reads every key's name.
    pub async fn has_key_like(&self, pattern: &str, except: &str) -> Result<bool> {
        for primary in self.primaries() {
            let mut node = self.dial(&primary).await?;
            let has_key = node.has_key_like(pattern, except).await;
            if has_key.map_err(Error::Unavailable)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Runs the call at most once. It is sent again only if it certainly did not run, for up to half
    /// of the timeout.
    pub async fn send(&self, call: ScriptCall) -> Result<ScriptReply> {
        let call = Arc::new(call);
        let started = Instant::now();
        loop {
            let why = match self.attempt(&call).await {
                Ok(reply) => return Ok(reply),
                Err(Fault::Failed(why)) => return Err(Error::Unavailable(why)),
                Err(Fault::NotRun(why)) => why,
            };
            self.rediscover().await;
            if started.elapsed() > self.timeout() / 2 {
                return Err(Error::Unavailable(why));
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn attempt(&self, call: &Arc<ScriptCall>) -> Outcome {
        let Some(outcome) = self.enqueue(call) else {
            let why = format!("no node of the store serves slot {}", call.slot);
            return Err(Fault::NotRun(why));
        };
        match timeout(2 * self.timeout(), outcome).await {
            Ok(Ok(outcome)) => outcome,
            _ => Err(Fault::Failed("the store did not answer in time".into())),
        }
    }

    /// Queues the call on the connection to its slot's primary, if there is one.
    fn enqueue(&self, call: &Arc<ScriptCall>) -> Option<oneshot::Receiver<Outcome>> {
        let (reply, outcome) = oneshot::channel();
        let map = self.map.read();
        let primary = map.owner(call.slot)?;
        let connection = map.connections.get(&primary.address)?;
        let queued = QueuedCall {
            call: call.clone(),
            required_replicas: self.required.read().of(primary),
            sender: tokio::task::try_id(),
            reply,
        };
        connection.send(queued).ok()?;
        Some(outcome)
    }

    /// Asks a cluster for its slot map again. Callers that arrive while another is asking go on with
    /// the map that they have.
    async fn rediscover(&self) {
        if self.is_cluster()
            && let Ok(mut asked_at) = self.asked_at.try_lock()
            && asked_at.elapsed() >= RETRY_PAUSE
        {
            if let Err(why) = self.discover().await {
                tracing::debug!("{why}");
            }
            *asked_at = Instant::now();
        }
    }

    /// Installs the map of the first node that gives one. Nodes are asked in random order, so that
    /// one that is cut off with an old map is not always believed.
    async fn discover(&self) -> Result<(), String> {
        let mut candidates = self.dialer.url.seeds.clone();
        candidates.extend(self.nodes());
        fastrand::shuffle(&mut candidates);
        let mut failure = String::new();
        for address in &candidates {
            match self.ask_for_map(address).await {
                Ok(ranges) => {
                    self.install_map(ranges);
                    return Ok(());
                }
                Err(why) => failure = why,
            }
        }
        Err(failure)
    }

    async fn ask_for_map(&self, address: &NodeAddress) -> Result<Vec<SlotRange>, String> {
        let mut node = NodeClient::dial(&self.dialer, address).await?;
        let info = node.info().await?;
        safety::check_not_sentinel(address, &info)?;
        if !self.is_cluster() {
            return Ok(vec![SlotRange::everything_at(address)]);
        }
        if info.get("cluster_enabled") == Some("0") {
            return Err(format!(
                "the store at {address} is not a cluster: take `+cluster` out of its URL"
            ));
        }
        let ranges = node.slots().await?;
        if ranges.is_empty() {
            Err(format!("the cluster at {address} has no slots assigned"))
        } else {
            Ok(ranges)
        }
    }

    /// Keeps the connections to nodes that are still primaries, starts one for each new primary, and
    /// drops the rest.
    fn install_map(&self, mut ranges: Vec<SlotRange>) {
        ranges.sort_by_key(|range| *range.slots.start());
        let mut map = self.map.write();
        let mut connections = HashMap::new();
        for range in &ranges {
            let primary = &range.primary.address;
            if connections.contains_key(primary) {
                continue;
            }
            let connection = match map.connections.remove(primary) {
                Some(connection) => connection,
                None => connection::spawn(self.dialer.clone(), primary.clone()),
            };
            connections.insert(primary.clone(), connection);
        }
        self.side_connections
            .lock()
            .retain(|address, _| connections.contains_key(address));
        *map = SlotMap {
            ranges,
            connections,
        };
    }

    fn primaries(&self) -> Vec<NodeAddress> {
        self.map.read().connections.keys().cloned().collect()
    }

    fn nodes(&self) -> BTreeSet<NodeAddress> {
        let mut nodes = BTreeSet::new();
        for range in &self.map.read().ranges {
            nodes.insert(range.primary.address.clone());
            nodes.extend(range.replicas.iter().cloned());
        }
        nodes
    }
}

impl SlotMap {
    fn owner(&self, slot: u16) -> Option<&PrimaryNode> {
        let index = self
            .ranges
            .partition_point(|range| *range.slots.end() < slot);
        match self.ranges.get(index) {
            Some(range) if range.slots.contains(&slot) => Some(&range.primary),
            _ => None,
        }
    }
}
