//! Claims: requests that add keys to a set and learn which of them were new.
//!
//! Start at `SetService::admit_and_claim`, which has every step of a claim.

use futures_util::future::join_all;

use super::budget::Permit;
use super::request::{Answer, ByPosition, KeySource, KeysRequest};
use super::roles::Operation;
use super::set::SetService;
use crate::engine::{Claim, Verdict};
use crate::model::{Holder, KeyBatch, LeaseId, RetryId, RetryIdHasher};
use crate::util::millis;
use crate::{Error, Result};

/// The operations' names in a retry id.
const CHECK_AND_ADD: &[u8] = b"check-and-add";
const ADD: &[u8] = b"add";

impl SetService<'_> {
    /// Runs one claim. Returns an answer that has no value yet, and a verdict for each distinct
    /// key.
    async fn admit_and_claim<S: KeySource>(
        &self,
        operation_name: &[u8],
        source: S,
        idempotency_key: Option<&[u8]>,
    ) -> Result<(Answer<()>, Vec<Verdict>), S::Error> {
        self.role.authorise(Operation::Claim)?;

        // Reserve the request's memory, then read its keys into a batch. The answer holds both.
        let (answer, request) = self.admit(Operation::Claim, source).await?;

        // The claim carries a retry id, by which a stored key recognises a retry of this request.
        let claim = build_claim(operation_name, &answer.keys, request, idempotency_key)?;

        // The engine decides which keys are new, and returns once they are durable.
        let verdicts = self.set.claim(answer.keys.clone(), claim).await?;

        self.count_claim(&answer.keys, &verdicts);
        Ok((answer, verdicts))
    }

    /// Claims keys, and answers with a verdict for each position. A repeated key is new at its
    /// first position only. A retry under the same `idempotency_key` gets the same answer.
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

    /// Claims keys, and answers with the number of new ones.
    pub async fn add<S: KeySource>(
        &self,
        source: S,
        idempotency_key: Option<&[u8]>,
    ) -> Result<Answer<u64>, S::Error> {
        let (answer, verdicts) = self.admit_and_claim(ADD, source, idempotency_key).await?;
        Ok(answer.with(count_new(&verdicts) as u64))
    }

    /// Runs several claims at once, each given as a source and its idempotency key. Each gets the
    /// retry id that `claim` would give it, so it can be retried alone. The claims race for a
    /// common key as separate requests do.
    ///
    /// The sources are read on this thread, so together they must be no longer than `LARGE_BODY`.
    pub async fn claim_merged<S: KeySource>(
        &self,
        sources: Vec<(S, String)>,
    ) -> Result<(Vec<Answer<ByPosition<Verdict>, ()>>, Permit), S::Error> {
        self.role.authorise(Operation::Claim)?;
        let (requests, permit) = self.admit_merged(&sources).await?;

        // No claim starts until all are read and built, so a mistake in one leaves the set as it
        // was.
        let mut claims = Vec::with_capacity(sources.len());
        for ((_, idempotency_key), mut request) in sources.into_iter().zip(requests) {
            let answer = Answer::take_keys(&mut request, ());
            let idempotency_key = Some(idempotency_key.as_bytes());
            let claim = build_claim(CHECK_AND_ADD, &answer.keys, request, idempotency_key)?;
            claims.push(async move {
                let verdicts = self.set.claim(answer.keys.clone(), claim).await?;
                self.count_claim(&answer.keys, &verdicts);
                Ok(answer.new_at_first_position(&verdicts))
            });
        }

        let answers: Result<Vec<_>> = join_all(claims).await.into_iter().collect();
        Ok((answers?, permit))
    }

    /// Adds a finished claim to the set's traffic counters.
    fn count_claim(&self, keys: &KeyBatch, verdicts: &[Verdict]) {
        let valid_positions = keys.positions() - keys.rejected().len();
        let new_keys = count_new(verdicts);
        self.set.counters().claimed(valid_positions, new_keys);
    }
}

fn count_new(verdicts: &[Verdict]) -> usize {
    verdicts.iter().filter(|verdict| verdict.is_new()).count()
}

/// Turns a request into what the engine is asked. `keys` have been taken out of `request`.
fn build_claim(
    operation_name: &[u8],
    keys: &KeyBatch,
    request: KeysRequest,
    idempotency_key: Option<&[u8]>,
) -> Result<Claim> {
    let holder = match (&request.lease, request.queue) {
        (None, false) => None,
        (None, true) => Some(Holder::Queue(0)),
        (Some(lease), false) => Some(Holder::Lease(lease.parse()?)),
        (Some(_), true) => {
            return Err(Error::Invalid(
                "send `lease` or `queue`, not both: queued keys wait for whichever lease reclaims them"
                    .into(),
            ));
        }
    };
    let lease = holder.and_then(Holder::lease);
    let retry_id = idempotency_key.map(|key| retry_id(key, operation_name, keys, &request, lease));
    Ok(Claim {
        retry_id,
        ttl: request.ttl,
        holder,
        payloads: payloads_by_key(request.payloads.unwrap_or_default(), keys),
    })
}

/// Hashes everything that makes a claim this one. Rows store the id, so the parts and their order
/// must never change.
fn retry_id(
    idempotency_key: &[u8],
    operation_name: &[u8],
    keys: &KeyBatch,
    request: &KeysRequest,
    lease: Option<LeaseId>,
) -> RetryId {
    let mut hasher = RetryIdHasher::default();
    hasher.add(idempotency_key);
    hasher.add(operation_name);
    hasher.add(&keys.digest().to_le_bytes());
    hasher.add(&lease.map_or(0, |id| id.0.get()).to_le_bytes());
    hasher.add(&request.ttl.map_or(0, millis).to_le_bytes());
    for payload in request.payloads.iter().flatten() {
        hasher.add(payload.as_deref().unwrap_or("null").as_bytes());
    }
    if request.queue {
        hasher.add(b"queue");
    }
    if let Some(versions) = keys.versions() {
        hasher.add(&versions.digest().to_le_bytes());
    }
    hasher.finish()
}

/// Narrows a payload for each position to one for each distinct key. A repeated key keeps the
/// payload of its first position.
fn payloads_by_key(by_position: Vec<Option<Box<str>>>, keys: &KeyBatch) -> Vec<Option<Box<str>>> {
    debug_assert!(
        by_position.is_empty() || by_position.len() == keys.positions(),
        "admission refuses a request unless it has a payload for each position, or none"
    );
    by_position
        .into_iter()
        .zip(keys.occurrences())
        .filter(|(_, occurrence)| occurrence.is_some_and(|occurrence| occurrence.is_first))
        .map(|(payload, _)| payload)
        .collect()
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
        build_claim(operation_name, &keys, request, Some(b"request-1")).unwrap()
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

    /// Rows keep these ids. If one changed, a retry that spans an upgrade would be told that its
    /// own keys are duplicates.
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
