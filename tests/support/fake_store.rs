//! A store in memory that tells written from synced, and fails or stalls on request.

use std::collections::BTreeMap;
use std::sync::Arc;

use firstseen::internals::engine::embedded::schema::{Space, StoredRow};
use firstseen::internals::lsm::{
    Damage, DiskUse, Found, Freeing, Garbage, OpKind, OrderedMap, Purpose, Reach, Scan, Slice,
    Snapshot, WriteBatch,
};
use firstseen::{Error, Result};
use parking_lot::{Condvar, Mutex};

type Map = Arc<BTreeMap<Slice, Slice>>;

#[derive(Clone)]
pub struct FakeDisk(Arc<(Mutex<State>, Condvar)>);

struct State {
    synced: Map,
    commits: u64,
    /// A batch that reached the disk's cache but whose sync failed.
    written: Option<WriteBatch>,
    failure_rate: f64,
    powered: bool,
    stalled: bool,
    waiting: bool,
    garbage: Option<Arc<dyn Garbage>>,
    rng: fastrand::Rng,
}

impl FakeDisk {
    pub fn new(seed: u64) -> Self {
        let state = State {
            synced: Map::default(),
            commits: 0,
            written: None,
            failure_rate: 0.0,
            powered: true,
            stalled: false,
            waiting: false,
            garbage: None,
            rng: fastrand::Rng::with_seed(seed),
        };
        Self(Arc::new((Mutex::new(state), Condvar::new())))
    }

    pub fn fail(&self, rate: f64) {
        self.0.0.lock().failure_rate = rate;
    }

    /// While stalled, a commit is written but waits for its sync.
    pub fn stall(&self, stalled: bool) {
        self.0.0.lock().stalled = stalled;
        self.0.1.notify_all();
    }

    pub fn has_waiting_commit(&self) -> bool {
        self.0.0.lock().waiting
    }

    /// Nothing more is written until `power_on`.
    pub fn power_off(&self) {
        self.0.0.lock().powered = false;
    }

    /// What was written but not synced may or may not have survived.
    pub fn power_on(&self) {
        let state = &mut *self.0.0.lock();
        if let Some(batch) = state.written.take().filter(|_| state.rng.bool()) {
            apply(&mut state.synced, &batch);
            state.commits += 1;
        }
        state.powered = true;
    }
}

fn apply(map: &mut Map, batch: &WriteBatch) {
    let map = Arc::make_mut(map);
    for op in batch.ops() {
        let old = match op.outcome() {
            Some(value) => map.insert(op.key.into(), value.into()),
            None => map.remove(op.key),
        };
        let may_be_swept = |value: &Slice| {
            op.key[0] == Space::Row as u8 && StoredRow::decode(value).unwrap().is_swept(u64::MAX)
        };
        let wrongly_fresh = op.kind == OpKind::Insert && old.is_some_and(|old| !may_be_swept(&old));
        assert!(!wrongly_fresh, "an insert of {:?}, which was there", op.key);
    }
}

impl OrderedMap for FakeDisk {
    fn snapshot(&self) -> Box<dyn Snapshot> {
        Box::new(Frozen(self.0.0.lock().synced.clone()))
    }

    fn commit(&self, batch: &WriteBatch) -> Result<()> {
        let failed = Err(Error::Unavailable("the fake disk failed".into()));
        let mut state = self.0.0.lock();
        if !state.powered {
            return failed;
        }
        state.written = Some(batch.clone());
        state.waiting = true;
        self.0.1.wait_while(&mut state, |state| state.stalled);
        state.waiting = false;
        if state.rng.f64() < state.failure_rate {
            return failed;
        }
        state.written = None;
        apply(&mut state.synced, batch);
        state.commits += 1;
        // Merges drop garbage when they like.
        let State {
            synced,
            garbage,
            rng,
            ..
        } = &mut *state;
        if let Some(garbage) = garbage.as_ref().filter(|_| rng.u8(..8) == 0) {
            Arc::make_mut(synced).retain(|key, value| {
                rng.bool() || !(garbage.covers(key, key) || garbage.has_expired(key, value))
            });
        }
        Ok(())
    }

    fn last_commit(&self) -> u64 {
        self.0.0.lock().commits
    }

    fn bytes_after(&self, _: u64) -> u64 {
        0
    }

    fn maintain(&self) {}

    fn health(&self) -> Result<()> {
        Ok(())
    }

    fn room(&self, _: Purpose) -> u64 {
        u64::MAX
    }

    fn freeing(&self) -> Freeing {
        Freeing::Done
    }

    fn failed_reads(&self) -> u64 {
        0
    }

    fn set_garbage(&self, garbage: Arc<dyn Garbage>) {
        self.0.0.lock().garbage = Some(garbage);
    }

    fn damage(&self) -> Vec<Damage> {
        Vec::new()
    }

    fn dir(&self) -> std::path::PathBuf {
        std::env::temp_dir()
    }

    fn disk_use(&self) -> DiskUse {
        DiskUse::default()
    }

    fn close(&self) {}
}

struct Frozen(Map);

impl Snapshot for Frozen {
    fn get_each(&self, keys: &[&[u8]], reach: Reach, found: Found<'_>) -> Result<Vec<usize>> {
        let mut unread = Vec::new();
        for (index, &key) in keys.iter().enumerate() {
            // Widens the window in which a write can race a screen.
            std::thread::yield_now();
            if reach == Reach::Memory && key.last().is_some_and(|byte| byte % 4 == 0) {
                unread.push(index);
            } else if let Some(value) = self.0.get(key) {
                found(index, value)?;
            }
        }
        Ok(unread)
    }

    fn scan_from(&self, prefix: &[u8], from: &[u8]) -> Scan {
        let pairs = self
            .0
            .range(Slice::from(from)..)
            .take_while(|pair| pair.0.starts_with(prefix));
        Box::new(
            pairs
                .map(|(k, v)| Ok((k.clone(), v.clone())))
                .collect::<Vec<_>>()
                .into_iter(),
        )
    }
}
