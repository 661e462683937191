//! Seeded runs of every operation against the oracle, with a tiny filter of each kind, failing
//! commits, crashes and restarts, while rebuilds and sweeps go on in the background.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use firstseen::clock::{Clock, millis};
use firstseen::engine::{Claim, Engine, Entry, Holder, KeySet, LeaseId, Record};
use firstseen::key::{KeyKind, Token, integer};
use firstseen::{Error, Result};

use crate::oracle::Oracle;
use crate::rig::{MAX_ATTEMPTS, Rig, batch, collect, settled};

const KEYS: u64 = 1500;
const LEASE_TTL: Duration = Duration::from_millis(300);

struct Run {
    rig: Rig,
    oracle: Oracle,
    rng: fastrand::Rng,
    settings: String,
    /// Earlier claims, for retries.
    claims: Vec<(Vec<u64>, Claim)>,
    leases: Vec<LeaseId>,
}

async fn run(rig: Rig, seed: u64, keys: &str, filter: &str) {
    let settings = format!(r#"{{"keys":"{keys}","filter":"{filter}","capacity":50,"fpr":0.2}}"#);
    rig.put("set", &settings).await;
    let rng = fastrand::Rng::with_seed(seed);
    let mut run = Run {
        rig,
        oracle: Oracle::default(),
        rng,
        settings,
        claims: vec![],
        leases: vec![],
    };
    for step in 1..=1500 {
        run.step().await;
        if step % 300 == 0 {
            run.compare_everything().await;
        }
    }
}

impl Run {
    async fn step(&mut self) {
        let set = self.rig.set("set").await;
        let count = self.rng.usize(1..40);
        let keys: BTreeSet<u64> = std::iter::repeat_with(|| self.rng.u64(..KEYS))
            .take(count)
            .collect();
        let keys: Vec<u64> = keys.into_iter().collect();
        let sent = batch(&*set, &keys);
        match self.rng.u32(..1000) {
            0..330 => {
                let claim = self.new_claim(&keys);
                self.claims.push((keys.clone(), claim.clone()));
                self.claim(keys, claim).await;
            }
            330..400 if !self.claims.is_empty() => {
                let back = self.rng.usize(..self.claims.len().min(20));
                let (keys, claim) = self.claims[self.claims.len() - 1 - back].clone();
                self.claim(keys, claim).await;
            }
            400..550 => self.compare(&keys).await,
            550..640 => {
                let (removed, sure) = self
                    .insist(async |set| set.remove(sent.clone()).await)
                    .await;
                let expected = self.oracle.remove(|key| keys.contains(&key));
                assert!(removed.unwrap() == expected || !sure);
            }
            640..655 if set.rules().kind == KeyKind::Bytes => {
                let prefix = self.rng.u64(10..100).to_string();
                let remove =
                    async |set: Arc<dyn KeySet>| set.remove_prefix(prefix.clone().into()).await;
                let (removed, sure) = self.insist(remove).await;
                let expected = self
                    .oracle
                    .remove(|key| key.to_string().starts_with(&prefix));
                assert!(removed.unwrap() == expected || !sure);
            }
            655..700 => {
                let (acked, sure) = self.insist(async |set| set.ack(sent.clone()).await).await;
                assert!(acked.unwrap() == self.oracle.ack(&keys) || !sure);
            }
            700..800 => {
                self.rig
                    .clock
                    .advance(Duration::from_millis(self.rng.u64(1..100)));
                self.oracle.pass_time(self.now());
            }
            800..940 => self.lease_step(&*set).await,
            940..960 => set.rebuild().await.unwrap(),
            960..975 => {
                let kind = self.rng.choice(["bloom", "counting", "cuckoo"]).unwrap();
                let change = format!(r#"{{"filter":"{kind}"}}"#);
                self.rig
                    .put(
                        "set",
                        if self.rng.bool() {
                            &change
                        } else {
                            &self.settings
                        },
                    )
                    .await;
            }
            975..997 => {
                let clean = self.rng.bool();
                self.restart(clean).await;
            }
            997.. => {
                self.rig.engine().delete_set("set").await.unwrap();
                self.rig.put("set", &self.settings).await;
                assert!(matches!(set.check(sent).await, Err(Error::UnknownSet(_))));
                self.oracle = Oracle::default();
            }
            _ => {}
        }
    }

    fn now(&self) -> u64 {
        self.rig.clock.now()
    }

    fn some_lease(&mut self) -> Option<LeaseId> {
        self.rng.choice(
            self.leases
                .iter()
                .rev()
                .take(3)
                .copied()
                .collect::<Vec<_>>(),
        )
    }

    fn new_claim(&mut self, keys: &[u64]) -> Claim {
        let lease = self.some_lease().filter(|_| self.rng.u8(..3) == 0);
        let payload = |key: &u64| key.is_multiple_of(2).then(|| format!("[{key}]").into());
        Claim {
            token: Token::from_stored(self.rng.u64(..)).filter(|_| self.rng.u8(..4) > 0),
            ttl: self
                .rng
                .bool()
                .then(|| Duration::from_millis(self.rng.u64(1..2000))),
            payloads: lease.map_or(vec![], |_| keys.iter().map(payload).collect()),
            lease,
        }
    }

    async fn claim(&mut self, keys: Vec<u64>, claim: Claim) {
        let send = async |set: Arc<dyn KeySet>| set.claim(batch(&*set, &keys), claim.clone()).await;
        let (new, sure) = self.insist(send).await;
        if claim
            .lease
            .is_some_and(|lease| !self.oracle.leases.contains_key(&lease))
        {
            return assert_eq!(new, Err(Error::LeaseLapsed));
        }
        let expected = self.oracle.claim(&keys, &claim, self.now());
        // Without a token, a client cannot tell that a failed try was the one that got the keys.
        if sure || claim.token.is_some() {
            assert_eq!(new, Ok(expected));
        }
    }

    async fn lease_step(&mut self, set: &dyn KeySet) {
        let deadline = self.now() + millis(LEASE_TTL);
        let Some(lease) = self.some_lease().filter(|_| self.rng.u8(..4) > 0) else {
            let lease = set.open_lease(LEASE_TTL).await.unwrap();
            self.leases.push(lease);
            self.oracle.leases.insert(lease, deadline);
            return;
        };
        let live = self.oracle.leases.contains_key(&lease);
        match self.rng.u8(..5) {
            0 => {
                set.release_lease(lease).await.unwrap();
                self.oracle.leases.remove(&lease);
            }
            1 => {
                assert_eq!(set.renew_lease(lease).await.ok(), live.then_some(LEASE_TTL));
                self.oracle
                    .leases
                    .entry(lease)
                    .and_modify(|old| *old = deadline);
            }
            _ if live => self.reclaim(lease).await,
            _ => assert_eq!(set.reclaim(lease, 1, None).await, Err(Error::LeaseLapsed)),
        }
    }

    /// Reclaims in small steps until nothing is left.
    async fn reclaim(&mut self, lease: LeaseId) {
        loop {
            let (limit, token) = (self.rng.usize(1..60), Token::from_stored(self.rng.u64(..)));
            let send = async |set: Arc<dyn KeySet>| set.reclaim(lease, limit, token).await;
            let work = self.insist(send).await.0.unwrap();
            assert!(work.len() <= limit);
            assert_eq!(
                self.insist(send).await.0.unwrap(),
                work,
                "a retry gets its first answer"
            );
            if work.is_empty() {
                break;
            }
            for work in work {
                let key = self.number(&work.key).await;
                assert!(self.oracle.is_reclaimable(&self.oracle.keys[&key].1));
                let (row, Some(held)) = self.oracle.keys.get_mut(&key).unwrap() else {
                    panic!()
                };
                (row.token, held.holder, held.attempts) =
                    (token, Holder::Lease(lease), held.attempts + 1);
                assert_eq!(
                    (work.payload, work.attempts),
                    (held.payload.clone(), held.attempts)
                );
                assert!(held.attempts <= MAX_ATTEMPTS);
            }
        }
        for key in self.oracle.reclaimable() {
            let (row, Some(held)) = self.oracle.keys.get_mut(&key).unwrap() else {
                panic!()
            };
            assert_eq!(held.attempts, MAX_ATTEMPTS, "key {key} was not handed out");
            (row.token, held.holder) = (None, Holder::SetAside);
        }
    }

    /// Sends a write until it is answered. Its first try may meet a failing disk, and then a crash;
    /// the flag says that it did not.
    async fn insist<T>(
        &mut self,
        send: impl AsyncFn(Arc<dyn KeySet>) -> Result<T>,
    ) -> (Result<T>, bool) {
        if let Some(disk) = self.rig.disk.clone().filter(|_| self.rng.u8(..10) == 0) {
            self.end_lapsed_leases().await;
            disk.fail(1.0);
            let answer = send(self.rig.set("set").await).await;
            let failed = matches!(answer, Err(Error::Unavailable(_)));
            let crash = failed && self.rng.bool();
            if crash {
                self.restart(false).await;
            }
            disk.fail(0.0);
            return match failed {
                true => (send(self.rig.set("set").await).await, !crash),
                false => (answer, true),
            };
        }
        (send(self.rig.set("set").await).await, true)
    }

    /// A lapse that nobody has been told of may be undone by a restart, so ask about each.
    async fn end_lapsed_leases(&mut self) {
        let set = self.rig.set("set").await;
        for &lease in self
            .leases
            .iter()
            .filter(|id| !self.oracle.leases.contains_key(id))
        {
            assert_eq!(set.renew_lease(lease).await, Err(Error::LeaseLapsed));
        }
    }

    async fn restart(&mut self, clean: bool) {
        self.end_lapsed_leases().await;
        if clean {
            self.rig.restart().await
        } else {
            self.rig.crash()
        }
        let deadline = self.now() + millis(LEASE_TTL);
        self.oracle
            .leases
            .values_mut()
            .for_each(|old| *old = deadline);
    }

    async fn number(&self, stored: &[u8]) -> u64 {
        match self.rig.set("set").await.rules().kind {
            KeyKind::Integer => integer::from_stored(stored).unwrap(),
            _ => integer::parse(stored).unwrap(),
        }
    }

    async fn compare(&self, keys: &[u64]) {
        let set = self.rig.set("set").await;
        let sent = batch(&*set, keys);
        let entry = |key| {
            let (row, unfinished) = self.oracle.keys.get(key)?.clone();
            Some(Entry {
                row,
                reclaimable: self.oracle.is_reclaimable(&unfinished),
                unfinished,
            })
        };
        let entries: Vec<_> = keys.iter().map(entry).collect();
        let present: Vec<_> = entries.iter().map(Option::is_some).collect();
        assert_eq!(set.lookup(sent.clone()).await.unwrap(), entries);
        assert_eq!(set.check(sent.clone()).await.unwrap(), present);
        let maybe = set.maybe(sent).await.unwrap();
        assert!(
            present
                .iter()
                .zip(maybe)
                .all(|(&present, maybe)| maybe || !present)
        );
        let params = set.params().await.unwrap();
        assert_eq!(params.count, self.oracle.keys.len() as u64);
        assert_eq!(params.leases.leases, self.oracle.leases.len() as u64);
    }

    async fn compare_everything(&self) {
        let set = self.rig.set("set").await;
        settled(&*set).await;
        self.compare(&(0..KEYS).collect::<Vec<_>>()).await;
        assert_eq!(
            collect(set.export().await.unwrap()).await.len(),
            self.oracle.keys.len()
        );
        let mut dumped = Oracle::default();
        for record in collect(self.rig.engine().dump().await.unwrap()).await {
            if let Record::Key {
                key,
                row,
                unfinished,
            } = record
            {
                assert!(
                    dumped
                        .keys
                        .insert(self.number(&key).await, (row, unfinished))
                        .is_none()
                );
            }
        }
        assert_eq!(dumped.keys, self.oracle.keys);
        let held = self.oracle.keys.values().filter_map(|key| key.1.as_ref());
        let aside = held.filter(|held| held.holder == Holder::SetAside).count();
        assert_eq!(set.set_aside(usize::MAX).await.unwrap().len(), aside);
    }
}

macro_rules! model_tests {
    ($($name:ident: $seed:literal, $keys:literal, $filter:literal;)*) => {$(
        #[tokio::test]
        async fn $name() {
            run(Rig::on_fake_disk($seed), $seed, $keys, $filter).await;
            run(Rig::on_real_disk(), $seed + 100, $keys, $filter).await;
        }
    )*};
}

model_tests! {
    a_bloom_set_follows_the_model: 1, "bytes", "bloom";
    a_counting_set_follows_the_model: 2, "bytes", "counting";
    a_cuckoo_set_follows_the_model: 3, "bytes", "cuckoo";
    a_bitmap_set_follows_the_model: 4, "integer", "bitmap";
}
