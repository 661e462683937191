//! The store as the rest of this engine sees it: scripts to call, and the load that is waiting.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{LazyLock, OnceLock};

use redis::{Cmd, FromRedisValue, Value};

use super::codec;
use super::layout::Tag;
use crate::Result;
use crate::engine::RECEIPTS_PER_LEASE;
use crate::engine::redis::net::{Router, ScriptCall, ScriptReply};
use crate::engine::redis::options::RedisOptions;
use crate::model::{LAPSE_REASON, MAX_LAPSES};

/// The most keys in one call, so that no script holds its node for long.
pub const CALL_KEYS: usize = 1000;

#[derive(Clone, Copy)]
pub enum Script {
    Catalog,
    Keyspace,
    Leases,
    Keys,
    Work,
}

macro_rules! script {
    ($($file:literal),*) => {
        concat!(include_str!("lua/prelude.lua"), $(include_str!($file)),*)
    };
}

/// In the order of [`Script`].
static SOURCES: LazyLock<[String; 5]> = LazyLock::new(|| {
    let constants = format!(
        "local MAX_LAPSES, LAPSE_REASON, RECEIPTS_PER_LEASE = \
         {MAX_LAPSES}, '{LAPSE_REASON}', {RECEIPTS_PER_LEASE}\n"
    );
    let scripts = [
        script!("lua/catalog.lua"),
        script!("lua/keyspace.lua"),
        script!("lua/state.lua", "lua/leases.lua"),
        script!("lua/state.lua", "lua/partition.lua", "lua/keys.lua"),
        script!("lua/state.lua", "lua/partition.lua", "lua/work.lua"),
    ];
    scripts.map(|script| constants.clone() + script)
});

static DIGESTS: LazyLock<[String; 5]> = LazyLock::new(|| {
    let digest = |source: &String| redis::Script::new(source).get_hash().to_owned();
    SOURCES.each_ref().map(digest)
});

/// Whether a call waits for the store's replicas.
#[derive(Clone, Copy, PartialEq)]
pub enum Consistency {
    /// State that the store's replicas have too. Anything that a client acts on needs this.
    Replicated,
    /// The primary's state alone: for statistics, and for hints that a later call confirms.
    Primary,
}

pub struct RedisStore {
    pub router: Router,
    /// The id of the catalog that this process serves. Another id means that data was lost.
    pub id: OnceLock<String>,
    /// An operator has put other data in its place, so the loss needs no further mark.
    pub is_replaced: AtomicBool,
    pub queued_calls: AtomicU64,
    pub queued_bytes: AtomicU64,
    next_unique: AtomicU64,
}

impl RedisStore {
    pub async fn connect(url: &str, options: &RedisOptions) -> Result<Self> {
        let start = crate::util::random()?;
        Ok(Self {
            router: Router::connect(url, options, SOURCES.iter().map(String::as_str).collect())
                .await?,
            id: OnceLock::new(),
            is_replaced: AtomicBool::new(false),
            queued_calls: AtomicU64::new(0),
            queued_bytes: AtomicU64::new(0),
            next_unique: AtomicU64::new(start),
        })
    }

    /// A number that no replica has used before, but for a chance of 2^-64.
    pub fn unique(&self) -> u64 {
        self.next_unique.fetch_add(1, Relaxed)
    }

    /// A call of one of a script's operations. `keys` all carry `tag`.
    pub fn call(
        &self,
        script: Script,
        tag: &Tag,
        keys: &[String],
        op: &str,
        consistency: Consistency,
    ) -> ScriptCall {
        let waits = consistency == Consistency::Replicated && self.router.requires_replicas();
        let mut command = Cmd::with_capacity(32, 1024);
        command.arg("EVALSHA").arg(&DIGESTS[script as usize]);
        command.arg(keys.len() + 1).arg(tag.key("beat")).arg(keys);
        command.arg(op).arg(waits);
        ScriptCall {
            slot: tag.slot,
            command,
            waits,
            observer: None,
        }
    }

    pub async fn send(&self, call: ScriptCall) -> Result<ScriptReply> {
        let _calls = GaugeGuard::new(&self.queued_calls, 1);
        let _bytes = GaugeGuard::new(&self.queued_bytes, call.bytes() as u64);
        self.router.send(call).await
    }

    pub async fn ask<T: FromRedisValue>(&self, call: ScriptCall) -> Result<T> {
        parse(self.send(call).await?.value)
    }
}

/// Parses a script's reply. The parser's own error is dropped, because it would quote users' keys.
pub fn parse<T: FromRedisValue>(value: Value) -> Result<T> {
    T::from_redis_value(value).map_err(|_| codec::damaged())
}

/// Adds to a gauge until it is dropped.
struct GaugeGuard<'a>(&'a AtomicU64, u64);

impl<'a> GaugeGuard<'a> {
    fn new(gauge: &'a AtomicU64, amount: u64) -> Self {
        gauge.fetch_add(amount, Relaxed);
        Self(gauge, amount)
    }
}

impl Drop for GaugeGuard<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}
