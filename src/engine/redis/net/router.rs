//! Which node owns which slot, and sending a call again when that changes.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::RwLock;
use tokio::sync::{Mutex, oneshot};
use tokio::time::{sleep, timeout};

use super::address::{NodeAddress, StoreUrl};
use super::connection::{self, Fault, Job, Queue};
use super::node::{Dialer, Node, SlotRange};
use super::{ScriptCall, ScriptReply, safety};
use crate::engine::redis::RedisOptions;
use crate::{Error, Result};

const RETRY_PAUSE: Duration = Duration::from_millis(50);

pub struct Router {
    dialer: Arc<Dialer>,
    map: RwLock<Map>,
    /// When the map was last asked for. Held while asking.
    asked_at: Mutex<Instant>,
    ordered: bool,
}

#[derive(Default)]
struct Map {
    /// By first slot.
    shards: Vec<SlotRange>,
    connections: HashMap<NodeAddress, Queue>,
}

impl Router {
    /// Fails unless every node that can be reached is safe to use. The others are checked when a
    /// call first goes to them.
    pub async fn connect(
        url: &str,
        options: &RedisOptions,
        scripts: Vec<&'static str>,
    ) -> Result<Self> {
        let mut router = Self {
            dialer: Arc::new(Dialer {
                url: StoreUrl::parse(url)?,
                timeout: options.timeout,
                assume_durable: options.assume_durable,
                scripts,
            }),
            map: RwLock::default(),
            asked_at: Mutex::new(Instant::now()),
            ordered: false,
        };
        router.discover().await.map_err(Error::Unavailable)?;
        let dialer = &router.dialer;
        let checks = router.nodes().into_iter().map(|address| async move {
            let Ok(mut node) = Node::dial(dialer, &address).await else {
                return Ok(false);
            };
            let info = node.info().await.map_err(Error::Unavailable)?;
            (safety::check(&mut node, &info, dialer).await).map_err(Error::Unavailable)?;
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

    /// How many replicas each primary has, counting those that are still syncing.
    pub async fn replica_counts(&self) -> Result<Vec<u32>> {
        let count = async |address: NodeAddress| {
            let mut node = Node::dial(&self.dialer, &address).await?;
            let info = node.info().await?;
            let connected = info.get("connected_slaves").and_then(|n| n.parse().ok());
            let mut listed = 0;
            if self.is_cluster() {
                let nodes: String = node.ask(redis::cmd("CLUSTER").arg("NODES")).await?;
                let myself = nodes.lines().find(|line| line.contains("myself"));
                let id = myself.and_then(|line| line.split(' ').next());
                let follows_me = |line: &&str| id.is_some() && line.split(' ').nth(3) == id;
                listed = nodes.lines().filter(follows_me).count() as u32;
            }
            Ok::<_, String>(connected.unwrap_or(0).max(listed))
        };
        let mut counts = Vec::new();
        for primary in self.primaries() {
            counts.push(count(primary).await.map_err(Error::Unavailable)?);
        }
        Ok(counts)
    }

    /// A primary with a key that matches the pattern. Finding none reads every key's name.
    pub async fn holder_of(&self, pattern: &str) -> Result<Option<NodeAddress>> {
        for primary in self.primaries() {
            let holds = async {
                let mut node = Node::dial(&self.dialer, &primary).await?;
                node.has_key_like(pattern).await
            };
            if holds.await.map_err(Error::Unavailable)? {
                return Ok(Some(primary));
            }
        }
        Ok(None)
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
        let job = Job {
            call: call.clone(),
            reply,
        };
        let queued = (self.map.read().connection(call.slot))
            .is_some_and(|connection| connection.send(job).is_ok());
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
                Ok(shards) => {
                    self.adopt(shards);
                    return Ok(());
                }
                Err(why) => failure = why,
            }
        }
        Err(failure)
    }

    async fn ask_for_map(&self, address: &NodeAddress) -> Result<Vec<SlotRange>, String> {
        let mut node = Node::dial(&self.dialer, address).await?;
        let info = node.info().await?;
        if !self.is_cluster() {
            return Ok(vec![SlotRange {
                slots: 0..=u16::MAX,
                primary: address.clone(),
                replicas: Vec::new(),
            }]);
        }
        if info.get("cluster_enabled") == Some("0") {
            return Err(format!(
                "the store at {address} is not a cluster: take `+cluster` out of its URL"
            ));
        }
        let shards = node.slots().await?;
        if shards.is_empty() {
            Err(format!("the cluster at {address} has no slots assigned"))
        } else {
            Ok(shards)
        }
    }

    fn adopt(&self, mut shards: Vec<SlotRange>) {
        shards.sort_by_key(|shard| *shard.slots.start());
        let mut map = self.map.write();
        let mut connections = HashMap::new();
        for SlotRange { primary, .. } in &shards {
            connections.entry(primary.clone()).or_insert_with(|| {
                let spawn = || connection::spawn(self.dialer.clone(), primary.clone());
                map.connections.remove(primary).unwrap_or_else(spawn)
            });
        }
        *map = Map {
            shards,
            connections,
        };
    }

    fn primaries(&self) -> Vec<NodeAddress> {
        self.map.read().connections.keys().cloned().collect()
    }

    fn nodes(&self) -> BTreeSet<NodeAddress> {
        let map = self.map.read();
        let shards = map.shards.iter();
        let nodes = shards.flat_map(|shard| shard.replicas.iter().chain([&shard.primary]));
        nodes.cloned().collect()
    }
}

impl Map {
    fn connection(&self, slot: u16) -> Option<&Queue> {
        let at = (self.shards).partition_point(|shard| *shard.slots.end() < slot);
        let shard = (self.shards.get(at)).filter(|shard| shard.slots.contains(&slot))?;
        self.connections.get(&shard.primary)
    }
}
