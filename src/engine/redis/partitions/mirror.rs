//! Keeps a set's filter in step with the store, or incomplete.
//!
//! Each partition has a *fence*: a number that every write that adds rows changes to a value never
//! used before. Every reply carries the fence as the script found it and as it left it. While each
//! reply begins where the last one ended, this server has seen every added row. Any other value means
//! a write that it has not seen (another server's, or its own whose reply was lost) or one undone by
//! a failover, and the filter is dropped before that reply reaches its caller.
//!
//! Removals leave the fence alone: a filter that misses one only says "maybe" too often.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use redis::{FromRedisValue, Value};
use xxhash_rust::xxh3::xxh3_64;

use crate::engine::SetCounters;
use crate::engine::redis::store::codec::claimed;
use crate::filter::{LiveFilter, Rebuild};
use crate::model::KeyRules;

pub struct Mirror {
    pub filter: LiveFilter,
    pub rules: KeyRules,
    pub counters: SetCounters,
    /// Held while the filter is changed, so that a fence and its rows are taken in together.
    state: Mutex<MirrorState>,
}

struct MirrorState {
    /// Each partition's fence after its last reply. `None` before the first reply, and after one
    /// whose fence was not a number.
    fences: Vec<Option<u64>>,
    /// When this server last noticed a write that it had not seen. Cleared when a filter is complete
    /// again.
    unseen_write: Option<Instant>,
    /// How often a new filter has replaced the old one.
    swaps: u64,
}

/// What a call may do to a partition's rows.
pub enum Effect {
    None,
    Claim {
        /// The hashes of the keys, in the order sent.
        hashes: Vec<u64>,
    },
    Removal {
        /// [`Mirror::swaps`] when the call was made.
        swaps: u64,
    },
}

impl Mirror {
    pub fn new(filter: LiveFilter, rules: KeyRules, partitions: usize) -> Self {
        Self {
            filter,
            rules,
            counters: SetCounters::default(),
            state: Mutex::new(MirrorState {
                fences: vec![None; partitions],
                unseen_write: None,
                swaps: 0,
            }),
        }
    }

    /// Updates the filter from a partition's reply. A partition's replies must come in the order in
    /// which the store made them. `confirmed` says whether the store's replicas have the call.
    pub fn observe(&self, partition: usize, effect: &Effect, reply: &Value, confirmed: bool) {
        let fence = |value| u64::from_redis_value_ref(value).ok();
        let mut state = self.state.lock();
        let Some([before, after, result]) = reply.as_sequence() else {
            // The set is deleted, or the partition has lost data.
            self.filter.invalidate();
            return;
        };

        let known = std::mem::replace(&mut state.fences[partition], fence(after));
        if known.is_some() && known != fence(before) {
            state.unseen_write = Some(Instant::now());
            self.filter.invalidate();
            return;
        }

        match (effect, result) {
            (Effect::Claim { hashes }, Value::BulkString(answers))
                if answers.len() == hashes.len() =>
            {
                let mut added = Vec::new();
                for (&hash, &answer) in hashes.iter().zip(answers) {
                    if answer == claimed::ADDED {
                        added.push(hash);
                    }
                }
                self.filter.insert(&added);
            }
            // The reply does not tell which keys were added.
            (Effect::Claim { .. }, _) => self.filter.invalidate(),
            // An unconfirmed removal may yet be undone, and a filter swapped in since the call was
            // made may never have held the keys.
            (Effect::Removal { swaps }, result) if confirmed && *swaps == state.swaps => {
                let (_live, removed_keys) =
                    <(u64, Vec<Vec<u8>>)>::from_redis_value_ref(result).unwrap_or_default();
                self.filter.remove(&self.hashes(&removed_keys));
            }
            _ => {}
        }
    }

    pub fn hashes(&self, keys: &[Vec<u8>]) -> Vec<u64> {
        keys.iter().map(|key| self.rules.hash(key)).collect()
    }

    pub fn swaps(&self) -> u64 {
        self.state.lock().swaps
    }

    /// Swaps the rebuilt filter in, and returns false if it was invalidated meanwhile. Every fence
    /// must have been read before the rebuild began. That is not asserted, because a damaged reply
    /// can erase a fence.
    pub fn finish(&self, rebuild: Rebuild) -> bool {
        let mut state = self.state.lock();
        let finished = self.filter.finish_rebuild(rebuild);
        if finished {
            state.swaps += 1;
            state.unseen_write = None;
            self.counters.filter_replaced();
        }
        finished
    }

    pub fn unseen_write(&self) -> Option<Instant> {
        self.state.lock().unseen_write
    }

    /// Whether no other writer has shown itself for this long.
    pub fn quiet_for(&self, period: Duration) -> bool {
        self.unseen_write().is_none_or(|at| at.elapsed() >= period)
    }

    /// A hash of the fences, which changes whenever a row is added.
    pub fn nonce(&self) -> u64 {
        let state = self.state.lock();
        let fences = state.fences.iter().flatten();
        let bytes: Vec<u8> = fences.flat_map(|fence| fence.to_be_bytes()).collect();
        xxh3_64(&bytes)
    }
}
