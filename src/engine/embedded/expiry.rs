//! Keeps `count` exact while expired rows wait for a sweep, without an index of keys by time.
//!
//! The store counts the rows that expire at each millisecond. Counts that have come due are folded
//! into the set's tally, so the live keys are the rows, less those folded, less those due since.

use std::sync::Arc;

use super::schema::{self, SetId, Space, Tally};
use super::state::{SetState, read_tally};
use super::txn::Txn;
use crate::Result;
use crate::lsm::View;
use crate::util::clock::Millis;

/// The most counts that one commit folds.
const FOLD_STEP: usize = 50_000;

pub fn live_count(view: &dyn View, set: SetId, now: Millis) -> Result<u64> {
    let tally = read_tally(view, set)?;
    let due: Result<u64> = due(view, set, &tally, now).map(|count| Ok(count?.1)).sum();
    Ok(tally.rows.saturating_sub(tally.expired + due?))
}

pub fn has_due(view: &dyn View, set: &SetState, now: Millis) -> bool {
    due(view, set.id, &set.tally(), now).next().is_some()
}

/// Must have its transaction to itself.
pub fn fold(txn: &mut Txn<'_>, set: &Arc<SetState>) -> Result<()> {
    for count in due(&*txn.view, set.id, &set.tally(), txn.now).take(FOLD_STEP) {
        let (time, rows) = count?;
        txn.batch.delete(&Space::Expiry.key(set.id, &[time]));
        let tally = txn.tally_mut(set);
        tally.expiring = tally.expiring.saturating_sub(rows);
        tally.expired += rows;
        tally.folded_through = time;
    }
    Ok(())
}

/// The times up to `now` that are not yet folded, each with the number of rows that expire then.
fn due(
    view: &dyn View,
    set: SetId,
    tally: &Tally,
    now: Millis,
) -> impl Iterator<Item = Result<(Millis, u64)>> + use<> {
    let from = Space::Expiry.key(set, &[tally.folded_through + 1]);
    let scan = (tally.expiring > 0).then(|| view.scan_from(&Space::Expiry.prefix(set), &from));
    let counts = scan.into_iter().flatten().map(|pair| {
        let (key, value) = pair?;
        Ok((schema::number_in(&key, 0)?, schema::decode_number(&value)?))
    });
    counts.take_while(
        move |count: &Result<(Millis, u64)>| !matches!(count, Ok((time, _)) if *time > now),
    )
}
