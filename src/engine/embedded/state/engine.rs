//! What the embedded engine keeps in memory, and how it is read back from the store.
//!
//! Only a committed transaction changes the parts that mirror the store.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::{Mutex, RwLock};

use super::cache::HotCache;
use super::holders::Holders;
use super::time::Time;
use crate::engine::embedded::schema::{self, Counts, SetId, Space};
use crate::engine::{EngineOptions, SetCounters};
use crate::filter::{LiveFilter, MemoryBudget};
use crate::lsm::{Damage, OrderedMap, Snapshot};
use crate::model::{KeyRules, LeaseId, SetSettings};
use crate::util::{Millis, Size, parallelism, prefetch};
use crate::{Error, Result};

pub struct EngineState {
    pub store: Box<dyn OrderedMap>,
    pub cache: HotCache,
    pub conflicts: ConflictTable,
    pub sets: RwLock<BTreeMap<String, Arc<SetState>>>,
    pub budget: Arc<MemoryBudget>,
    pub options: EngineOptions,
    /// At least this many more leases fit in memory.
    pub lease_quota: Mutex<u64>,
    pub time: Time,
    /// Whether a set has been swept or deleted since the store was told what is garbage.
    pub has_new_garbage: AtomicBool,
    /// The store's damaged blocks, as of the last round of maintenance.
    pub damage: RwLock<Vec<Damage>>,
}

impl EngineState {
    /// Reads the sets, but none of their keys: every filter starts incomplete.
    pub fn open(store: Box<dyn OrderedMap>, options: EngineOptions) -> Result<Self> {
        let snapshot = store.snapshot();
        let budget = MemoryBudget::new(options.total_filter_memory);
        let mut sets = BTreeMap::new();
        for pair in snapshot.scan(&[Space::Settings as u8]) {
            let (key, value) = pair?;
            let settings = decode_settings(&value)?;
            let filter =
                LiveFilter::incomplete(settings.filter_spec(), settings.rules.seed, &budget);
            let set = SetState::new(schema::set_of(&key)?, settings, filter);
            sets.insert(set.settings().name, Arc::new(set));
        }
        for set in sets.values() {
            *set.counts.lock() = read_counts(&*snapshot, set.id)?;
        }
        let counts = sets.values().map(|set| set.counts());
        let time = Time::start(options.clock.clone(), &*snapshot, counts)?;
        let cache =
            HotCache::new(options.cache_memory, parallelism().pow(2).min(64)).map_err(|_| {
                let size = Size(options.cache_memory);
                Error::Invalid(format!(
                    "the system has no room for a `cache_memory` of {size}: lower it"
                ))
            })?;
        let engine = Self {
            cache,
            conflicts: ConflictTable::new(),
            sets: RwLock::new(sets),
            time,
            lease_quota: Mutex::new(0),
            has_new_garbage: true.into(),
            damage: RwLock::default(),
            store,
            budget,
            options,
        };
        for set in engine.all_sets() {
            *set.holders.lock() = Holders::read(&*snapshot, set.id, engine.now())?;
        }
        Ok(engine)
    }

    pub fn now(&self) -> Millis {
        self.time.now()
    }

    pub fn find_set(&self, name: &str) -> Result<Arc<SetState>> {
        let set = self.sets.read().get(name).cloned();
        set.ok_or_else(|| Error::UnknownSet(name.into()))
    }

    pub fn all_sets(&self) -> Vec<Arc<SetState>> {
        self.sets.read().values().cloned().collect()
    }
}

pub fn decode_settings(value: &[u8]) -> Result<SetSettings> {
    serde_json::from_slice(value).map_err(|_| schema::malformed())
}

pub fn read_counts(snapshot: &dyn Snapshot, set: SetId) -> Result<Counts> {
    let value = snapshot.get(&Space::Counts.prefix(set))?;
    value.map_or(Ok(Counts::default()), |value| Counts::decode(&value))
}

/// Tells whether a row may have changed since it was read, without reading it again.
///
/// Transactions are numbered. Each stamps the slot of every key that it writes before the write is
/// visible, and is *settled* once it is visible. So a row read after `settled`
/// returned `n` is current for as long as its stamp is at most `n`.
///
/// A slot keeps its last key's stamp apart from the others'. So a false alarm, which costs the
/// writer a read, mostly takes two other writes to the slot, and is rare with many keys in flight.
pub struct ConflictTable {
    slots: Box<[AtomicU64]>,
    settled: AtomicU64,
}

impl ConflictTable {
    const SLOTS: usize = 1 << 18;

    fn new() -> Self {
        Self {
            slots: (0..Self::SLOTS).map(|_| AtomicU64::new(0)).collect(),
            settled: AtomicU64::new(0),
        }
    }

    pub fn settled(&self) -> u64 {
        self.settled.load(Ordering::Acquire)
    }

    pub fn settle(&self, txn: u64) {
        self.settled.store(txn, Ordering::Release);
    }

    /// No later transaction has written a key with this hash. Other threads ask under the cache's
    /// lock, which a transaction takes after stamping if it replaces a row.
    #[inline]
    pub fn get(&self, hash: u64) -> u64 {
        let (last, others, tag) = self.slot(hash);
        if tag == Self::tag(hash) { last } else { others }
    }

    #[inline]
    pub fn prefetch(&self, hash: u64) {
        prefetch(&self.slots, hash as usize % Self::SLOTS);
    }

    #[inline]
    pub fn set(&self, hash: u64, txn: u64) {
        let (last, others, tag) = self.slot(hash);
        let others = if tag == Self::tag(hash) { others } else { last };
        let bits = txn << 16 | (txn - others).min(255) << 8 | u64::from(Self::tag(hash));
        self.slots[hash as usize % Self::SLOTS].store(bits, Ordering::Relaxed);
    }

    /// The slot's last stamp, a bound on those of keys with other tags, and the last key's tag.
    #[inline]
    fn slot(&self, hash: u64) -> (u64, u64, u8) {
        let bits = self.slots[hash as usize % Self::SLOTS].load(Ordering::Relaxed);
        (bits >> 16, (bits >> 16) - (bits >> 8 & 255), bits as u8)
    }

    #[inline]
    fn tag(hash: u64) -> u8 {
        (hash >> 32) as u8
    }
}

pub struct SetState {
    pub id: SetId,
    pub rules: KeyRules,
    pub settings: RwLock<SetSettings>,
    pub filter: LiveFilter,
    pub counters: SetCounters,
    pub counts: Mutex<Counts>,
    pub holders: Mutex<Holders>,
    /// Held through a reclaim or a refill of the queue.
    pub reclaims: Arc<tokio::sync::Mutex<QueueState>>,
    /// While this is set, no expiry is folded.
    pub is_sweeping: AtomicBool,
    pub deleted: AtomicBool,
}

impl SetState {
    pub fn new(id: SetId, settings: SetSettings, filter: LiveFilter) -> Self {
        Self {
            id,
            rules: settings.rules.clone(),
            settings: RwLock::new(settings),
            filter,
            counters: SetCounters::default(),
            counts: Mutex::default(),
            holders: Mutex::default(),
            reclaims: Arc::default(),
            is_sweeping: AtomicBool::new(false),
            deleted: AtomicBool::new(false),
        }
    }

    pub fn settings(&self) -> SetSettings {
        self.settings.read().clone()
    }

    pub fn counts(&self) -> Counts {
        *self.counts.lock()
    }

    /// A read calls this last, since a deleted set's rows vanish in the background.
    pub fn check_exists(&self) -> Result<()> {
        if self.deleted.load(Ordering::SeqCst) {
            return Err(Error::UnknownSet(self.settings().name));
        }
        Ok(())
    }

    pub fn check_lease(&self, id: LeaseId, now: Millis) -> Result<()> {
        self.check_exists()?;
        let is_live = self.holders.lock().is_live(id, now);
        is_live.then_some(()).ok_or(Error::LeaseLapsed)
    }
}

#[derive(Default)]
pub struct QueueState {
    /// The open leases that have reclaimed.
    pub takers: HashMap<LeaseId, LeaseReceipts>,
}

pub struct LeaseReceipts {
    /// The retry ids of its receipts, oldest first.
    pub receipts: VecDeque<u64>,
    /// The one key that it may hold in isolation.
    pub isolated: Option<Vec<u8>>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stamp_is_never_below_a_keys_last_write() {
        let (conflicts, mut rng) = (ConflictTable::new(), fastrand::Rng::with_seed(2));
        // All in one slot, and two for each tag.
        let hashes = Vec::from_iter((0..8u64).map(|n| n << 31));
        let (mut written, mut txn) = ([0; 8], 0);
        for _ in 0..10_000 {
            let key = rng.usize(..8);
            txn += rng.choice([0, 1, 1, 300]).unwrap();
            conflicts.set(hashes[key], txn);
            written[key] = txn;
            assert_eq!(conflicts.get(hashes[key]), txn);
            assert!((0..8).all(|key| (written[key]..=txn).contains(&conflicts.get(hashes[key]))));
        }
        conflicts.set(hashes[0], txn + 1);
        assert!(conflicts.get(hashes[7]) <= txn);
    }
}
