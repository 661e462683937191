//! The operations on one set, except those that scan it and those on leases and unfinished keys.

use std::future::ready;
use std::sync::Arc;

use futures_util::future::join_all;

use super::budget::{Budget, LARGE_BODY, Permit};
use super::request::{Answer, BatchSpec, ByPosition, KeySource, KeysRequest, Limits};
use super::roles::{Operation, Role};
use super::{columns, cost};
use crate::engine::{Claim, Entry, KeySet, MAX_WORK_BYTES, Params, Verdict};
use crate::model::{Holder, KeyBatch, KeyKind, KeyRules, LeaseId, RetryId, SetInfo};
use crate::util::{blocking, millis};
use crate::{Error, Result};

/// Any key may bring a payload with it, so a lookup asks the engine for at most this many at a
/// time.
const LOOKUP_STEP: usize = 128;

/// The operations' names in a retry id.
const CHECK_AND_ADD: &[u8] = b"check-and-add";
const ADD: &[u8] = b"add";

pub struct SetService<'a> {
    pub(super) set: Arc<dyn KeySet>,
    pub(super) role: Role,
    pub(super) limits: &'a Limits,
    pub(super) budget: &'a Budget,
}

impl SetService<'_> {
    /// What each key is to this claim. A retry under the same `idempotency_key` gets the same
    /// answer. A repeated key is new at its first position only.
    pub async fn claim<S: KeySource>(
        &self,
        source: S,
        idempotency_key: Option<&[u8]>,
    ) -> Result<Answer<ByPosition<Verdict>>, S::Error> {
        let (answer, verdicts) = self
            .admit_and_claim(CHECK_AND_ADD, source, idempotency_key)
            .await?;
        Ok(answer.new_at_first_position(&verdicts))
    }

    /// Runs several claims at once, each with the retry id that `claim` would give it, so that any
    /// of them can be retried alone. They race for a common key as separate requests do.
    ///
    /// They are read on this thread, so together they must be no longer than `LARGE_BODY`.
    pub async fn claim_merged<S: KeySource>(
        &self,
        sources: Vec<(S, String)>,
    ) -> Result<(Vec<Answer<ByPosition<Verdict>, ()>>, Permit), S::Error> {
        self.role.authorise(Operation::Claim)?;
        // One reservation, since claims that each held a part could wait for each other.
        let room = self.budget.largest() / sources.len().max(1);
        let sizes = Vec::from_iter(sources.iter().map(|(source, _)| self.size(source, room)));
        let each = sources.iter().map(|(source, _)| source);
        let estimate = self.estimate(Operation::Claim, each.zip(sizes.iter().copied()))?;
        // None starts until all have been read, so a mistake in one leaves the set as it was.
        let read_all = || {
            let each = sources.iter().zip(&sizes);
            let each =
                each.map(|((source, _), &size)| read(source, self.set.rules(), self.limits, size));
            ready(each.collect::<Result<Vec<_>, _>>())
        };
        let cost = |one: &KeysRequest| cost::of(Operation::Claim, self.limits, one);
        let cost = |all: &Vec<_>| all.iter().map(cost).sum();
        let (requests, permit) = self.reserve_and_read(estimate, read_all, cost).await?;

        let mut claiming = Vec::with_capacity(sources.len());
        for ((_, idempotency_key), mut request) in sources.into_iter().zip(requests) {
            let answer = Answer::take_keys(&mut request, ());
            let idempotency_key = Some(idempotency_key.as_bytes());
            let claim = terms(CHECK_AND_ADD, &answer.keys, request, idempotency_key)?;
            claiming.push(async move {
                let verdicts = self.run_claim(&answer.keys, claim).await?;
                Ok(answer.new_at_first_position(&verdicts))
            });
        }
        let answers: Result<_> = join_all(claiming).await.into_iter().collect();
        Ok((answers?, permit))
    }

    /// The same claim, answered with the number of new keys.
    pub async fn add<S: KeySource>(
        &self,
        source: S,
        idempotency_key: Option<&[u8]>,
    ) -> Result<Answer<u64>, S::Error> {
        let (answer, new) = self.admit_and_claim(ADD, source, idempotency_key).await?;
        Ok(answer.with(count(&new) as u64))
    }

    /// Returns the admitted keys, and whether each distinct one is new.
    async fn admit_and_claim<S: KeySource>(
        &self,
        name: &[u8],
        source: S,
        idempotency_key: Option<&[u8]>,
    ) -> Result<(Answer<()>, Vec<Verdict>), S::Error> {
        let (answer, request) = self.admit(Operation::Claim, source).await?;
        let claim = terms(name, &answer.keys, request, idempotency_key)?;
        let new = self.run_claim(&answer.keys, claim).await?;
        Ok((answer, new))
    }

    async fn run_claim(&self, keys: &Arc<KeyBatch>, claim: Claim) -> Result<Vec<Verdict>> {
        let new = self.set.claim(keys.clone(), claim).await?;
        let valid = keys.positions() - keys.rejected().len();
        self.set.counters().claimed(valid, count(&new));
        Ok(new)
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
        let step_keys =
            (self.budget.largest() / 2 / self.limits.largest_entry()).clamp(1, LOOKUP_STEP);
        for start in (0..keys.len()).step_by(step_keys) {
            let step = (start..keys.len())
                .take(step_keys)
                .map(|index| keys.key(index));
            let step = KeyBatch::of_stored(self.set.rules(), step);
            for mut entry in self.set.lookup(Arc::new(step)).await? {
                if let Some(unfinished) = entry.as_mut().and_then(|entry| entry.unfinished.as_mut())
                {
                    unfinished.spelling = None;
                    let texts = [&unfinished.payload, &unfinished.reason]
                        .into_iter()
                        .flatten();
                    payload_bytes +=
                        texts.map(|text| text.len()).sum::<usize>() * repeats[entries.len()];
                }
                let version = entry
                    .as_ref()
                    .and_then(|entry| entry.row.version.as_deref());
                payload_bytes += version.map_or(0, str::len) * repeats[entries.len()];
                entries.push(entry.map(Arc::new));
            }
            if payload_bytes > MAX_WORK_BYTES {
                Err(Error::TooLarge(format!(
                    "these keys' payloads, versions and reasons come to more than {MAX_WORK_BYTES} bytes: look up fewer at once"
                )))?;
            }
        }
        Ok(answer.by_position(&entries))
    }

    /// Forgets the request's keys, or all under its prefix, and counts those that were stored.
    pub async fn remove<S: KeySource>(&self, source: S) -> Result<Answer<u64>, S::Error> {
        let (mut answer, request) = self.admit(Operation::Remove, source).await?;
        let removed = match &request.prefix {
            Some(prefix) => {
                // It has room of its own, and a request that needs this whole pool must not wait.
                drop(answer.permit.split(answer.permit.num_permits()));
                self.remove_prefix(prefix).await?
            }
            None => self.set.remove(answer.keys.clone()).await?,
        };
        Ok(answer.with(removed))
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
    pub(super) async fn admit<S: KeySource>(
        &self,
        operation: Operation,
        source: S,
    ) -> Result<(Answer<()>, KeysRequest), S::Error> {
        self.role.authorise(operation)?;
        let size @ (bytes, _) = self.size(&source, self.budget.largest());
        let estimate = self.estimate(operation, [(&source, size)])?;
        let source = Arc::new(source);
        let read_once = || {
            let (source, set, limits) = (source.clone(), self.set.clone(), *self.limits);
            let read = move || read(&*source, set.rules(), &limits, size);
            async move {
                if bytes <= LARGE_BODY {
                    return read();
                }
                // The permits bound how many of these run at once.
                blocking(move || Ok(read())).await?
            }
        };
        let cost = |request: &KeysRequest| cost::of(operation, self.limits, request);
        let (mut request, permit) = self.reserve_and_read(estimate, read_once, cost).await?;
        Ok((Answer::take_keys(&mut request, permit), request))
    }

    /// Reads under a permit for `reserved` bytes, and gets a larger one if the `cost` of what was read
    /// is more. It never waits while it holds memory, so it may have to read again.
    async fn reserve_and_read<T, E: From<Error>, F: Future<Output = Result<T, E>>>(
        &self,
        mut reserved: usize,
        read: impl Fn() -> F,
        cost: impl Fn(&T) -> usize,
    ) -> Result<(T, Permit), E> {
        loop {
            let permit = self.budget.reserve(reserved).await?;
            let request = read().await?;
            let needed = cost(&request);
            if needed <= reserved {
                return Ok((request, permit));
            }
            drop(permit);
            if let Some(permit) = self.budget.try_reserve(needed)? {
                return Ok((request, permit));
            }
            reserved = needed;
        }
    }

    /// A source's bytes, and the most keys that will be read from it. They are counted exactly if a
    /// quick bound would not fit in `room`.
    fn size(&self, source: &impl KeySource, room: usize) -> (usize, usize) {
        let (bytes, keys) = source.size();
        let size = |keys: usize| (bytes, keys.min(self.limits.max_keys));
        let fits = |keys| cost::of_reading(self.key_kind(), size(keys)) <= room;
        if fits(keys) || !fits(0) {
            return size(keys);
        }
        size(source.count())
    }

    /// What to reserve for reading sources of these sizes. A guess at their work refuses none.
    fn estimate<'s, S: KeySource>(
        &self,
        operation: Operation,
        sources: impl IntoIterator<Item = (&'s S, (usize, usize))>,
    ) -> Result<usize> {
        let (kind, mut reading, mut all) = (self.key_kind(), 0, 0);
        for (source, size) in sources {
            reading += cost::of_reading(kind, size);
            all += cost::estimate(operation, kind, self.limits, size, source.extras());
        }
        self.budget.check_fits(reading)?;
        Ok(all.min(self.budget.largest()))
    }
}

/// What a request asks of the engine. `name` goes into the retry id, which is stored.
fn terms(
    name: &[u8],
    keys: &KeyBatch,
    request: KeysRequest,
    idempotency_key: Option<&[u8]>,
) -> Result<Claim> {
    if request.queue && request.lease.is_some() {
        Err(Error::Invalid(
            "send `lease` or `queue`, not both: queued keys wait for whichever lease reclaims them"
                .into(),
        ))?;
    }
    let lease: Option<LeaseId> = request.lease.as_deref().map(str::parse).transpose()?;
    let payloads = request.payloads.unwrap_or_default();

    let retry_id = idempotency_key.map(|idempotency_key| {
        let digest = keys.digest().to_le_bytes();
        let lease = lease.map_or(0, |id| id.0.get()).to_le_bytes();
        let ttl = request.ttl.map_or(0, millis).to_le_bytes();
        let payloads = (payloads.iter()).map(|json| json.as_deref().unwrap_or("null").as_bytes());
        let parts = [idempotency_key, name, &digest, &lease, &ttl];
        let versions = keys.versions().map(|all| all.digest().to_le_bytes());
        let options = [
            request.queue.then_some(&b"queue"[..]),
            versions.as_ref().map(|digest| &digest[..]),
        ];
        RetryId::of(
            parts
                .into_iter()
                .chain(payloads)
                .chain(options.into_iter().flatten()),
        )
    });
    // A repeated key keeps the payload of its first position.
    let payloads = (payloads.into_iter().zip(keys.places()))
        .filter_map(|(payload, place)| matches!(place, Some((_, true))).then_some(payload));
    Ok(Claim {
        retry_id,
        ttl: request.ttl,
        holder: lease
            .map(Holder::Lease)
            .or(request.queue.then_some(Holder::Queue(0))),
        payloads: payloads.collect(),
    })
}

fn read<S: KeySource>(
    source: &S,
    rules: &KeyRules,
    limits: &Limits,
    size: (usize, usize),
) -> Result<KeysRequest, S::Error> {
    let mut spec = BatchSpec {
        rules,
        limits,
        size,
        refusals: &[],
    };
    let mut request = source.read(spec)?;
    // A bad payload or version rejects its key. It may follow the keys, so that takes a second
    // reading.
    let refusals = columns::refusals(&request, limits.max_payload_bytes)?;
    if !refusals.is_empty() {
        drop(request);
        spec.refusals = &refusals;
        request = source.read(spec)?;
    }
    if let Some(versions) = request.versions.take() {
        request.keys.set_versions(versions);
    }
    match request.keys.rejected() {
        [rejected] if request.single => Err(Error::Invalid(rejected.detail.to_string()).into()),
        _ => Ok(request),
    }
}

fn count(verdicts: &[Verdict]) -> usize {
    verdicts.iter().filter(|verdict| verdict.is_new()).count()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::model::{KeyKind, KeyRules, Versions};

    /// Has a repeated key, and an empty one that is rejected.
    const KEYS: [&str; 4] = ["a", "b", "a", ""];

    fn request_of(kind: KeyKind, keys: [&str; 4]) -> KeysRequest {
        let rules = KeyRules {
            kind,
            seed: 7,
            ..KeyRules::default()
        };
        KeysRequest {
            keys: KeyBatch::of(&rules, keys),
            ..KeysRequest::default()
        }
    }

    fn claim_of(operation_name: &[u8], mut request: KeysRequest) -> Claim {
        let keys = std::mem::take(&mut request.keys);
        terms(operation_name, &keys, request, Some(b"request-1")).unwrap()
    }

    fn lease(request: &mut KeysRequest) {
        request.lease = Some("8123456789abcdef".into());
    }

    fn queue(request: &mut KeysRequest) {
        request.queue = true;
    }

    fn ttl(request: &mut KeysRequest) {
        request.ttl = Some(Duration::from_secs(90));
    }

    fn payloads(request: &mut KeysRequest) {
        let payloads = [Some("{\"depth\":1}"), None, Some("2"), Some("3")];
        request.payloads = Some(payloads.map(|json| json.map(Box::from)).into());
    }

    fn versions(request: &mut KeysRequest) {
        let versions = Versions::from_iter([Some("v1"), None, Some(""), Some("v2")]);
        request.keys.set_versions(versions);
    }

    fn one_version(request: &mut KeysRequest) {
        let versions = Versions::repeat(Some("v1"), KEYS.len());
        request.keys.set_versions(versions);
    }

    /// Rows keep these ids. If one changed, a retry that spans an upgrade would be told that its own
    /// keys are duplicates.
    #[test]
    fn retry_ids_are_the_same_in_every_release() {
        let id = |name, request| RetryId::to_stored(claim_of(name, request).retry_id);
        let id_with = |options: &[fn(&mut KeysRequest)]| {
            let mut request = request_of(KeyKind::Bytes, KEYS);
            for option in options {
                option(&mut request);
            }
            id(CHECK_AND_ADD, request)
        };
        let urls = ["http://a.example/", "HTTP://A.example#x", "no url", ""];
        let urls = request_of(KeyKind::Url, urls);
        let integers = request_of(KeyKind::Integer, ["1", "02", "1", "x"]);

        assert_eq!(id_with(&[]), 0x55816c2cdb87547c);
        assert_eq!(
            id(ADD, request_of(KeyKind::Bytes, KEYS)),
            0x0d1db7a17ff5b396
        );
        assert_eq!(id(CHECK_AND_ADD, urls), 0x78475efbc4983960);
        assert_eq!(id(CHECK_AND_ADD, integers), 0x2fc0818aefb93238);
        assert_eq!(id_with(&[lease]), 0x8ec7358bd2201b5e);
        assert_eq!(id_with(&[queue]), 0xe7dcf51ab44c689b);
        assert_eq!(id_with(&[ttl]), 0xa8daf855b6cab357);
        assert_eq!(id_with(&[lease, payloads]), 0xa60ada460a2fb409);
        assert_eq!(id_with(&[queue, payloads]), 0xcf09c9be22c4a299);
        assert_eq!(id_with(&[versions]), 0x3bc177866e3ea4c4);
        assert_eq!(id_with(&[one_version]), 0x5c7e5e38dc8b50cb);
        assert_eq!(
            id_with(&[queue, ttl, payloads, versions]),
            0x334ccb3ab714f79a
        );
    }

    #[test]
    fn a_repeated_key_keeps_the_payload_of_its_first_position() {
        let mut request = request_of(KeyKind::Bytes, KEYS);
        queue(&mut request);
        payloads(&mut request);
        let claim = claim_of(CHECK_AND_ADD, request);
        assert_eq!(claim.payloads, [Some("{\"depth\":1}".into()), None]);
        assert_eq!(claim.holder, Some(Holder::Queue(0)));
    }
}
