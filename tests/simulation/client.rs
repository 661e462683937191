//! A client with a set of its own. It checks each answer against its model.

use std::collections::BTreeSet;
use std::time::Duration;

use fastrand::Rng;
use firstseen::internals::engine::{Claim, Engine, Entry};
use firstseen::internals::model::{Ending, Failure, Holder, LeaseId, Reclaim, RetryId};
use firstseen::{Error, Result};

use crate::machine::uptime;
use crate::model::{Key, Model, Seen, Work, Write};
use crate::plan::{Action, Habits, Plan, one_in, pick};
use crate::race::Race;
use crate::server::Connection;
use crate::set::{HOSTS, Set};
use crate::stream::{Progress, Stream};

pub struct Client {
    pub set: Set,
    pub model: Model,
    pub rng: Rng,
    plan: Plan,
    next_key: Key,
    /// The last claim, while nothing has changed its keys since.
    last_claim: Option<SentClaim>,
    /// The leases that may be open. The last one is in use.
    leases: Vec<LeaseId>,
    /// The keys that the lease in use is known to hold.
    held: BTreeSet<Key>,
    stream: Option<Stream>,
}

#[derive(Clone)]
struct SentClaim {
    keys: Vec<Key>,
    retry_id: u64,
    version: Option<u8>,
    ttl: Option<Duration>,
    holder: Option<Holder>,
}

impl Client {
    pub fn new(number: usize, plan: Plan, rng: Rng) -> Self {
        Self {
            set: Set::new(format!("set{number}"), plan),
            model: Model::new(plan.clock_jump),
            rng,
            plan,
            next_key: 0,
            last_claim: None,
            leases: Vec::new(),
            held: BTreeSet::new(),
            stream: None,
        }
    }

    pub fn note_start(&mut self) {
        self.model.note_start();
        self.stream = None;
    }

    /// Does one thing, which may fail.
    pub fn step(&mut self, server: &Connection, habits: &Habits, race: &Race) {
        let action = habits.next_action(&mut self.rng);
        let outcome = self.act(server, action, habits, race);
        tell!("{} {action:?}: {outcome:?}", self.set.name);
        self.model.give_up();
        match outcome {
            Err(Error::UnknownSet(_)) => _ = self.set.put(server, self.plan.filter),
            Err(Error::LeaseLapsed) => self.forget_lease(),
            Ok(()) | Err(Error::Unavailable(_) | Error::Damaged { .. }) => {}
            Err(other) => panic!("{other}"),
        }
        std::thread::sleep(habits.longest_pause.mul_f32(self.rng.f32()));
    }

    fn act(
        &mut self,
        server: &Connection,
        action: Action,
        habits: &Habits,
        race: &Race,
    ) -> Result<()> {
        let keys = self.some_keys();
        match action {
            Action::Claim => self.claim_new(server, None, habits.ttl),
            Action::Queue => {
                let mut holder = Holder::Queue(0);
                if one_in(&mut self.rng, 8) {
                    holder = Holder::Lease(self.lease(server)?);
                }
                self.claim_new(server, Some(holder), habits.ttl)
            }
            Action::Retry => match self.last_claim.clone() {
                Some(claim) => self.claim(server, claim, true),
                None => Ok(()),
            },
            Action::Race => race.claim(server, &mut self.rng),
            Action::Read if self.rng.bool() => self.check(server, &keys),
            Action::Read => self.look_up(server, &keys),
            Action::Remove => self.remove(server, &keys),
            Action::RemovePrefix => {
                let host = self.rng.u32(..HOSTS);
                self.remove_host(server, host)
            }
            Action::Reclaim => self.reclaim(server).map(|_| ()),
            Action::Ack => self.ack_held(server),
            Action::Fail => self.fail_held(server),
            Action::Requeue => {
                self.send(Write::Requeue, &keys);
                let count =
                    self.set
                        .call_with_keys(server, &keys, None, |set, keys| async move {
                            set.requeue(keys).await
                        })?;
                self.model.hear_count(Some(count));
                Ok(())
            }
            Action::EndLease => self.end_leases(server),
            Action::Stream => self.read_stream(server),
            Action::ChangeFilter => {
                let filter = pick(&mut self.rng, &["bloom", "counting", "cuckoo"]);
                self.set.put(server, filter)
            }
            Action::DeleteSet => self.delete_set(server),
            Action::Rest => {
                std::thread::sleep(Duration::from_millis(self.rng.u64(..3000)));
                Ok(())
            }
        }
    }

    /// Distinct keys that have been used, most of which may be stored.
    fn some_keys(&mut self) -> Vec<Key> {
        let count = self.rng.usize(1..=self.plan.batch_keys());
        let possible = self.model.possible();
        let mut keys = BTreeSet::from_iter(self.rng.choose_multiple(possible, count));
        keys.insert(self.rng.u32(..=self.next_key));
        Vec::from_iter(keys)
    }

    fn send(&mut self, write: Write, keys: &[Key]) {
        self.last_claim = None;
        self.held.retain(|key| !keys.contains(key));
        self.model.send(write, keys);
    }

    /// Claims keys, most of which have never been used.
    pub fn claim_new(
        &mut self,
        server: &Connection,
        holder: Option<Holder>,
        ttl: Option<Duration>,
    ) -> Result<()> {
        let mut keys = BTreeSet::new();
        if one_in(&mut self.rng, 3) {
            keys.extend(self.some_keys().into_iter().step_by(4));
        }
        let count = self.rng.usize(1..=self.plan.batch_keys()) as Key;
        keys.extend(self.next_key..self.next_key + count);
        self.next_key += count;
        let claim = SentClaim {
            keys: Vec::from_iter(keys),
            retry_id: self.rng.u64(1..),
            version: pick(&mut self.rng, &[None, None, None, Some(1), Some(2)]),
            ttl: ttl.filter(|_| !one_in(&mut self.rng, 8)),
            holder,
        };
        self.claim(server, claim, false)
    }

    fn claim(&mut self, server: &Connection, sent: SentClaim, is_retry: bool) -> Result<()> {
        let SentClaim {
            retry_id,
            version,
            ttl,
            holder,
            ..
        } = sent;
        let seen = Seen {
            work: holder.map_or(Work::Finished, |_| Work::Unfinished),
            version,
            payload: holder.map(|_| retry_id),
        };
        self.send(
            Write::Claim {
                retry_id,
                seen,
                ttl,
            },
            &sent.keys,
        );
        self.last_claim = Some(sent.clone());

        let payload = format!("[{retry_id},\"{}\"]", "x".repeat(self.plan.payload_bytes));
        let payloads = if holder.is_some() { sent.keys.len() } else { 0 };
        let claim = Claim {
            retry_id: RetryId::from_stored(retry_id),
            ttl,
            holder,
            payloads: vec![Some(payload.into()); payloads],
        };
        let verdicts =
            self.set
                .call_with_keys(server, &sent.keys, version, |set, keys| async move {
                    set.claim(keys, claim).await
                })?;
        self.model.hear_verdicts(&verdicts, is_retry);
        Ok(())
    }

    pub fn check(&mut self, server: &Connection, keys: &[Key]) -> Result<()> {
        let since = uptime();
        let present = self
            .set
            .call_with_keys(server, keys, None, |set, keys| async move {
                set.check(keys).await
            })?;
        for (&key, is_present) in keys.iter().zip(present) {
            let any_state: &dyn Fn(Seen) -> bool = &|_| true;
            self.model
                .hear_read(key, since, is_present.then_some(any_state));
        }
        Ok(())
    }

    pub fn look_up(&mut self, server: &Connection, keys: &[Key]) -> Result<()> {
        let since = uptime();
        for (&key, found) in keys.iter().zip(self.states_of(server, keys)?) {
            match found {
                Some(found) => self
                    .model
                    .hear_read(key, since, Some(&|seen| seen == found)),
                None => self.model.hear_read(key, since, None),
            }
        }
        Ok(())
    }

    fn states_of(&self, server: &Connection, keys: &[Key]) -> Result<Vec<Option<Seen>>> {
        self.set
            .call_with_keys(server, keys, None, |set, keys| async move {
                let entries = set.lookup(keys).await?;
                Ok(Vec::from_iter(
                    entries.into_iter().map(|entry| entry.map(seen_in)),
                ))
            })
    }

    /// Takes in what a repair has made of the keys whose entries were damaged.
    pub fn note_repair(&mut self, server: &Connection, hurt: &[Vec<u8>]) {
        self.last_claim = None;
        self.held.clear();
        let keys = Vec::from_iter(self.set.keys_in(hurt));
        let states = match self.states_of(server, &keys) {
            Err(Error::UnknownSet(_)) => return,
            states => states.unwrap(),
        };
        for (key, found) in keys.into_iter().zip(states) {
            self.model.hear_after_loss(key, found);
        }
    }

    pub fn remove(&mut self, server: &Connection, keys: &[Key]) -> Result<()> {
        self.send(Write::Remove, keys);
        let count = self
            .set
            .call_with_keys(server, keys, None, |set, keys| async move {
                set.remove(keys).await
            })?;
        self.model.hear_count(Some(count));
        Ok(())
    }

    pub fn remove_host(&mut self, server: &Connection, host: Key) -> Result<()> {
        let mut keys = self.model.possible();
        keys.retain(|key| key % HOSTS == host);
        self.send(Write::Remove, &keys);
        let prefix = self.set.prefix(host).into_bytes();
        let count = self
            .set
            .call(server, |set| async move { set.remove_prefix(prefix).await })?;
        self.model.hear_count(Some(count));
        Ok(())
    }

    pub fn delete_set(&mut self, server: &Connection) -> Result<()> {
        self.send(Write::Remove, &self.model.possible());
        let name = self.set.name.clone();
        server.call(|engine| async move { engine.delete_set(&name).await })?;
        self.model.hear_count(None);
        Ok(())
    }

    fn lease(&mut self, server: &Connection) -> Result<LeaseId> {
        if let Some(&lease) = self.leases.last() {
            return Ok(lease);
        }
        let ttl = Duration::from_secs(pick(&mut self.rng, &[3, 100_000]));
        self.open_lease(server, ttl)
    }

    pub fn open_lease(&mut self, server: &Connection, ttl: Duration) -> Result<LeaseId> {
        let lease = self
            .set
            .call(server, move |set| async move { set.open_lease(ttl).await })?;
        self.leases.push(lease);
        Ok(lease)
    }

    fn forget_lease(&mut self) {
        self.leases.pop();
        self.held.clear();
    }

    pub fn end_leases(&mut self, server: &Connection) -> Result<()> {
        while let Some(&lease) = self.leases.last() {
            let ending = pick(&mut self.rng, &[Ending::Released, Ending::Lapsed]);
            self.set.call(server, move |set| async move {
                set.end_lease(lease, ending).await
            })?;
            self.forget_lease();
        }
        Ok(())
    }

    /// Returns how many keys it got. Half of the requests are sent twice.
    pub fn reclaim(&mut self, server: &Connection) -> Result<usize> {
        self.last_claim = None;
        let request = Reclaim {
            lease: self.lease(server)?,
            limit: self.rng.usize(1..=self.plan.batch_keys()),
            retry_id: RetryId::from_stored(self.rng.u64(1..)),
        };
        let since = uptime();
        let send = || {
            self.set
                .call(server, move |set| async move { set.reclaim(request).await })
        };
        let first = send();
        let taken = if self.rng.bool() {
            send()?
        } else {
            first.clone()?
        };
        assert!(
            first.is_err() || first.as_ref() == Ok(&taken),
            "a retry got other keys"
        );

        for taken in &taken {
            let key = self.set.key_in(&taken.key).unwrap();
            assert!(self.held.insert(key), "{key} was handed out twice");
            let found = Seen {
                work: Work::Unfinished,
                version: taken.version.as_deref().map(|text| text.parse().unwrap()),
                payload: taken.payload.as_deref().map(claim_of),
            };
            self.model
                .hear_read(key, since, Some(&|seen| seen == found));
        }
        Ok(taken.len())
    }

    pub fn ack_held(&mut self, server: &Connection) -> Result<()> {
        let keys = Vec::from_iter(self.held.clone());
        self.send(Write::Ack, &keys);
        let count = self
            .set
            .call_with_keys(server, &keys, None, |set, keys| async move {
                set.ack(keys).await
            })?;
        self.model.hear_count(Some(count));
        Ok(())
    }

    fn fail_held(&mut self, server: &Connection) -> Result<()> {
        let lease = self.lease(server)?;
        let keys = Vec::from_iter(self.held.clone());
        let retry_after = pick(&mut self.rng, &[None, Some(0), Some(2)]).map(Duration::from_secs);
        let sets_aside = retry_after.is_none();
        self.send(Write::Fail { sets_aside }, &keys);
        let failure = Failure {
            reason: Some("timeout".into()),
            retry_after,
        };
        let count = self
            .set
            .call_with_keys(server, &keys, None, move |set, keys| async move {
                set.fail(keys, lease, failure).await
            })?;
        self.model.hear_count(Some(count));
        Ok(())
    }

    fn read_stream(&mut self, server: &Connection) -> Result<()> {
        let Some(stream) = self.stream.take() else {
            let is_backup = self.rng.bool();
            self.stream = Some(Stream::begin(server, &self.set, &self.model, is_backup)?);
            return Ok(());
        };
        if let Progress::Reading(stream) = stream.read_chunk(server, &self.set)? {
            self.stream = Some(stream);
        }
        Ok(())
    }

    /// Reads a stream that is under way to its end, unless it has been cut off.
    pub fn finish_stream(&mut self, server: &Connection) {
        while self.stream.is_some() {
            let _ = self.read_stream(server);
        }
    }
}

fn seen_in(entry: Entry) -> Seen {
    let unfinished = entry.unfinished.as_ref();
    Seen {
        work: match unfinished.map(|unfinished| unfinished.holder) {
            None => Work::Finished,
            Some(Holder::SetAside) => Work::SetAside,
            Some(_) => Work::Unfinished,
        },
        version: entry.row.version.map(|text| text.parse().unwrap()),
        payload: unfinished.and_then(|it| it.payload.as_deref().map(claim_of)),
    }
}

/// The retry id of the claim that made a payload.
fn claim_of(payload: &str) -> u64 {
    payload[1..].split_once(',').unwrap().0.parse().unwrap()
}
