//! Keeps `count` exact while expired rows wait for a sweep, without an index of keys by time.
//!
//! The store counts the rows that expire at each millisecond. Once a millisecond has passed, its
//! count is *folded*: added to the set's total of expired rows, and deleted. So the live keys are
//! the rows, less that total, less the counts that are due but not yet folded.

use std::sync::Arc;

use super::reads::SetReader;
use super::schema::{self, Counts, SetId, Space};
use super::state::{SetState, read_counts};
use super::txn::Txn;
use crate::Result;
use crate::lsm::Snapshot;
use crate::util::Millis;

/// The most counts that one commit folds.
const FOLD_STEP: usize = 50_000;

pub fn live_count(reader: &SetReader) -> Result<u64> {
    let (snapshot, set, now) = (&*reader.snapshot, reader.set, reader.now);
    let counts = read_counts(snapshot, set)?;
    let due: Result<u64> = due(snapshot, set, &counts, now)
        .map(|count| Ok(count?.1))
        .sum();
    Ok(counts.rows.saturating_sub(counts.expired + due?))
}

pub fn has_due(snapshot: &dyn Snapshot, set: &SetState, now: Millis) -> bool {
    due(snapshot, set.id, &set.counts(), now).next().is_some()
}

/// Must have its transaction to itself.
pub fn fold(txn: &mut Txn<'_>, set: &Arc<SetState>) -> Result<()> {
    for count in due(&*txn.snapshot, set.id, &set.counts(), txn.now).take(FOLD_STEP) {
        let (time, rows) = count?;
        txn.batch.delete(&Space::Expiry.key(set.id, &[time]));
        let counts = txn.counts_mut(set);
        counts.expiring = counts.expiring.saturating_sub(rows);
        counts.expired += rows;
        counts.folded_through = time;
    }
    Ok(())
}

/// The times up to `now` that are not yet folded, each with the number of rows that expire then.
fn due(
    snapshot: &dyn Snapshot,
    set: SetId,
    counts: &Counts,
    now: Millis,
) -> impl Iterator<Item = Result<(Millis, u64)>> + use<> {
    let from = Space::Expiry.key(set, &[counts.folded_through + 1]);
    let scan = (counts.expiring > 0).then(|| snapshot.scan_from(&Space::Expiry.prefix(set), &from));
    let counts = scan.into_iter().flatten().map(|pair| {
        let (key, value) = pair?;
        Ok((schema::number_in(&key, 0)?, schema::decode_number(&value)?))
    });
    counts.take_while(
        move |count: &Result<(Millis, u64)>| !matches!(count, Ok((time, _)) if *time > now),
    )
}
