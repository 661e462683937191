//! The store as the rest of this engine sees it: builds script calls, sends them, and counts those
//! that are under way.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use redis::{Cmd, FromRedisValue, Value};

use super::codec;
use super::layout::Tag;
use super::scripts::{self, Script};
use crate::Result;
use crate::engine::redis::net::{Router, ScriptCall, ScriptReply};
use crate::engine::redis::options::RedisOptions;

/// The most keys in one call, so that no script holds its node for long.
pub const CALL_KEYS: usize = 1000;

/// The arguments of an operation that takes none.
pub const NO_ARGUMENTS: Option<u8> = None;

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
    /// The id of the data that this server serves. Another id in the catalog means that the data was
    /// lost.
    pub id: OnceLock<String>,
    /// Whether an operator has put other data in place of the lost data. The store is then not
    /// marked with the loss.
    pub is_replaced: AtomicBool,
    /// The calls that have been sent and not yet answered.
    pub queued_calls: AtomicU64,
    pub queued_bytes: AtomicU64,
    next_unique: AtomicU64,
}

impl RedisStore {
    pub async fn connect(url: &str, options: &RedisOptions) -> Result<Self> {
        let first_unique = crate::util::random()?;
        Ok(Self {
            router: Router::connect(url, options, scripts::sources()).await?,
            id: OnceLock::new(),
            is_replaced: AtomicBool::new(false),
            queued_calls: AtomicU64::new(0),
            queued_bytes: AtomicU64::new(0),
            next_unique: AtomicU64::new(first_unique),
        })
    }

    /// A number that no server has used before, but for a chance of 2^-64.
    pub fn unique(&self) -> u64 {
        self.next_unique.fetch_add(1, Relaxed)
    }

    /// A call of one of a script's operations, as prelude.lua takes it. Add the operation's own
    /// arguments with [`ScriptCall::with`].
    pub fn call(
        &self,
        script: Script,
        tag: &Tag,
        keys: &[String],
        op: &str,
        consistency: Consistency,
    ) -> ScriptCall {
        debug_assert!(
            keys.iter().all(|key| tag.is_on(key)),
            "all keys of a script are in one slot"
        );
        let waits = consistency == Consistency::Replicated && self.router.requires_replicas();
        let mut command = Cmd::with_capacity(32, 1024);
        command.arg("EVALSHA").arg(script.digest());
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
struct GaugeGuard<'a> {
    gauge: &'a AtomicU64,
    amount: u64,
}

impl<'a> GaugeGuard<'a> {
    fn new(gauge: &'a AtomicU64, amount: u64) -> Self {
        gauge.fetch_add(amount, Relaxed);
        Self { gauge, amount }
    }
}

impl Drop for GaugeGuard<'_> {
    fn drop(&mut self) {
        self.gauge.fetch_sub(self.amount, Relaxed);
    }
}
