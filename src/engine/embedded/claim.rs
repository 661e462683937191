//! Claims. The screen finds the keys that are already stored, so a batch of duplicates never
//! reaches the writer.

use std::sync::Arc;

use super::handle::EmbeddedSet;
use super::schema::LAST_TIME;
use super::screen::{Need, Owner, Screen};
use super::state::SetState;
use super::txn::{RowKey, Txn};
use super::writer::Grouping;
use crate::Result;
use crate::engine::Claim;
use crate::model::{Holder, KeyBatch, RetryId, Row, Unfinished};
use crate::util::millis;

pub async fn claim(handle: &EmbeddedSet, keys: Arc<KeyBatch>, claim: Claim) -> Result<Vec<bool>> {
    if let Some(lease) = claim.lease {
        handle.set.check_lease(lease, handle.core.now())?;
    }
    let screen = handle.screen(&keys, Need::Owner).await?;
    let own =
        |owner: &Owner| matches!(owner, Owner::Request(retry_id) if is_retry(*retry_id, &claim));
    let mut new: Vec<bool> = screen.owners.iter().map(own).collect();
    if !screen.owners.contains(&Owner::Nobody) {
        return Ok(new);
    }
    let payloads = claim.payloads.iter().flatten().map(|payload| payload.len());
    let bytes = keys.memory_bytes() + payloads.sum::<usize>();
    let job = move |txn: &mut Txn<'_>, set: &Arc<SetState>| {
        take_free_keys(txn, set, &keys, &screen, claim, &mut new).map(|()| new)
    };
    // Boxed, so that a batch of duplicates does not allocate and copy this large future.
    Box::pin(handle.write(Grouping::Grouped, bytes, job)).await
}

fn take_free_keys(
    txn: &mut Txn<'_>,
    set: &Arc<SetState>,
    keys: &KeyBatch,
    screen: &Screen,
    mut claim: Claim,
    new: &mut [bool],
) -> Result<()> {
    if let Some(lease) = claim.lease {
        set.check_lease(lease, txn.now)?;
    }
    let ttl = claim.ttl.or(set.settings.read().ttl.map(|span| span.0));
    let row = Row {
        first_seen: txn.now,
        expires_at: ttl.map(|ttl| txn.now.saturating_add(millis(ttl).max(1)).min(LAST_TIME)),
        retry_id: claim.retry_id,
    };
    let free = (0..keys.len()).filter(|&index| screen.owners[index] == Owner::Nobody);
    let free = Vec::from_iter(free);
    for (nth, &index) in free.iter().enumerate() {
        if let Some(&later) = free.get(nth + 8) {
            txn.core.stamps.prefetch(keys.hashes()[later]);
        }
        let at = RowKey::in_batch(set, keys, index);
        let old = txn.row(at, screen, index)?;
        if let Some(winner) = old.filter(|old| old.row.is_live(txn.now)) {
            new[index] = is_retry(winner.row.retry_id, &claim);
            continue;
        }
        let unfinished = claim.lease.map(|lease| Unfinished {
            holder: Holder::Lease(lease),
            attempts: 1,
            spelling: keys.spelling(index).map(Vec::from),
            payload: claim.payloads.get_mut(index).and_then(Option::take),
        });
        txn.write_row(at, old, Some((row, unfinished.as_ref())));
        new[index] = true;
    }
    Ok(())
}

fn is_retry(owner: Option<RetryId>, claim: &Claim) -> bool {
    owner.is_some() && owner == claim.retry_id
}
