//! Claims.

use std::future::ready;
use std::sync::Arc;

use futures_util::future::join_all;

use super::admission::read;
use super::budget::Permit;
use super::cost;
use super::request::{Answer, ByPosition, KeySource, KeysRequest};
use super::roles::Operation;
use super::set::SetService;
use crate::engine::{Claim, Verdict};
use crate::model::{Holder, KeyBatch, LeaseId, RetryId};
use crate::util::millis;
use crate::{Error, Result};

/// The operations' names in a retry id.
const CHECK_AND_ADD: &[u8] = b"check-and-add";
const ADD: &[u8] = b"add";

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
