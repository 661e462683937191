//! Hands queued keys to a lease.
//!
//! A reclaim spans partitions, so it cannot be one atomic step. It writes the keys that it means to
//! take into its *receipt* first, then takes them, and seals the receipt when it has enough or finds
//! no more. Every step can be repeated, so a retry at any server finishes the same work and gives
//! the same answer.

use std::collections::HashSet;

use futures_util::future::try_join_all;

use super::candidates::{self, Wanted};
use crate::engine::redis::catalog::keyspace::by_index;
use crate::engine::redis::partitions::handle::Partitions;
use crate::engine::redis::store::client::Consistency::Replicated;
use crate::engine::redis::store::codec::{self, Candidate, Described, Receipt};
use crate::model::{LeaseId, Reclaim, RetryId, UnfinishedKey};
use crate::{Error, Result};

/// The loop usually runs twice: once to list candidates, and once to take them and seal the receipt.
pub async fn reclaim(partitions: &Partitions, request: Reclaim) -> Result<Vec<UnfinishedKey>> {
    let reclaimer = Reclaimer::new(partitions, &request);

    // 1. Check the lease, and read the receipt. It is empty unless this is a retry.
    let mut stored = reclaimer.read_receipt().await?;
    loop {
        // 2. Take the keys that the receipt lists. Other workers may have been faster for some.
        let receipt = Receipt::decode(&stored)?;
        let listed = receipt.candidates.len();
        let owned = reclaimer.take(receipt.candidates).await?;
        if receipt.sealed {
            return Ok(owned.answer);
        }

        // 3. Look in the queues for as many keys as are still wanted.
        let more = reclaimer.find_more(&owned, listed).await?;

        // 4. Add them to the receipt, or seal it if there are none. If another try of this request
        //    has changed the receipt meanwhile, go on from that one instead.
        let sealed = more.is_empty();
        let mut candidates = owned.candidates;
        candidates.extend(more);
        let next = Receipt { sealed, candidates }.encode();
        stored = reclaimer.save_receipt(&stored, &next).await?;
        if sealed && stored == next {
            return Ok(owned.answer);
        }
    }
}

/// One try of one reclaim.
struct Reclaimer<'a> {
    partitions: &'a Partitions,
    lease: LeaseId,
    limit: usize,
    /// Names the receipt, and is written to the row of each key that is taken. A request that has no
    /// retry id gets one that is never used again.
    retry_id: RetryId,
    can_be_retried: bool,
}

/// The keys that a reclaim has taken and still owns, in the same order in both lists.
#[derive(Default)]
struct Owned {
    candidates: Vec<Candidate>,
    answer: Vec<UnfinishedKey>,
}

impl<'a> Reclaimer<'a> {
    fn new(partitions: &'a Partitions, request: &Reclaim) -> Self {
        let unique = || RetryId::of([&partitions.context.store.unique().to_be_bytes()[..]]);
        Self {
            partitions,
            lease: request.lease,
            limit: request.limit,
            retry_id: request.retry_id.unwrap_or_else(unique),
            can_be_retried: request.retry_id.is_some(),
        }
    }

    /// Fails with `LeaseLapsed`.
    async fn read_receipt(&self) -> Result<Vec<u8>> {
        self.swap_receipt(b"", b"").await
    }

    /// Like `swap_receipt`, but a request that cannot be retried stores nothing.
    async fn save_receipt(&self, expected: &[u8], replacement: &[u8]) -> Result<Vec<u8>> {
        if !self.can_be_retried {
            return Ok(replacement.to_vec());
        }
        self.swap_receipt(expected, replacement).await
    }

    /// Replaces the receipt if it still is `expected`, and returns it as it is then.
    async fn swap_receipt(&self, expected: &[u8], replacement: &[u8]) -> Result<Vec<u8>> {
        let arguments = (
            self.lease.to_string(),
            self.retry_id.0.get(),
            expected,
            replacement,
        );
        let (is_live, receipt): (bool, Vec<u8>) = self
            .partitions
            .ask_leases("swap_receipt", arguments, Replicated)
            .await?;
        if !is_live {
            return Err(Error::LeaseLapsed);
        }
        Ok(receipt)
    }

    /// Takes the candidates that are still queued. Returns those, and any that this reclaim took
    /// earlier and still owns.
    async fn take(&self, candidates: Vec<Candidate>) -> Result<Owned> {
        let partitions = self.partitions;
        let hash = |candidate: &Candidate| partitions.mirror.rules.hash(&candidate.key);
        let pieces = partitions
            .keyspace
            .split(candidates.iter().map(hash).enumerate());

        let retry_id = codec::retry_id(Some(self.retry_id));
        let key_and_turn = |&index: &usize| {
            let Candidate { key, turn, .. } = &candidates[index];
            (key, turn.map(codec::time).unwrap_or_default())
        };
        let taking = pieces.iter().map(|piece| {
            let pairs: Vec<_> = piece.indexes.iter().map(key_and_turn).collect();
            let arguments = (self.lease.to_string(), &retry_id[..], pairs);
            partitions.ask_work::<Vec<Described>>(piece.partition, "take", arguments, Replicated)
        });
        let replies = try_join_all(taking).await?;

        // Put the replies back in the receipt's order, so that a retry gives the same answer.
        let mut taken = vec![None; candidates.len()];
        for (index, described) in by_index(&pieces, replies)? {
            taken[index] = described.to_unfinished_key(&candidates[index].as_first_sent())?;
        }
        let mut owned = Owned::default();
        for (mut candidate, key) in candidates.into_iter().zip(taken) {
            if let Some(key) = key {
                candidate.turn = None;
                owned.candidates.push(candidate);
                owned.answer.push(key);
            }
        }
        Ok(owned)
    }

    /// Further candidates, up to the request's limits. `listed` is how many the receipt had.
    async fn find_more(&self, owned: &Owned, listed: usize) -> Result<Vec<Candidate>> {
        let most_bytes = self.partitions.context.options.reclaim_bytes();
        let owned_bytes = owned.answer.iter().map(UnfinishedKey::bytes).sum();
        // Both can be over their limit: the last key may pass the bytes, and the receipt comes from
        // the store.
        let wanted = Wanted {
            keys: self.limit.saturating_sub(owned.answer.len()),
            bytes: most_bytes.saturating_sub(owned_bytes),
            is_contended: owned.answer.len() < listed,
        };
        let mut more = candidates::find(self.partitions, self.lease, wanted).await?;

        // A key that moves while the queues are read can be found twice.
        let mut seen: HashSet<_> = owned
            .candidates
            .iter()
            .map(|taken| taken.key.clone())
            .collect();
        more.retain(|candidate| seen.insert(candidate.key.clone()));
        Ok(more)
    }
}
