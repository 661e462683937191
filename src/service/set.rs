//! The operations on one set.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use super::admission::{Budget, LARGE_BODY, Permit, hold};
use super::payloads;
use super::request::{Answer, ByPosition, KeySource, KeysRequest, Limits, Reading};
use super::roles::{Operation, Role};
use crate::engine::{Chunks, Claim, Entry, KeySet, MAX_WORK_BYTES, Params};
use crate::model::{
    KeyBatch, KeyKind, KeyRules, LeaseId, Reclaim, RetryId, SetInfo, UnfinishedKey,
};
use crate::util::{blocking, millis};
use crate::{Error, Result};

const DEFAULT_LEASE_TTL: Duration = Duration::from_secs(30);

/// How many unfinished keys a list has at most, unless its caller says.
const DEFAULT_LIMIT: u64 = 100;

/// What a key costs beside its bytes: its slots in the batch and the engine, and its answer, which
/// at worst is a rejection.
const BYTES_PER_KEY: usize = 256;

/// Any key may bring a payload with it, so a lookup asks the engine for this many at a time.
const LOOKUP_STEP: usize = 128;

pub struct SetService<'a> {
    pub(super) set: Arc<dyn KeySet>,
    pub(super) role: Role,
    pub(super) limits: &'a Limits,
    pub(super) budget: &'a Budget,
}

impl SetService<'_> {
    /// Whether each key is new. A retry under the same `idempotency_key` gets the same answer.
    pub async fn claim<S: KeySource>(
        &self,
        source: S,
        idempotency_key: Option<&[u8]>,
    ) -> Result<Answer<ByPosition<bool>>, S::Error> {
        let (answer, new) = self
            .claim_as(b"check-and-add", source, idempotency_key)
            .await?;
        let by_position = Vec::from_iter(answer.keys.new_at_first_position(|index| new[index]));
        Ok(answer.with(by_position))
    }

    /// The same claim, answered with the number of new keys.
    pub async fn add<S: KeySource>(
        &self,
        source: S,
        idempotency_key: Option<&[u8]>,
    ) -> Result<Answer<u64>, S::Error> {
        let (answer, new) = self.claim_as(b"add", source, idempotency_key).await?;
        Ok(answer.with(count(&new) as u64))
    }

    /// Returns the admitted keys, and whether each distinct one is new. `name` goes into the retry
    /// id, which is stored.
    async fn claim_as<S: KeySource>(
        &self,
        name: &[u8],
        source: S,
        idempotency_key: Option<&[u8]>,
    ) -> Result<(Answer<()>, Vec<bool>), S::Error> {
        let (answer, request) = self.admit(Operation::Claim, source).await?;
        let keys = &answer.keys;
        let lease: Option<LeaseId> = request.lease.as_deref().map(str::parse).transpose()?;
        let payloads = request.payloads.unwrap_or_default();

        let retry_id = idempotency_key.map(|idempotency_key| {
            let digest = keys.digest().to_le_bytes();
            let lease = lease.map_or(0, |id| id.0.get()).to_le_bytes();
            let ttl = request.ttl.map_or(0, millis).to_le_bytes();
            let payloads =
                (payloads.iter()).map(|json| json.as_deref().unwrap_or("null").as_bytes());
            let parts = [idempotency_key, name, &digest, &lease, &ttl];
            RetryId::of(parts.into_iter().chain(payloads))
        });
        // A repeated key keeps the payload of its first position.
        let payloads = (payloads.into_iter().zip(keys.places()))
            .filter_map(|(payload, place)| matches!(place, Some((_, true))).then_some(payload));
        let claim = Claim {
            retry_id,
            ttl: request.ttl,
            lease,
            payloads: payloads.collect(),
        };

        let new = self.set.claim(keys.clone(), claim).await?;
        let valid = keys.positions() - keys.rejected().len();
        self.set.counters().claimed(valid, count(&new));
        Ok((answer, new))
    }

    /// Whether each key is stored. Exact.
    pub async fn check<S: KeySource>(
        &self,
        source: S,
    ) -> Result<Answer<ByPosition<bool>>, S::Error> {
        let (answer, _) = self.admit(Operation::Check, source).await?;
        let present = self.set.check(answer.keys.clone()).await?;
        Ok(answer.by_position(&present))
    }

    /// The filter's answer alone: `false` is certain.
    pub async fn maybe<S: KeySource>(
        &self,
        source: S,
    ) -> Result<Answer<ByPosition<bool>>, S::Error> {
        let (answer, _) = self.admit(Operation::Check, source).await?;
        let maybe = self.set.maybe(answer.keys.clone()).await?;
        Ok(answer.by_position(&maybe))
    }

    /// What is stored about each key.
    pub async fn lookup<S: KeySource>(
        &self,
        source: S,
    ) -> Result<Answer<ByPosition<Option<Arc<Entry>>>>, S::Error> {
        let (answer, _) = self.admit(Operation::Lookup, source).await?;
        let keys = &answer.keys;
        let mut repeats = vec![0; keys.len()];
        keys.places()
            .flatten()
            .for_each(|(index, _)| repeats[index] += 1);

        let (mut entries, mut payload_bytes) = (Vec::with_capacity(keys.len()), 0);
        for start in (0..keys.len()).step_by(LOOKUP_STEP) {
            let step = (start..keys.len())
                .take(LOOKUP_STEP)
                .map(|index| keys.key(index));
            let step = KeyBatch::of_stored(self.set.rules(), step);
            for mut entry in self.set.lookup(Arc::new(step)).await? {
                if let Some(unfinished) = entry.as_mut().and_then(|entry| entry.unfinished.as_mut())
                {
                    unfinished.spelling = None;
                    let length = unfinished.payload.as_deref().map_or(0, str::len);
                    payload_bytes += length * repeats[entries.len()];
                }
                entries.push(entry.map(Arc::new));
            }
            if payload_bytes > MAX_WORK_BYTES {
                Err(Error::TooLarge(format!(
                    "these keys' payloads come to more than {MAX_WORK_BYTES} bytes: look up fewer at once"
                )))?;
            }
        }
        Ok(answer.by_position(&entries))
    }

    /// Forgets the request's keys, or all under its prefix, and counts those that were stored.
    pub async fn remove<S: KeySource>(&self, source: S) -> Result<Answer<u64>, S::Error> {
        let (answer, request) = self.admit(Operation::Remove, source).await?;
        let removed = match &request.prefix {
            Some(prefix) => self.remove_prefix(prefix).await?,
            None => self.set.remove(answer.keys.clone()).await?,
        };
        Ok(answer.with(removed))
    }

    pub async fn remove_prefix(&self, prefix: &str) -> Result<u64> {
        self.role.authorise(Operation::RemovePrefix)?;
        self.set
            .remove_prefix(self.set.rules().prefix(prefix)?)
            .await
    }

    /// Finishes keys, and counts those that were unfinished.
    pub async fn ack<S: KeySource>(&self, source: S) -> Result<Answer<u64>, S::Error> {
        let (answer, _) = self.admit(Operation::UseLease, source).await?;
        let acked = self.set.ack(answer.keys.clone()).await?;
        Ok(answer.with(acked))
    }

    pub async fn open_lease(&self, ttl: Option<Duration>) -> Result<LeaseId> {
        self.role.authorise(Operation::UseLease)?;
        self.set.open_lease(ttl.unwrap_or(DEFAULT_LEASE_TTL)).await
    }

    pub async fn renew_lease(&self, lease: LeaseId) -> Result<Duration> {
        self.role.authorise(Operation::UseLease)?;
        self.set.renew_lease(lease).await
    }

    pub async fn release_lease(&self, lease: LeaseId) -> Result<()> {
        self.role.authorise(Operation::UseLease)?;
        self.set.release_lease(lease).await
    }

    /// Moves keys of lapsed leases to this one. Keep the permit until the list has been sent.
    pub async fn reclaim(
        &self,
        lease: LeaseId,
        limit: Option<NonZeroU64>,
        idempotency_key: Option<&[u8]>,
    ) -> Result<(Vec<UnfinishedKey>, Permit)> {
        let asked = limit.map_or(DEFAULT_LIMIT, NonZeroU64::get);
        let (limit, permit) = self.admit_list(Operation::UseLease, asked).await?;
        let retry_id = idempotency_key.map(|idempotency_key| {
            let (lease, limit) = (lease.0.get().to_le_bytes(), asked.to_le_bytes());
            RetryId::of([idempotency_key, b"reclaim", &lease, &limit])
        });
        let terms = Reclaim {
            lease,
            limit,
            retry_id,
        };
        Ok((self.set.reclaim(terms).await?, permit))
    }

    pub async fn set_aside(
        &self,
        limit: Option<NonZeroU64>,
    ) -> Result<(Vec<UnfinishedKey>, Permit)> {
        let asked = limit.map_or(DEFAULT_LIMIT, NonZeroU64::get);
        let (limit, permit) = self.admit_list(Operation::ListSetAside, asked).await?;
        Ok((self.set.set_aside(limit).await?, permit))
    }

    /// Every live key, in its stored form.
    pub async fn export(&self) -> Result<Chunks<Vec<u8>>> {
        self.role.authorise(Operation::Export)?;
        let permit = self.budget.admit_stream()?;
        Ok(hold(permit, self.set.export().await?))
    }

    pub async fn rebuild(&self) -> Result<()> {
        self.role.authorise(Operation::Rebuild)?;
        self.set.rebuild().await
    }

    /// Like `info`, it needs only `ReadSet`, which `Service::set` has checked.
    pub async fn params(&self) -> Result<Params> {
        self.set.params().await
    }

    pub fn info(&self) -> SetInfo {
        self.set.settings().into()
    }

    pub fn key_kind(&self) -> KeyKind {
        self.set.rules().kind
    }

    /// Authorises the caller, reserves the memory that the request will expand to, and reads it.
    /// The keys come back in an answer that has no value yet, beside the rest of the request.
    async fn admit<S: KeySource>(
        &self,
        operation: Operation,
        source: S,
    ) -> Result<(Answer<()>, KeysRequest), S::Error> {
        self.role.authorise(operation)?;
        let (bytes, keys) = source.size();
        let keys = keys.min(self.limits.max_keys);
        // Each byte is in the source, the batch and the write to the store. Escaping can triple a
        // URL, and its spelling is kept too.
        let copies = if self.key_kind() == KeyKind::Url {
            6
        } else {
            3
        };
        let mut cost = copies * bytes + BYTES_PER_KEY * keys;
        if operation == Operation::Lookup {
            cost += (keys * self.limits.max_payload_bytes).min(MAX_WORK_BYTES);
        }
        let permit = self.budget.reserve(cost).await?;

        let (set, limits) = (self.set.clone(), *self.limits);
        let read = move || read(&source, set.rules(), &limits, (bytes, keys));
        let mut request = if bytes <= LARGE_BODY {
            read()?
        } else {
            // The permits bound how many of these run at once.
            blocking(move || Ok(read())).await??
        };
        let answer = Answer {
            value: (),
            keys: Arc::new(std::mem::take(&mut request.keys)),
            single: request.single,
            permit,
        };
        Ok((answer, request))
    }

    /// Caps a list of unfinished keys at what one request may acknowledge, and reserves its memory.
    async fn admit_list(&self, operation: Operation, asked: u64) -> Result<(usize, Permit)> {
        self.role.authorise(operation)?;
        let limit = asked.min(self.limits.max_keys as u64) as usize;
        let each = self.limits.max_key_bytes + self.limits.max_payload_bytes;
        let bytes = limit.saturating_mul(each).min(MAX_WORK_BYTES);
        Ok((limit, self.budget.reserve(bytes).await?))
    }
}

fn read<S: KeySource>(
    source: &S,
    rules: &KeyRules,
    limits: &Limits,
    size: (usize, usize),
) -> Result<KeysRequest, S::Error> {
    let mut reading = Reading {
        rules,
        limits,
        size,
        refusals: &[],
    };
    let mut request = source.read(reading)?;
    // A bad payload rejects its key. Payloads may follow the keys, so that takes a second reading.
    let refusals = payloads::refusals(&request, limits.max_payload_bytes)?;
    if !refusals.is_empty() {
        drop(request);
        reading.refusals = &refusals;
        request = source.read(reading)?;
    }
    match request.keys.rejected() {
        [rejected] if request.single => Err(Error::Invalid(rejected.detail.to_string()).into()),
        _ => Ok(request),
    }
}

fn count(flags: &[bool]) -> usize {
    flags.iter().filter(|&&flag| flag).count()
}
