//! Hands the unfinished keys of ended leases to a live one. A set has one reclaim at a time: it
//! reads its candidates off the writer, which then checks that each is still held as it was.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use super::handle::EmbeddedSet;
use super::leases;
use super::reads::{self, IndexEntry};
use super::schema::{self, Space};
use super::screen::{Need, Screen};
use super::state::{Reclaims, SetState};
use super::txn::{RowKey, Txn};
use super::writer::Grouping;
use crate::Result;
use crate::engine::MAX_WORK_BYTES;
use crate::lsm::{OpKind, Slice};
use crate::model::key::{BatchBuilder, KeyBatch, KeyKind, MAX_KEY_BYTES, RetryId};
use crate::model::{Holder, LeaseId, Row, Unfinished, UnfinishedKey};

#[derive(Clone, Copy)]
pub struct Reclaimer {
    pub lease: LeaseId,
    pub limit: usize,
    pub retry_id: Option<RetryId>,
}

/// An idle worker polls for as long as its lease lives, so only its latest reclaims can be retried.
const RECEIPTS_PER_LEASE: usize = 1000;

type Cursors = HashMap<LeaseId, Vec<u8>>;

pub async fn reclaim(handle: &EmbeddedSet, request: Reclaimer) -> Result<Vec<UnfinishedKey>> {
    let mut state = handle.set.reclaims.clone().lock_owned().await;
    handle
        .blocking(move |handle| request.run(handle, &mut state))
        .await
}

impl Reclaimer {
    fn run(self, handle: &EmbeddedSet, state: &mut Reclaims) -> Result<Vec<UnfinishedKey>> {
        leases::end_lapsed(handle)?;
        handle.set.check_lease(self.lease, handle.core.now())?;
        if let Some(work) = self.replay(handle)? {
            return Ok(work);
        }
        let Reclaims { cursors, receipts } = state;
        let receipts = self.receipts(handle, receipts)?;
        let oldest = receipts
            .front()
            .filter(|_| receipts.len() >= RECEIPTS_PER_LEASE)
            .cloned();
        loop {
            let (candidates, more) = self.candidates(handle, cursors)?;
            let mut keys = BatchBuilder::new(&handle.set.rules, MAX_KEY_BYTES, candidates.len(), 0);
            candidates
                .iter()
                .for_each(|held| keys.push_stored(held.key()));
            let keys = keys.finish();
            let screen = handle.screen_blocking(&keys, Need::Row)?;
            let reached: Cursors = (candidates.iter())
                .filter_map(|held| Some((held.lease()?, held.index_key.to_vec())))
                .collect();
            let displaced = oldest.clone();
            let work = handle.write_blocking(Grouping::Grouped, move |txn, set| {
                set.check_lease(self.lease, txn.now)?;
                let work = self.take(txn, set, candidates, &keys, &screen)?;
                if let Some(key) = self.receipt_key(set).filter(|_| !work.is_empty() || !more) {
                    let receipt = schema::encode_receipt(work.iter().map(|work| &work.key));
                    txn.batch.push(OpKind::Insert, &key, &[], &receipt);
                    displaced.iter().for_each(|key| txn.batch.delete(key));
                }
                Ok(work)
            })?;
            cursors.extend(reached);
            // An empty answer says that nothing is left, so keys set aside must not cause one.
            if !work.is_empty() || !more {
                if let Some(key) = self.receipt_key(&handle.set) {
                    receipts.drain(..usize::from(oldest.is_some()));
                    receipts.push_back(key.into());
                }
                return Ok(work);
            }
        }
    }

    fn receipts<'a>(
        self,
        handle: &EmbeddedSet,
        known: &'a mut HashMap<LeaseId, VecDeque<Slice>>,
    ) -> Result<&'a mut VecDeque<Slice>> {
        known.retain(|lease, _| handle.set.leases.lock().open.contains_key(lease));
        Ok(match known.entry(self.lease) {
            Entry::Occupied(receipts) => receipts.into_mut(),
            Entry::Vacant(unread) => {
                let prefix = Space::Receipt.key(handle.set.id, &[self.lease.0.get()]);
                let stored = handle.core.store.snapshot().scan(&prefix);
                unread.insert(stored.map(|pair| Ok(pair?.0)).collect::<Result<_>>()?)
            }
        })
    }

    /// The next keys of ended leases, and whether others may follow them.
    fn candidates(
        self,
        handle: &EmbeddedSet,
        cursors: &mut Cursors,
    ) -> Result<(Vec<IndexEntry>, bool)> {
        let abandoned = handle.set.leases.lock().abandoned();
        cursors.retain(|lease, _| abandoned.contains(lease));
        let snapshot = handle.core.store.snapshot();
        let (mut found, mut to_hand_out, mut bytes) = (Vec::new(), 0, 0);
        for lease in abandoned {
            let from = cursors.get(&lease).map(Vec::as_slice);
            for held in reads::held_by(&*snapshot, handle.set.id, Holder::Lease(lease), from) {
                if to_hand_out >= self.limit || bytes >= MAX_WORK_BYTES {
                    return Ok((found, self.limit > 0));
                }
                let held = held?;
                to_hand_out +=
                    usize::from(held.unfinished.attempts < handle.core.options.max_attempts);
                bytes += held.bytes;
                found.push(held);
            }
        }
        Ok((found, false))
    }

    fn take(
        self,
        txn: &mut Txn<'_>,
        set: &Arc<SetState>,
        candidates: Vec<IndexEntry>,
        keys: &KeyBatch,
        screen: &Screen,
    ) -> Result<Vec<UnfinishedKey>> {
        let mut work = Vec::new();
        for (
            index,
            IndexEntry {
                unfinished: was, ..
            },
        ) in candidates.into_iter().enumerate()
        {
            let at = RowKey::in_batch(set, keys, index);
            let still_held = txn
                .row(at, screen, index)?
                .filter(|old| old.holder == Some(was.holder));
            let Some(old) = still_held else { continue };
            if !old.row.is_live(txn.now) {
                txn.write_row(at, Some(old), None);
            } else if was.attempts >= txn.core.options.max_attempts {
                let aside = Unfinished {
                    holder: Holder::SetAside,
                    ..was
                };
                txn.write_row(
                    at,
                    Some(old),
                    Some((
                        Row {
                            retry_id: None,
                            ..old.row
                        },
                        Some(&aside),
                    )),
                );
            } else {
                let taken = Unfinished {
                    holder: Holder::Lease(self.lease),
                    attempts: was.attempts + 1,
                    ..was
                };
                txn.write_row(
                    at,
                    Some(old),
                    Some((
                        Row {
                            retry_id: self.retry_id,
                            ..old.row
                        },
                        Some(&taken),
                    )),
                );
                work.push(reads::work(at.key, taken));
            }
        }
        Ok(work)
    }

    /// If this is a retry: the keys of the first try that it still owns.
    fn replay(self, handle: &EmbeddedSet) -> Result<Option<Vec<UnfinishedKey>>> {
        let (set, snapshot) = (&handle.set, handle.core.store.snapshot());
        let receipt = self
            .receipt_key(set)
            .map(|key| snapshot.get(&key))
            .transpose()?;
        let Some(receipt) = receipt.flatten() else {
            return Ok(None);
        };
        let mut work = Vec::new();
        for sent in schema::decode_receipt(&receipt)? {
            let url = (set.rules.kind == KeyKind::Url).then(|| KeyBatch::of(&set.rules, [&sent]));
            let stored = url
                .as_ref()
                .filter(|url| !url.is_empty())
                .map_or(&*sent, |url| url.key(0));
            let entry = reads::entry(&*snapshot, set, stored, handle.core.now())?;
            if let Some(entry) = entry.filter(|entry| entry.row.retry_id == self.retry_id) {
                let (payload, attempts) = entry
                    .unfinished
                    .map_or((None, 0), |u| (u.payload, u.attempts));
                work.push(UnfinishedKey {
                    key: sent,
                    payload,
                    attempts,
                });
            }
        }
        set.check_exists().map(|()| Some(work))
    }

    fn receipt_key(self, set: &SetState) -> Option<Vec<u8>> {
        Some(Space::Receipt.key(set.id, &[self.lease.0.get(), self.retry_id?.0.get()]))
    }
}
