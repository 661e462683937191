//! Keeps `count` exact while expired rows wait for a sweep, without an index of keys by time.
//!
//! The store counts the rows that expire at each millisecond. Once a millisecond has passed, its
//! count is *folded*: added to the set's total of expired rows, and deleted. So the live keys are
//! the rows, less that total, less the counts that are due but not yet folded.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::Result;
use crate::engine::embedded::read::reader::SetReader;
use crate::engine::embedded::schema::{self, Counts, SetId, Space};
use crate::engine::embedded::state::{SetState, read_counts};
use crate::engine::embedded::write::txn::Txn;
use crate::lsm::Slice;
use crate::util::Millis;

/// The most counts that one commit folds. Their deletions must fit the reserve of a full disk.
const FOLD_STEP: usize = 10_000;

pub fn live_count(reader: &SetReader) -> Result<u64> {
    let (snapshot, set, now) = (&*reader.snapshot, reader.set, reader.now);
    let counts = read_counts(snapshot, set)?;
    let mut gone = counts.expired;
    for pair in snapshot.scan_from(&Space::Expiry.prefix(set), &first_unfolded(set, &counts)) {
        let (time, rows) = decode(pair)?;
        if time > now {
            break;
        }
        gone += rows;
    }
    Ok(counts.rows.saturating_sub(gone))
}

pub fn may_have_due(counts: &Counts, now: Millis) -> bool {
    counts.expiring > 0 && counts.next_expiry <= now
}

/// Must have its transaction to itself.
pub fn fold(txn: &mut Txn<'_>, sets: &[Arc<SetState>]) -> Result<()> {
    let until = txn.engine.time.trusted();
    let is_free = |set: &&Arc<SetState>| {
        set.check_exists().is_ok() && !set.is_sweeping.load(Ordering::SeqCst)
    };
    for set in sets.iter().filter(is_free) {
        let mut next_expiry = Millis::MAX;
        let (prefix, from) = (
            Space::Expiry.prefix(set.id),
            first_unfolded(set.id, &set.counts()),
        );
        // The rows of a lost count are swept all the same, and stay in `count` until a repair.
        for pair in txn.snapshot.scan_readable(&prefix, &from) {
            let (time, rows) = decode(pair)?;
            if time > until || txn.batch.op_count() >= FOLD_STEP {
                next_expiry = time;
                break;
            }
            txn.batch.delete(&Space::Expiry.key(set.id, &[time]));
            let counts = txn.counts_mut(set);
            counts.expiring = counts.expiring.saturating_sub(rows);
            counts.expired += rows;
            counts.folded_through = time;
        }
        if next_expiry > set.counts().next_expiry {
            txn.counts_mut(set).next_expiry = next_expiry;
        }
    }
    Ok(())
}

fn first_unfolded(set: SetId, counts: &Counts) -> Vec<u8> {
    Space::Expiry.key(set, &[counts.next_expiry.max(counts.folded_through + 1)])
}

/// A time, and the number of rows that expire then.
fn decode(pair: Result<(Slice, Slice)>) -> Result<(Millis, u64)> {
    let (key, value) = pair?;
    Ok((schema::number_in(&key, 0)?, schema::decode_number(&value)?))
}
