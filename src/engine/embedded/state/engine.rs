//! What the engine keeps in memory for all of its sets, and how it is read back from the store.
//!
//! Only a committed transaction changes the parts that mirror the store.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::available_parallelism;

use parking_lot::{Mutex, RwLock};
use tokio::sync::Semaphore;

use super::cache::HotCache;
use super::conflicts::ConflictTable;
use super::holders::Holders;
use super::set::SetState;
use super::streams::Streams;
use super::time::Time;
use crate::engine::embedded::schema::{self, Counts, SetId, Space};
use crate::engine::{EngineOptions, MemoryPressure};
use crate::filter::{LiveFilter, MemoryBudget};
use crate::lsm::{Damage, OrderedMap, Snapshot};
use crate::model::SetSettings;
use crate::util::{Millis, Size, parallelism};
use crate::{Error, Result};

/// The most shards that the hot cache has.
const MAX_CACHE_SHARDS: usize = 64;

pub struct EngineState {
    pub store: Box<dyn OrderedMap>,
    pub cache: HotCache,
    pub conflicts: ConflictTable,
    pub sets: RwLock<BTreeMap<String, Arc<SetState>>>,
    /// The memory that all filters share.
    pub budget: Arc<MemoryBudget>,
    pub options: EngineOptions,
    /// At least this many more leases fit in memory.
    pub lease_quota: Mutex<u64>,
    /// A permit for each thread that large checks may use, between them, beyond one each.
    pub read_permits: Arc<Semaphore>,
    pub time: Time,
    /// Whether a set has been swept or deleted since the store was told what is garbage.
    pub has_new_garbage: AtomicBool,
    pub streams: Streams,
    /// The store's damaged blocks, as of the last round of maintenance.
    pub damage: RwLock<Vec<Damage>>,
    pub memory_pressure: OnceLock<MemoryPressure>,
}

impl EngineState {
    /// Reads the sets, but none of their keys: every filter starts incomplete.
    pub fn open(store: Box<dyn OrderedMap>, options: EngineOptions) -> Result<Self> {
        let snapshot = store.snapshot();
        let budget = MemoryBudget::new(options.total_filter_memory);
        let sets = read_sets(&*snapshot, &budget)?;
        let counts = sets.values().map(|set| set.counts());
        let time = Time::start(options.clock.clone(), &*snapshot, counts)?;
        let cache = new_cache(options.cache_memory)?;
        let engine = Self {
            cache,
            conflicts: ConflictTable::new(),
            sets: RwLock::new(sets),
            time,
            lease_quota: Mutex::new(0),
            read_permits: Arc::new(Semaphore::new(read_threads(&options) - 1)),
            has_new_garbage: true.into(),
            streams: Streams::default(),
            damage: RwLock::default(),
            memory_pressure: OnceLock::new(),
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

    /// Whether a request is waiting for memory that others hold.
    pub fn is_memory_wanted(&self) -> bool {
        self.memory_pressure.get().is_some_and(|ask| ask())
    }

    /// Whether maintenance will soon give the store more to drop.
    pub fn has_untold_garbage(&self) -> bool {
        let trusted = self.time.trusted();
        // A damaged block may hold up the count of expired rows until a repair.
        let is_sound = self.damage.read().is_empty();
        let has_expired_rows = |set: &Arc<SetState>| {
            let counts = set.counts();
            counts.expired > 0 || (is_sound && counts.may_have_due(trusted))
        };
        self.sets.read().values().any(has_expired_rows)
            || self.has_new_garbage.load(Ordering::SeqCst)
    }

    pub fn find_set(&self, name: &str) -> Result<Arc<SetState>> {
        let set = self.sets.read().get(name).cloned();
        set.ok_or_else(|| Error::UnknownSet(name.into()))
    }

    pub fn all_sets(&self) -> Vec<Arc<SetState>> {
        self.sets.read().values().cloned().collect()
    }
}

/// The sets by name, with their counts but not yet their holders.
fn read_sets(
    snapshot: &dyn Snapshot,
    budget: &Arc<MemoryBudget>,
) -> Result<BTreeMap<String, Arc<SetState>>> {
    let mut sets = BTreeMap::new();
    for pair in snapshot.scan(&[Space::Settings as u8]) {
        let (key, value) = pair?;
        let settings = decode_settings(&value)?;
        let filter = LiveFilter::incomplete(settings.filter_spec(), settings.rules.seed, budget);
        let set = SetState::new(schema::set_of(&key)?, settings, filter);
        sets.insert(set.settings().name, Arc::new(set));
    }
    for set in sets.values() {
        *set.counts.lock() = read_counts(snapshot, set.id)?;
    }
    Ok(sets)
}

fn new_cache(bytes: u64) -> Result<HotCache> {
    let shards = parallelism().pow(2).min(MAX_CACHE_SHARDS);
    HotCache::new(bytes, shards).map_err(|_| {
        let size = Size(bytes);
        Error::Invalid(format!(
            "the system has no room for a `cache_memory` of {size}: lower it"
        ))
    })
}

/// The most threads that one check reads on: one for each core, as far as the memory allows.
fn read_threads(options: &EngineOptions) -> usize {
    let cores = available_parallelism().map_or(1, usize::from);
    // Background work gets half of the cores, or fewer if the memory is small.
    cores.min(2 * options.background_threads())
}

pub fn decode_settings(value: &[u8]) -> Result<SetSettings> {
    serde_json::from_slice(value).map_err(|_| schema::malformed())
}

pub fn read_counts(snapshot: &dyn Snapshot, set: SetId) -> Result<Counts> {
    match snapshot.get(&Space::Counts.prefix(set))? {
        Some(value) => Counts::decode(&value),
        None => Ok(Counts::default()),
    }
}
