//! Leases, and taking over the keys of lapsed ones.
//!
//! A reclaim spans partitions, so it cannot be one atomic step. It writes the keys that it means to
//! take into its receipt first, then takes them, and seals the receipt when it has enough or finds
//! no more. Every step can be repeated, so a retry at any replica finishes the same work and gives
//! the same answer.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::time::Duration;

use futures_util::future::try_join_all;

use super::codec::{self, Candidate, Described, Receipt};
use super::set::RedisSet;
use super::status::Holding;
use super::store::{CALL_KEYS, Consistency};
use crate::engine::MAX_WORK_BYTES;
use crate::model::key::RetryId;
use crate::model::{Holder, LeaseId, Unfinished, Work};
use crate::{Error, Result};

/// With each lease's whole time.
#[derive(Default)]
pub struct LiveLeases(pub HashMap<LeaseId, Duration>);

impl LiveLeases {
    /// The holder must have been read before the leases were, or it may be one that is just opened.
    pub fn has_lapsed(&self, holder: Holder) -> bool {
        matches!(holder, Holder::Lease(lease) if !self.0.contains_key(&lease))
    }
}

impl RedisSet {
    /// Runs an operation of leases.lua that returns a live lease's whole time.
    pub async fn lease_ttl(
        &self,
        op: &str,
        lease: LeaseId,
        consistency: Consistency,
    ) -> Result<Duration> {
        let call = self
            .keyspace
            .leases_call(op, consistency)
            .with(lease.to_string());
        match self.ask_leases(call).await? {
            0 => Err(Error::LeaseLapsed),
            ttl => Ok(Duration::from_millis(ttl)),
        }
    }

    /// Also makes the lapse of all others final.
    pub async fn live_leases(&self, consistency: Consistency) -> Result<LiveLeases> {
        let call = self.keyspace.leases_call("live", consistency);
        let live: HashMap<String, u64> = self.ask_leases(call).await?;
        let lease = |(id, ttl): (String, u64)| {
            let id = id.parse().map_err(|_| codec::damaged())?;
            Ok((id, Duration::from_millis(ttl)))
        };
        let live: Result<_> = live.into_iter().map(lease).collect();
        live.map(LiveLeases)
    }

    pub async fn reclaim_keys(
        &self,
        lease: LeaseId,
        limit: usize,
        retry_id: Option<RetryId>,
    ) -> Result<Vec<Work>> {
        let unique = || RetryId::of([&self.keyspace.store.unique().to_be_bytes()[..]]);
        let owner = retry_id.unwrap_or_else(unique);
        let mut stored = self.swap_receipt(lease, owner, b"", b"").await?;
        loop {
            let receipt = Receipt::decode(&stored)?;
            let (mut candidates, work) = self.take(lease, owner, receipt.candidates).await?;
            if receipt.sealed {
                return Ok(work);
            }
            let bytes: usize = work.iter().map(codec::work_bytes).sum();
            let (keys, bytes) = (
                limit.saturating_sub(work.len()),
                MAX_WORK_BYTES.saturating_sub(bytes),
            );
            let mut more = self.find_lapsed(lease, keys, bytes).await?;
            let taken: HashSet<_> = candidates.iter().map(|taken| &taken.key).collect();
            more.retain(|candidate| !taken.contains(&candidate.key));

            let sealed = more.is_empty();
            candidates.append(&mut more);
            let next = Receipt { sealed, candidates }.encode();
            stored = match retry_id {
                Some(retry_id) => self.swap_receipt(lease, retry_id, &stored, &next).await?,
                None => next.clone(),
            };
            if sealed && stored == next {
                return Ok(work);
            }
        }
    }

    /// Replaces the receipt if it still is `expected`, and returns it as it is then.
    pub async fn swap_receipt(
        &self,
        lease: LeaseId,
        retry_id: RetryId,
        expected: &[u8],
        replacement: &[u8],
    ) -> Result<Vec<u8>> {
        let call = (self
            .keyspace
            .leases_call("swap_receipt", Consistency::Replicated))
        .with((lease.to_string(), retry_id.0.get()))
        .with((expected, replacement));
        let (live, receipt): (bool, Vec<u8>) = self.ask_leases(call).await?;
        live.then_some(receipt).ok_or(Error::LeaseLapsed)
    }

    /// Takes the candidates that nobody else has, and returns all that `owner` now owns.
    async fn take(
        &self,
        lease: LeaseId,
        owner: RetryId,
        candidates: Vec<Candidate>,
    ) -> Result<(Vec<Candidate>, Vec<Work>)> {
        let hashes = candidates.iter().map(|c| self.mirror.rules.hash(&c.key));
        let pieces = self.keyspace.split(hashes.enumerate());
        let taking = pieces.iter().map(|(partition, indexes)| {
            let mut call = (self
                .keyspace
                .keys_call(*partition, "take", Consistency::Replicated))
            .with((lease.to_string(), &codec::retry_id(Some(owner))[..]))
            .with(self.context.options.max_attempts);
            for Candidate { key, from, .. } in indexes.iter().map(|&index| &candidates[index]) {
                call = call.with((key, from.map_or("-".into(), codec::holder)));
            }
            self.ask::<Vec<Described>>(*partition, call)
        });
        let replies = try_join_all(taking).await?;

        let mut entries = vec![None; candidates.len()];
        for ((_, indexes), reply) in pieces.iter().zip(replies) {
            for (&index, (_, row, entry)) in indexes.iter().zip(reply) {
                entries[index] = (!row.is_empty()).then_some(entry);
            }
        }
        let (mut owned, mut work) = (Vec::new(), Vec::new());
        for (mut candidate, entry) in candidates.into_iter().zip(entries) {
            let Some(entry) = entry else { continue };
            // A key that was acknowledged since the first try has no entry any more.
            let unfinished = codec::read_entry(&entry)?;
            work.push(Work {
                key: candidate.as_first_sent(),
                attempts: unfinished.as_ref().map_or(0, |entry| entry.attempts),
                payload: unfinished.and_then(|entry| entry.payload),
            });
            candidate.from = None;
            owned.push(candidate);
        }
        Ok((owned, work))
    }

    /// Up to `keys` keys of lapsed leases, stopping once they pass `bytes`.
    async fn find_lapsed(
        &self,
        taker: LeaseId,
        keys: usize,
        bytes: usize,
    ) -> Result<Vec<Candidate>> {
        if keys == 0 || bytes == 0 {
            return Ok(Vec::new());
        }
        let set_status = self.set_status().await?;
        let live = self.live_leases(Consistency::Replicated).await?;
        if live.has_lapsed(Holder::Lease(taker)) {
            return Err(Error::LeaseLapsed);
        }
        let mut lapsed: Vec<_> = (set_status.holdings())
            .filter(|holding| live.has_lapsed(holding.holder))
            .collect();
        fastrand::shuffle(&mut lapsed);
        let mut wanted = keys.min(CALL_KEYS);
        let quotas = lapsed.into_iter().map_while(|holding| {
            let count = wanted.min(holding.keys as usize);
            wanted -= count;
            (count > 0).then_some((holding, count))
        });
        let quotas: Vec<_> = quotas.collect();
        let share = bytes / quotas.len().max(1);
        let reading = (quotas.iter()).map(|&(holding, count)| self.sample(holding, count, share));

        let (mut found, mut size) = (Vec::new(), 0);
        for (key, _, entry) in try_join_all(reading).await?.into_iter().flatten() {
            if size >= bytes {
                break;
            }
            let entry = codec::read_entry(&entry)?.ok_or_else(codec::damaged)?;
            size += codec::work_bytes(&work(&key, entry.clone()));
            found.push(Candidate {
                from: Some(entry.holder),
                key,
                spelling: entry.spelling,
            });
        }
        Ok(found)
    }

    /// A holder's keys from a random place, so that workers who reclaim at once seldom go for the
    /// same ones. The store walks past the keys that it skips, so the place is near the start.
    async fn sample(&self, holding: Holding, count: usize, bytes: usize) -> Result<Vec<Described>> {
        let blocks = (holding.keys as usize).min(4 * CALL_KEYS) / count;
        let start = count * fastrand::usize(..blocks);
        match self.held(holding, start..start + count, bytes).await? {
            none if none.is_empty() && start > 0 => self.held(holding, 0..count, bytes).await,
            some => Ok(some),
        }
    }

    /// Some of a holder's keys: at least one if there are any, and no more once they pass `bytes`.
    async fn held(
        &self,
        holding: Holding,
        range: Range<usize>,
        bytes: usize,
    ) -> Result<Vec<Described>> {
        let call = (self.keyspace).keys_call(holding.partition, "held", Consistency::Primary);
        let call = call.with((
            codec::holder(holding.holder),
            range.start,
            range.len(),
            bytes,
        ));
        self.ask(holding.partition, call).await
    }

    pub async fn list_set_aside(&self, limit: usize) -> Result<Vec<Work>> {
        let set_status = self.status_after_sweep().await?;
        let holdings = set_status
            .holdings()
            .filter(|h| h.holder == Holder::SetAside);
        let (mut list, mut size) = (Vec::new(), 0);
        for holding in holdings.collect::<Vec<_>>() {
            let mut read = 0;
            while read < holding.keys as usize {
                let page = self.held(holding, read..read + CALL_KEYS, MAX_WORK_BYTES);
                let page = page.await?;
                if page.is_empty() {
                    break;
                }
                read += page.len();
                for (key, _, entry) in page.iter().filter(|(_, row, _)| !row.is_empty()) {
                    if list.len() == limit || size >= MAX_WORK_BYTES {
                        return Ok(list);
                    }
                    let work = work(key, codec::read_entry(entry)?.ok_or_else(codec::damaged)?);
                    size += codec::work_bytes(&work);
                    list.push(work);
                }
            }
        }
        Ok(list)
    }
}

fn work(key: &[u8], entry: Unfinished) -> Work {
    Work {
        key: entry.spelling.unwrap_or_else(|| key.to_vec()),
        payload: entry.payload,
        attempts: entry.attempts,
    }
}
