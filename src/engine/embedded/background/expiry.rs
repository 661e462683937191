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

/// The number of live keys. This reads the counts that are due but not yet folded.
pub fn live_count(reader: &SetReader) -> Result<u64> {
    let counts = read_counts(&*reader.snapshot, reader.set)?;
    let prefix = Space::Expiry.prefix(reader.set);
    let from = first_unfolded(reader.set, &counts);
    let mut gone = counts.expired;
    for pair in reader.snapshot.scan_from(&prefix, &from) {
        let ExpiryCount { time, rows } = ExpiryCount::decode(pair)?;
        if time > reader.now {
            break;
        }
        gone += rows;
    }
    Ok(counts.rows.saturating_sub(gone))
}

/// Whether a count may be due for folding.
pub fn may_have_due(counts: &Counts, now: Millis) -> bool {
    counts.expiring > 0 && counts.next_expiry <= now
}

/// Folds the counts of these sets that are due by the trusted time.
pub fn fold(txn: &mut Txn<'_>, sets: &[Arc<SetState>]) -> Result<()> {
    txn.assert_untouched();
    let until = txn.engine.time.trusted();
    for set in sets {
        if set.check_exists().is_ok() && !set.is_sweeping.load(Ordering::SeqCst) {
            fold_set(txn, set, until)?;
        }
    }
    Ok(())
}

fn fold_set(txn: &mut Txn<'_>, set: &Arc<SetState>, until: Millis) -> Result<()> {
    let prefix = Space::Expiry.prefix(set.id);
    let from = first_unfolded(set.id, &set.counts());
    let mut next_expiry = Millis::MAX;
    // The rows of a lost count are swept all the same, and stay in `count` until a repair.
    for pair in txn.snapshot.scan_readable(&prefix, &from) {
        let ExpiryCount { time, rows } = ExpiryCount::decode(pair)?;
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
    Ok(())
}

/// A store key that no unfolded count of the set comes before.
fn first_unfolded(set: SetId, counts: &Counts) -> Vec<u8> {
    Space::Expiry.key(set, &[counts.next_expiry.max(counts.folded_through + 1)])
}

/// The number of rows that expire at one time.
struct ExpiryCount {
    time: Millis,
    rows: u64,
}

impl ExpiryCount {
    fn decode(pair: Result<(Slice, Slice)>) -> Result<Self> {
        let (key, value) = pair?;
        Ok(Self {
            time: schema::number_in(&key, 0)?,
            rows: schema::decode_number(&value)?,
        })
    }
}
