//! Keeps a set's filter in step with the store, or incomplete.
//!
//! Each write that adds rows to a partition gives its fence a value never used before, and every
//! reply carries the fence as the script found it and as it left it. While each reply begins where
//! the last one ended, this replica has seen every added row. Any other value means a write that it
//! has not seen (another replica's, or its own whose reply was lost) or one undone by a failover,
//! and the filter is dropped before that reply reaches its caller.
//!
//! Removals leave the fence alone: a filter that misses one only says "maybe" too often.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use redis::{FromRedisValue, Value};
use xxhash_rust::xxh3::xxh3_64;

use crate::engine::SetCounters;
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
    fences: Vec<Option<u64>>,
    /// The last write that this replica did not see, until a filter is complete again.
    unseen_write: Option<Instant>,
    swaps: u64,
}

/// What a call may do to a partition's rows.
pub enum Effect {
    None,
    /// The hashes of the keys claimed, in the order sent.
    Claim(Vec<u64>),
    /// How often the filter had been replaced when the call was made.
    Removal(u64),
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

    /// Takes in a reply of a partition. Replies must come in the order in which they were made.
    pub fn observe(&self, partition: usize, effect: &Effect, reply: &Value, confirmed: bool) {
        let fence = |value| u64::from_redis_value_ref(value).ok();
        let mut state = self.state.lock();
        let Some([before, after, result]) = reply.as_sequence() else {
            return self.filter.invalidate();
        };
        let known = std::mem::replace(&mut state.fences[partition], fence(after));
        if known.is_some() && known != fence(before) {
            state.unseen_write = Some(Instant::now());
            return self.filter.invalidate();
        }
        match (effect, result) {
            (Effect::Claim(hashes), Value::BulkString(answers)) => {
                let added = hashes.iter().zip(answers).filter(|(_, a)| **a == b'a');
                let added: Vec<u64> = added.map(|(hash, _)| *hash).collect();
                self.filter.insert(&added);
            }
            // An unconfirmed removal may yet be undone, and a filter swapped in since the call was
            // made may never have held the keys.
            (Effect::Removal(swaps), result) if confirmed && *swaps == state.swaps => {
                let removed = <(u64, Vec<Vec<u8>>)>::from_redis_value_ref(result);
                let keys = removed.map(|(_, keys)| keys).unwrap_or_default();
                self.filter.remove(&self.hashes(&keys));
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

    /// Every fence must have been read before the rebuild began.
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
        xxh3_64(&fences.flat_map(|f| f.to_be_bytes()).collect::<Vec<_>>())
    }
}
