//! Claims. The screen finds the keys that are already stored, so a batch of duplicates never
//! reaches the writer.

use std::sync::Arc;

use crate::Result;
use crate::engine::embedded::handle::EmbeddedSet;
use crate::engine::embedded::read::screen::{Claimant, Need, Screen};
use crate::engine::embedded::schema::expiry_after;
use crate::engine::embedded::state::SetState;
use crate::engine::embedded::state::cache::Cached;
use crate::engine::embedded::write::room::{Demand, entry_bytes};
use crate::engine::embedded::write::txn::{RowKey, Txn};
use crate::engine::embedded::write::writer::Grouping;
use crate::engine::{Claim, Verdict};
use crate::lsm::Purpose;
use crate::model::{KeyBatch, Row};

/// How many keys ahead the writer prefetches slots of the conflict table.
const PREFETCH_AHEAD: usize = 8;

pub async fn claim(
    handle: &EmbeddedSet,
    keys: Arc<KeyBatch>,
    claim: Claim,
) -> Result<Vec<Verdict>> {
    if let Some(lease) = claim.lease() {
        handle.set.check_lease(lease, handle.engine.now())?;
    }

    let screen = handle.screen(&keys, Need::Claimant).await?;
    let verdicts = screen
        .claimants
        .iter()
        .map(|&claimant| verdict(claimant, &claim));
    let mut verdicts = Vec::from_iter(verdicts);
    if !screen.claimants.contains(&Claimant::Nobody) {
        return Ok(verdicts);
    }

    let payloads = claim.payloads.iter().flatten().map(|payload| payload.len());
    let entries_per_key = if claim.holder.is_some() { 2 } else { 1 };
    let bytes = entries_per_key * entry_bytes(&keys) + payloads.sum::<usize>();
    let demand = Demand::Room(Purpose::Add, bytes);
    let job = move |txn: &mut Txn<'_>, set: &Arc<SetState>| {
        take_free_keys(txn, set, &keys, &screen, &claim, &mut verdicts)?;
        // The screen and the claim go back too: memory is freed more quickly on the thread that
        // allocated it.
        Ok((verdicts, screen, claim))
    };
    // Boxed, so that a batch of duplicates does not allocate and copy this large future.
    let (verdicts, _screen, _claim) =
        Box::pin(handle.write(Grouping::Grouped, demand, job)).await?;
    Ok(verdicts)
}

/// Writes a row for each key that the screen found free and that still is, and sets its verdict.
///
/// This is where the promise is decided: only one request is told that a key is new. Screens run in
/// parallel, so several may find the same key free. But this runs on the one writer, and
/// [`Txn::row`] shows every write since the screen, so the first request takes the key and the
/// others find its row. None of them hears the verdict before the commit.
fn take_free_keys(
    txn: &mut Txn<'_>,
    set: &Arc<SetState>,
    keys: &KeyBatch,
    screen: &Screen,
    claim: &Claim,
    verdicts: &mut [Verdict],
) -> Result<()> {
    if let Some(lease) = claim.lease() {
        set.check_lease(lease, txn.now)?;
    }
    let ttl = claim.ttl.or(set.settings.read().ttl.map(|span| span.0));
    if ttl.is_some() {
        txn.engine.time.check_not_behind()?;
    }
    let expires_at = ttl.map(|ttl| expiry_after(txn.now, ttl));

    let free = (0..keys.len()).filter(|&index| screen.claimants[index] == Claimant::Nobody);
    let free = Vec::from_iter(free);
    let conflicts = &txn.engine.conflicts;
    for &index in free.iter().take(PREFETCH_AHEAD) {
        conflicts.prefetch(keys.hashes()[index]);
    }
    for (nth, &index) in free.iter().enumerate() {
        if let Some(&ahead) = free.get(nth + PREFETCH_AHEAD) {
            conflicts.prefetch(keys.hashes()[ahead]);
        }

        let at = RowKey::in_batch(set, keys, index);
        let old = txn.row(at, screen, index)?;
        let mut row = Row {
            first_seen: txn.now,
            expires_at,
            retry_id: claim.retry_id,
            version: None,
            changed_at: None,
        };
        if let Some(live) = &old
            && live.is_live(txn.now)
        {
            let claimant = Claimant::of(&Cached::of(live), keys, index, txn.now);
            if claimant != Claimant::Nobody {
                // Another request, or another try of this one, won the race.
                verdicts[index] = verdict(claimant, claim);
                continue;
            }
            // The key is stored with another version.
            row.first_seen = live.row.first_seen;
            row.changed_at = Some(txn.now);
            verdicts[index] = Verdict::Changed;
        } else {
            verdicts[index] = Verdict::New;
        }
        row.version = keys.version(index).map(Box::from);

        let mut unfinished = claim.unfinished(keys, index);
        if let Some(unfinished) = &mut unfinished
            && unfinished.holder.has_turns()
        {
            unfinished.turn = txn.now;
        }
        txn.write_row(at, old.as_ref(), Some((row, unfinished.as_ref())));
    }
    Ok(())
}

/// The answer for a key that this try does not take. Only a retry of the request that claimed the
/// key hears more than "duplicate".
#[inline]
fn verdict(claimant: Claimant, claim: &Claim) -> Verdict {
    let Claimant::Request { retry_id, changed } = claimant else {
        return Verdict::Duplicate;
    };
    if retry_id.is_none() || retry_id != claim.retry_id {
        Verdict::Duplicate
    } else if changed {
        Verdict::Changed
    } else {
        Verdict::New
    }
}
