//! Which node owns which slot, and sending a call again when that changes.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::RwLock;
use tokio::sync::{Mutex, oneshot};
use tokio::time::{sleep, timeout};

use super::address::{NodeAddress, StoreUrl};
use super::connection::{self, CallQueue, Fault, QueuedCall};
use super::node::{Dialer, NodeClient, PrimaryNode, SlotRange};
use super::replication::{self, ReplicaCount, RequiredReplicas};
use super::{ScriptCall, ScriptReply, safety};
use crate::engine::redis::options::RedisOptions;
use crate::{Error, Result};

const RETRY_PAUSE: Duration = Duration::from_millis(50);

pub struct Router {
    dialer: Arc<Dialer>,
    map: RwLock<SlotMap>,
    /// When the map was last asked for. Held while asking.
    asked_at: Mutex<Instant>,
    ordered: bool,
    /// As recorded in the catalog.
    required: RwLock<RequiredReplicas>,
    /// For counting replicas, which waits for slow ones and so must not hold calls up.
    side_connections: parking_lot::Mutex<HashMap<NodeAddress, NodeClient>>,
}

#[derive(Default)]
struct SlotMap {
    /// By first slot.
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
        let dialer = &router.dialer;
        let checks = router.nodes().into_iter().map(|address| async move {
            let Ok(mut node) = NodeClient::dial(dialer, &address).await else {
                return Ok(false);
            };
            let info = node.info().await.map_err(Error::Unavailable)?;
            (safety::check(&mut node, &info, dialer, false).await).map_err(Error::Unavailable)?;
            (safety::check_replicas(&info, dialer).await).map_err(Error::Unavailable)?;
            Ok(info.is_kvrocks())
        });
        let kvrocks: Result<Vec<bool>> = futures_util::future::try_join_all(checks).await;
        router.ordered = kvrocks?.contains(&true);
        Ok(router)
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
        std::mem::replace(&mut *self.required.write(), required.clone()) != *required
    }

    pub fn primary_of(&self, slot: u16) -> Option<PrimaryNode> {
        Some(self.map.read().owner(slot)?.0.clone())
    }

    /// How many replicas every primary has, in step or not.
    pub async fn fewest_replicas(&self) -> Result<u32> {
        let mut counts = Vec::new();
        for primary in self.primaries() {
            let count = async {
                let mut node = NodeClient::dial(&self.dialer, &primary).await?;
                replication::count_all(&mut node, self.is_cluster()).await
            };
            counts.push(count.await.map_err(Error::Unavailable)?);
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
            let mut open = self.side_connections.lock().remove(address);
            // The store may have closed it while it was idle.
            if let Some(node) = &mut open
                && node.ask::<()>(&redis::cmd("TIME")).await.is_err()
            {
                open = None;
            }
            let mut node = match open {
                Some(node) => node,
                None => NodeClient::dial_for_scripts(&self.dialer, address).await?,
            };
            let count = replication::count(&mut node, write, self.is_cluster()).await?;
            self.side_connections.lock().insert(address.clone(), node);
            Ok(count)
        };
        let count = timeout(2 * replication::IN_STEP, counting).await;
        let silent = |_| Err(format!("the store at {address} did not answer in time"));
        count.unwrap_or_else(silent).map_err(Error::Unavailable)
    }

    /// Whether any key but `except` matches the pattern. Finding none reads every key's name.
    pub async fn has_key_like(&self, pattern: &str, except: &str) -> Result<bool> {
        for primary in self.primaries() {
            let holds = async {
                let mut node = NodeClient::dial(&self.dialer, &primary).await?;
                node.has_key_like(pattern, except).await
            };
            if holds.await.map_err(Error::Unavailable)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Runs the call at most once.
    pub async fn send(&self, call: ScriptCall) -> Result<ScriptReply> {
        let (call, started) = (Arc::new(call), Instant::now());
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

    async fn attempt(&self, call: &Arc<ScriptCall>) -> Result<ScriptReply, Fault> {
        let (reply, outcome) = oneshot::channel();
        let enqueue = |(primary, connection): (&PrimaryNode, &CallQueue)| {
            let job = QueuedCall {
                call: call.clone(),
                required: self.required.read().of(primary),
                sender: tokio::task::try_id(),
                reply,
            };
            connection.send(job).is_ok()
        };
        let queued = self.map.read().owner(call.slot).is_some_and(enqueue);
        if !queued {
            let why = format!("no node of the store serves slot {}", call.slot);
            return Err(Fault::NotRun(why));
        }
        match timeout(2 * self.timeout(), outcome).await {
            Ok(Ok(outcome)) => outcome,
            _ => Err(Fault::Failed("the store did not answer in time".into())),
        }
    }

    /// Callers that arrive while one is asking go on with the map that they have.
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

    /// Asks in random order, so that a node that is cut off with an old map is not always believed.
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
            return Ok(vec![SlotRange {
                slots: 0..=u16::MAX,
                primary: PrimaryNode {
                    address: address.clone(),
                    id: String::new(),
                },
                replicas: Vec::new(),
            }]);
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

    fn install_map(&self, mut ranges: Vec<SlotRange>) {
        ranges.sort_by_key(|range| *range.slots.start());
        let mut map = self.map.write();
        let mut connections = HashMap::new();
        for primary in ranges.iter().map(|range| &range.primary.address) {
            connections.entry(primary.clone()).or_insert_with(|| {
                let spawn = || connection::spawn(self.dialer.clone(), primary.clone());
                map.connections.remove(primary).unwrap_or_else(spawn)
            });
        }
        (self.side_connections.lock()).retain(|address, _| connections.contains_key(address));
        *map = SlotMap {
            ranges,
            connections,
        };
    }

    fn primaries(&self) -> Vec<NodeAddress> {
        self.map.read().connections.keys().cloned().collect()
    }

    fn nodes(&self) -> BTreeSet<NodeAddress> {
        let map = self.map.read();
        let ranges = map.ranges.iter();
        let nodes = ranges.flat_map(|range| range.replicas.iter().chain([&range.primary.address]));
        nodes.cloned().collect()
    }
}

impl SlotMap {
    fn owner(&self, slot: u16) -> Option<(&PrimaryNode, &CallQueue)> {
        let at = (self.ranges).partition_point(|range| *range.slots.end() < slot);
        let range = (self.ranges.get(at)).filter(|range| range.slots.contains(&slot))?;
        Some((
            &range.primary,
            self.connections.get(&range.primary.address)?,
        ))
    }
}
