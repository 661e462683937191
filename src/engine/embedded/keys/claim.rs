//! Claims. The screen finds the keys that are already stored, so a batch of duplicates never
//! reaches the writer.

use std::sync::Arc;

use crate::Result;
use crate::engine::embedded::handle::EmbeddedSet;
use crate::engine::embedded::read::screen::{Claimant, Need, Screen};
use crate::engine::embedded::schema::LAST_TIME;
use crate::engine::embedded::state::SetState;
use crate::engine::embedded::state::cache::Cached;
use crate::engine::embedded::write::txn::{RowKey, Txn};
use crate::engine::embedded::write::writer::Grouping;
use crate::engine::{Claim, Verdict};
use crate::model::{KeyBatch, Row};
use crate::util::millis;

pub async fn claim(
    handle: &EmbeddedSet,
    keys: Arc<KeyBatch>,
    claim: Claim,
) -> Result<Vec<Verdict>> {
    if let Some(lease) = claim.lease() {
        handle.set.check_lease(lease, handle.engine.now())?;
    }
    let screen = handle.screen(&keys, Need::Claimant).await?;
    let mut new = Vec::from_iter(
        screen
            .claimants
            .iter()
            .map(|&claimant| verdict(claimant, &claim)),
    );
    if !screen.claimants.contains(&Claimant::Nobody) {
        return Ok(new);
    }
    let payloads = claim.payloads.iter().flatten().map(|payload| payload.len());
    let bytes = keys.memory_bytes() + payloads.sum::<usize>();
    let job = move |txn: &mut Txn<'_>, set: &Arc<SetState>| {
        txn.check_free_disk(bytes)?;
        take_free_keys(txn, set, &keys, &screen, &claim, &mut new)?;
        // Memory is freed more quickly on the thread that it came from.
        Ok((new, screen, claim))
    };
    // Boxed, so that a batch of duplicates does not allocate and copy this large future.
    Ok(Box::pin(handle.write(Grouping::Grouped, bytes, job))
        .await?
        .0)
}

fn take_free_keys(
    txn: &mut Txn<'_>,
    set: &Arc<SetState>,
    keys: &KeyBatch,
    screen: &Screen,
    claim: &Claim,
    new: &mut [Verdict],
) -> Result<()> {
    if let Some(lease) = claim.lease() {
        set.check_lease(lease, txn.now)?;
    }
    let ttl = claim.ttl.or(set.settings.read().ttl.map(|span| span.0));
    if ttl.is_some() {
        txn.engine.time.check_not_behind()?;
    }
    let expires_at = ttl.map(|ttl| txn.now.saturating_add(millis(ttl).max(1)).min(LAST_TIME));
    let free = (0..keys.len()).filter(|&index| screen.claimants[index] == Claimant::Nobody);
    let free = Vec::from_iter(free);
    let conflicts = &txn.engine.conflicts;
    let prefetch = |index: &usize| conflicts.prefetch(keys.hashes()[*index]);
    free.iter().take(8).for_each(prefetch);
    for (nth, &index) in free.iter().enumerate() {
        free.get(nth + 8).into_iter().for_each(prefetch);
        let at = RowKey::in_batch(set, keys, index);
        let old = txn.row(at, screen, index)?;
        let live = old.as_ref().filter(|old| old.is_live(txn.now));
        let claimant = live.map(|live| Claimant::of(&Cached::of(live), keys, index, txn.now));
        if let Some(winner @ Claimant::Request { .. }) = claimant {
            new[index] = verdict(winner, claim);
            continue;
        }
        let row = Row {
            first_seen: live.map_or(txn.now, |live| live.row.first_seen),
            expires_at,
            retry_id: claim.retry_id,
            version: keys.version(index).map(Box::from),
            changed_at: live.map(|_| txn.now),
        };
        let mut unfinished = claim.unfinished(keys, index);
        if let Some(queued) = unfinished.as_mut().filter(|key| key.holder.has_turns()) {
            queued.turn = txn.now;
        }
        new[index] = live.map_or(Verdict::New, |_| Verdict::Changed);
        txn.write_row(at, old.as_ref(), Some((row, unfinished.as_ref())));
    }
    Ok(())
}

/// The answer for a key that this try does not take: only the claimant's retry hears more than
/// "duplicate".
#[inline]
fn verdict(claimant: Claimant, claim: &Claim) -> Verdict {
    match claimant {
        Claimant::Request { retry_id, changed }
            if retry_id.is_some() && retry_id == claim.retry_id =>
        {
            if changed {
                Verdict::Changed
            } else {
                Verdict::New
            }
        }
        _ => Verdict::Duplicate,
    }
}
