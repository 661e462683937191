//! One seeded run of an engine against the model: random operations on a set with a tiny filter,
//! between jumps of the clock, failing commits, crashes and restarts, while rebuilds and sweeps go
//! on in the background.
//!
//! `MODEL_SEED` picks the run, and `MODEL_STEPS` its length. A failing test prints both.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use firstseen::internals::engine::{Claim, Engine, Entry, KeySet};
use firstseen::internals::model::{
    Ending, Failure, Holder, KeyKind, LeaseId, Record, RetryId, Row, Unfinished, integer,
};
use firstseen::internals::util::{Millis, millis};
use firstseen::{Error, Result};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::fake_store::FakeDisk;
use super::model::{SetModel, Versions};
use super::rig::{batch, batch_with_versions, collect, eventually, reclaim, settled};
use super::setting;

const KEYS: u64 = 1500;

/// All times are whole ticks. A real store's clock also runs on by itself, but by less than one.
const TICK: Duration = Duration::from_secs(86_400);
const LEASE_TTL: Duration = TICK.saturating_mul(6);

/// An engine under test, with the means to disturb it.
pub trait Subject {
    /// On a shared store a restart leaves the leases' deadlines alone, expired keys count until
    /// they are swept, and a filter is complete only while its server is the sole writer.
    const IS_SHARED: bool;

    fn engine(&self) -> &dyn Engine;

    fn now(&self) -> Millis;

    fn advance(&mut self, by: Duration);

    fn restart(&mut self, clean: bool) -> impl Future<Output = ()>;

    fn fake_disk(&self) -> Option<FakeDisk> {
        None
    }
}

pub fn seed() -> u64 {
    setting("MODEL_SEED", 1) as u64
}

pub async fn run(subject: impl Subject, keys: &str, filter: &str) {
    let steps = setting("MODEL_STEPS", 600);
    println!("MODEL_SEED={} MODEL_STEPS={steps}", seed());
    let mut run = Run {
        started: subject.now(),
        subject,
        model: SetModel::default(),
        rng: fastrand::Rng::with_seed(xxh3_64_with_seed(filter.as_bytes(), seed())),
        settings: format!(r#"{{"keys":"{keys}","filter":"{filter}","capacity":50,"fpr":0.2}}"#),
        claims: Vec::new(),
        leases: Vec::new(),
    };
    run.put(&run.settings).await;
    run.model.pass_time(run.started);
    for step in 1..=steps {
        run.step().await;
        if step % 300 == 0 || step == steps {
            run.compare_everything().await;
        }
    }
}

struct Run<S> {
    subject: S,
    model: SetModel,
    rng: fastrand::Rng,
    started: Millis,
    settings: String,
    /// Earlier claims, for retries.
    claims: Vec<(Vec<u64>, Versions, Claim)>,
    leases: Vec<LeaseId>,
}

impl<S: Subject> Run<S> {
    async fn step(&mut self) {
        let set = self.set().await;
        let count = self.rng.usize(1..40);
        let keys = BTreeSet::from_iter((0..count).map(|_| self.rng.u64(..KEYS)));
        let keys = Vec::from_iter(keys);
        let sent = batch(&*set, &keys);
        match self.rng.u32(..1000) {
            0..250 => {
                let (claim, versions) = (self.new_claim(&keys), self.versions(&keys));
                self.claims
                    .push((keys.clone(), versions.clone(), claim.clone()));
                self.claim(keys, versions, claim).await;
            }
            250..310 if !self.claims.is_empty() => {
                let back = self.rng.usize(..self.claims.len().min(20));
                let (keys, versions, claim) = self.claims[self.claims.len() - 1 - back].clone();
                self.claim(keys, versions, claim).await;
            }
            310..420 => self.compare(&keys).await,
            420..490 => {
                let (removed, sure) = self
                    .insist(async |set| set.remove(sent.clone()).await)
                    .await;
                let expected = self.model.remove(|key| keys.contains(&key));
                assert!(removed.unwrap() == expected || !sure);
            }
            490..505 if set.rules().kind == KeyKind::Bytes => self.remove_prefix().await,
            505..640 => self.report(&*set, keys).await,
            640..720 => {
                self.subject.advance(TICK * self.rng.u32(1..3));
                self.model.pass_time(self.subject.now());
                // Releasing a lease does at once what maintenance would soon do.
                let lease = set.open_lease(LEASE_TTL).await.unwrap();
                set.end_lease(lease, Ending::Released).await.unwrap();
            }
            720..940 => self.lease_step(&*set).await,
            940..960 => set.rebuild().await.unwrap(),
            960..968 => self.put(&self.settings).await,
            968..975 => {
                let kind = self.rng.choice(["bloom", "counting", "cuckoo"]).unwrap();
                self.put(&format!(r#"{{"filter":"{kind}"}}"#)).await;
            }
            975..997 => {
                let clean = self.rng.bool();
                self.restart(clean).await;
            }
            997.. => {
                self.subject.engine().delete_set("set").await.unwrap();
                self.put(&self.settings).await;
                assert!(matches!(set.check(sent).await, Err(Error::UnknownSet(_))));
                self.model = SetModel::default();
                self.model.pass_time(self.subject.now());
            }
            _ => {}
        }
    }

    async fn set(&self) -> Arc<dyn KeySet> {
        self.subject.engine().set("set").await.unwrap()
    }

    async fn put(&self, json: &str) {
        let (engine, change) = (self.subject.engine(), serde_json::from_str(json).unwrap());
        engine.put_set("set", change, true).await.unwrap();
    }

    fn recent_lease(&mut self) -> Option<LeaseId> {
        let recent = &self.leases[self.leases.len().saturating_sub(2)..];
        self.rng.choice(recent).copied()
    }

    fn new_claim(&mut self, keys: &[u64]) -> Claim {
        let holder = match self.rng.u8(..6) {
            0 => Some(Holder::Queue(0)),
            1 | 2 => self.recent_lease().map(Holder::Lease),
            _ => None,
        };
        let payload = |key: &u64| key.is_multiple_of(2).then(|| format!("[{key}]").into());
        Claim {
            retry_id: RetryId::from_stored(self.rng.u64(..)).filter(|_| self.rng.u8(..4) > 0),
            ttl: self.rng.bool().then(|| TICK * self.rng.u32(1..40)),
            payloads: holder.map_or(vec![], |_| keys.iter().map(payload).collect()),
            holder,
        }
    }

    fn versions(&mut self, keys: &[u64]) -> Versions {
        let choices = [None, Some(""), Some("+"), Some("é")];
        let has_versions = self.rng.bool();
        let version = |_| self.rng.choice(choices).unwrap().map(String::from);
        has_versions.then(|| keys.iter().map(version).collect())
    }

    async fn claim(&mut self, keys: Vec<u64>, versions: Versions, claim: Claim) {
        let sent = batch_with_versions(&*self.set().await, &keys, &versions);
        let send = async |set: Arc<dyn KeySet>| set.claim(sent.clone(), claim.clone()).await;
        let (new, sure) = self.insist(send).await;
        if claim
            .lease()
            .is_some_and(|lease| !self.model.leases.contains_key(&lease))
        {
            return assert_eq!(new, Err(Error::LeaseLapsed));
        }
        let expected = self.model.claim(&keys, &versions, &claim);
        // Without a retry id, a client cannot tell that a failed try was the one that got the keys.
        if sure || claim.retry_id.is_some() {
            assert_eq!(new, Ok(expected));
        }
    }

    /// Acknowledges, fails or requeues some keys, beside some that are sure to be unfinished.
    async fn report(&mut self, set: &dyn KeySet, mut keys: Vec<u64>) {
        let lease = self.recent_lease().unwrap_or("1".parse().unwrap());
        let likely =
            (self.model).held_by(|by| by == Holder::Lease(lease) || by == Holder::SetAside);
        // Leaving one key lets a lapse blame it.
        let count = self
            .rng
            .choice([5, likely.len().saturating_sub(1)])
            .unwrap();
        keys.extend(self.rng.choose_multiple(likely, count));
        let keys = Vec::from_iter(BTreeSet::from_iter(keys));
        let operation = self.rng.u8(..6);
        let versions = self.versions(&keys).filter(|_| operation > 0);
        let sent = batch_with_versions(set, &keys, &versions);
        let delays = [
            None,
            Some(Duration::ZERO),
            Some(Duration::ZERO),
            Some(TICK * 2),
        ];
        let failure = Failure {
            reason: self.rng.bool().then(|| "why".into()),
            retry_after: self.rng.choice(delays).unwrap(),
        };
        let send = async |set: Arc<dyn KeySet>| match operation {
            0 => set.requeue(sent.clone()).await,
            1 | 2 => set.ack(sent.clone()).await,
            _ => set.fail(sent.clone(), lease, failure.clone()).await,
        };
        let (count, sure) = self.insist(send).await;
        let expected = match operation {
            0 => self.model.requeue(&keys),
            1 | 2 => self.model.ack(&keys, &versions),
            _ => self.model.fail(&keys, &versions, lease, &failure),
        };
        assert!(count.unwrap() == expected || !sure);
    }

    async fn remove_prefix(&mut self) {
        let prefix = self.rng.u64(10..100).to_string();
        let remove = async |set: Arc<dyn KeySet>| set.remove_prefix(prefix.clone().into()).await;
        let (removed, sure) = self.insist(remove).await;
        let expected = (self.model).remove(|key| key.to_string().starts_with(&prefix));
        assert!(removed.unwrap() == expected || !sure);
    }

    async fn lease_step(&mut self, set: &dyn KeySet) {
        let deadline = self.subject.now() + millis(LEASE_TTL);
        let Some(lease) = self.recent_lease().filter(|_| self.rng.u8(..4) > 0) else {
            let lease = set.open_lease(LEASE_TTL).await.unwrap();
            self.leases.push(lease);
            self.model.leases.insert(lease, deadline);
            return;
        };
        let live = self.model.leases.contains_key(&lease);
        match self.rng.u8(..5) {
            0 => {
                let ending = self
                    .rng
                    .choice([Ending::Released, Ending::Lapsed, Ending::Lapsed]);
                set.end_lease(lease, ending.unwrap()).await.unwrap();
                self.model.end_lease(lease, ending == Some(Ending::Lapsed));
            }
            1 => {
                assert_eq!(set.renew_lease(lease).await.ok(), live.then_some(LEASE_TTL));
                (self.model.leases.entry(lease)).and_modify(|old| *old = deadline);
            }
            _ if live => self.reclaim(lease).await,
            _ => assert_eq!(
                set.reclaim(reclaim(lease, 1, None)).await,
                Err(Error::LeaseLapsed)
            ),
        }
    }

    /// Reclaims in small steps until nothing is left.
    async fn reclaim(&mut self, lease: LeaseId) {
        let kind = self.set().await.rules().kind;
        loop {
            let (limit, retry_id) = (
                self.rng.usize(1..60),
                RetryId::from_stored(self.rng.u64(..)),
            );
            let send =
                async |set: Arc<dyn KeySet>| set.reclaim(reclaim(lease, limit, retry_id)).await;
            let work = self.insist(send).await.0.unwrap();
            assert!(work.len() <= limit);
            let retried = self.insist(send).await.0.unwrap();
            assert_eq!(retried, work, "a retry gets its first answer");
            if work.is_empty() {
                break;
            }
            for work in work {
                let key = number(kind, &work.key);
                let (row, held) = self.model.reclaim(key, lease, retry_id);
                assert_eq!((work.payload, work.attempts), (held.payload, held.attempts));
                assert_eq!(work.version, row.version);
            }
        }
        if !self.model.holds_an_isolated_key(lease) {
            assert_eq!(self.model.available_to(lease), [0; 0], "not handed out");
        }
    }

    /// Sends a write until it is answered. Its first try may meet a failing disk and then a crash.
    /// The flag is false if it did, as the first try may then have taken effect.
    async fn insist<T>(
        &mut self,
        send: impl AsyncFn(Arc<dyn KeySet>) -> Result<T>,
    ) -> (Result<T>, bool) {
        let Some(disk) = self.subject.fake_disk().filter(|_| self.rng.u8(..10) == 0) else {
            return (send(self.set().await).await, true);
        };
        self.end_lapsed_leases().await;
        disk.fail(1.0);
        let answer = send(self.set().await).await;
        let failed = matches!(answer, Err(Error::Unavailable(_)));
        let crash = self.rng.bool() && failed;
        if crash {
            self.restart(false).await;
        }
        disk.fail(0.0);
        if failed {
            return (send(self.set().await).await, !crash);
        }
        (answer, true)
    }

    /// A restart may undo a lapse that nobody has been told of, so this asks about each.
    async fn end_lapsed_leases(&mut self) {
        let set = self.set().await;
        for &lease in self.leases.iter() {
            if !self.model.leases.contains_key(&lease) {
                assert_eq!(set.renew_lease(lease).await, Err(Error::LeaseLapsed));
            }
        }
    }

    async fn restart(&mut self, clean: bool) {
        self.end_lapsed_leases().await;
        self.subject.restart(clean).await;
        if !S::IS_SHARED {
            let deadline = self.subject.now() + millis(LEASE_TTL);
            (self.model.leases.values_mut()).for_each(|old| *old = deadline);
        }
    }

    /// A key as the model has it.
    fn in_ticks(&self, row: Row, mut work: Option<Unfinished>) -> (Row, Option<Unfinished>) {
        let round_down = |time: Millis| time - (time - self.started) % millis(TICK);
        if let Some(work) = &mut work {
            work.turn = if matches!(work.holder, Holder::Delayed | Holder::SetAside) {
                round_down(work.turn)
            } else {
                0
            };
        }
        let row = Row {
            first_seen: round_down(row.first_seen),
            expires_at: row.expires_at.map(round_down),
            changed_at: row.changed_at.map(round_down),
            ..row
        };
        (row, work)
    }

    async fn compare(&self, keys: &[u64]) {
        let set = self.set().await;
        let sent = batch(&*set, keys);
        let expected: Vec<_> = keys.iter().map(|&key| self.model.entry(key)).collect();
        let entries = set.lookup(sent.clone()).await.unwrap();
        for (index, key) in keys.iter().enumerate() {
            let entry = entries[index].clone().map(|entry| {
                let (row, unfinished) = self.in_ticks(entry.row, entry.unfinished);
                Entry {
                    row,
                    unfinished,
                    ..entry
                }
            });
            assert_eq!(entry, expected[index], "key {key}");
        }

        let present: Vec<_> = expected.iter().map(Option::is_some).collect();
        assert_eq!(set.check(sent.clone()).await.unwrap(), present);
        let mut screened = set.maybe(sent).await.unwrap().into_iter().zip(present);
        assert!(screened.all(|(maybe, present)| maybe || !present));

        let count = self.model.keys.len() as u64;
        if S::IS_SHARED {
            let is_swept = async || set.params().await.unwrap().count <= count;
            eventually("expired keys are swept", is_swept).await;
        }
        let (params, expected) = (set.params().await.unwrap(), self.model.lease_stats());
        assert_eq!(params.count, count);
        // The embedded engine counts an expired key as set aside until its sweep.
        let mut leases = params.leases;
        if !S::IS_SHARED {
            leases.set_aside = leases.set_aside.min(expected.set_aside);
        }
        assert_eq!(leases, expected);
    }

    async fn compare_everything(&self) {
        let set = self.set().await;
        let kind = set.rules().kind;
        if !S::IS_SHARED {
            settled(&*set).await;
        }
        self.compare(&Vec::from_iter(0..KEYS)).await;

        let sorted = |keys: Vec<Vec<u8>>| {
            let mut numbers: Vec<_> = keys.iter().map(|key| number(kind, key)).collect();
            numbers.sort_unstable();
            numbers
        };
        let exported = sorted(collect(set.export(Vec::new(), None).await.unwrap()).await);
        assert!(exported.iter().eq(self.model.keys.keys()));
        let scanned = sorted(collect(set.scan(Vec::new())).await);
        assert_eq!(scanned, exported);
        let (mut listed, mut from) = (Vec::new(), Some(Vec::new()));
        while let Some(position) = from {
            let page = set.set_aside(position, 7).await.unwrap();
            listed.extend(page.keys.into_iter().map(|work| work.key));
            from = page.next;
        }
        assert_eq!(
            sorted(listed),
            self.model.held_by(|by| by == Holder::SetAside)
        );

        let mut dumped = BTreeMap::new();
        for record in collect(self.subject.engine().dump().await.unwrap()).await {
            if let Record::Key(key, row, unfinished) = record {
                // A backup keeps what has expired by a clock that is still in doubt.
                let expiry = row.expiry(unfinished.as_ref().map(|it| (it.holder, it.turn)));
                if !S::IS_SHARED && expiry.is_some_and(|time| time <= self.subject.now()) {
                    continue;
                }
                let stored = self.in_ticks(row, unfinished);
                assert_eq!(dumped.insert(number(kind, &key), stored), None);
            }
        }
        assert_eq!(dumped, self.model.keys);
    }
}

fn number(kind: KeyKind, stored: &[u8]) -> u64 {
    match kind {
        KeyKind::Integer => integer::from_stored(stored).unwrap(),
        _ => integer::parse(stored).unwrap(),
    }
}
