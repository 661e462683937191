//! Keeps `count` exact while expired rows wait for a sweep, without an index of keys by time.
//!
//! The store counts the rows that expire at each millisecond. Once a millisecond has passed, its
//! count is *folded*: added to the set's total of expired rows, and deleted. So the live keys are
//! the rows, less that total, less the counts that are due but not yet folded.
//!
//! After a long downtime many counts are due, and none is folded while the clock is in doubt. They
//! are then *tallied*: added up once, and left in place.

use std::iter;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::engine::embedded::read::reader::SetReader;
use crate::engine::embedded::schema::{self, Counts, SetId, Space};
use crate::engine::embedded::state::{SetState, read_counts};
use crate::engine::embedded::write::txn::Txn;
use crate::lsm::{Slice, Snapshot};
use crate::util::Millis;
use crate::{Error, Result};

/// The most counts that one commit tallies.
const TALLY_STEP: usize = 50_000;
/// Counts are tallied once they have been due for this long.
const TALLY_LAG: Millis = 10_000;

/// The number of live keys. Rows whose count lies behind a damaged block are among them.
pub fn live_count(reader: &SetReader) -> Result<u64> {
    let counts = read_counts(&*reader.snapshot, reader.set)?;
    let counts = without_early_tally(counts, reader.now);
    let mut gone = counts.expired + counts.tallied;
    for count in expiry_counts(&*reader.snapshot, reader.set, first_untallied(&counts)) {
        match count {
            Ok(count) if count.time <= reader.now => gone += count.rows,
            Ok(_) | Err(Error::Damaged { .. }) => break,
            Err(error) => return Err(error),
        }
    }
    Ok(counts.rows.saturating_sub(gone))
}

/// Folds the counts of these sets that are due by the trusted time, until the batch has `bytes`.
pub fn fold(txn: &mut Txn<'_>, sets: &[Arc<SetState>], bytes: usize) -> Result<()> {
    txn.assert_untouched();
    for set in sets {
        if set.check_exists().is_ok() && !set.is_sweeping.load(Ordering::SeqCst) {
            fold_set(txn, set, bytes)?;
        }
    }
    Ok(())
}

fn fold_set(txn: &mut Txn<'_>, set: &Arc<SetState>, bytes: usize) -> Result<()> {
    let until = txn.engine.time.trusted();
    let mut next_expiry = Millis::MAX;
    for count in expiry_counts(&*txn.snapshot, set.id, first_unfolded(&set.counts())) {
        let count = match count {
            // The next round goes on from here, and the other sets need not wait.
            Err(Error::Damaged { .. }) => return Ok(()),
            count => count?,
        };
        if count.time > until || txn.batch.as_bytes().len() >= bytes {
            next_expiry = count.time;
            break;
        }
        for store_key in &count.store_keys {
            txn.batch.delete(store_key);
        }
        let counts = txn.counts_mut(set);
        counts.expiring = counts.expiring.saturating_sub(count.rows);
        counts.expired += count.rows;
        counts.folded_through = count.time;
        if count.time <= counts.tallied_through {
            counts.tallied = counts.tallied.saturating_sub(count.rows);
        }
    }
    if next_expiry > set.counts().next_expiry {
        txn.counts_mut(set).next_expiry = next_expiry;
    }
    Ok(())
}

pub fn is_tally_due(counts: Counts, now: Millis) -> bool {
    let counts = without_early_tally(counts, now);
    counts.expiring > counts.tallied && first_untallied(&counts).saturating_add(TALLY_LAG) <= now
}

pub fn tally(txn: &mut Txn<'_>, set: &Arc<SetState>) -> Result<()> {
    txn.assert_untouched();
    let mut counts = without_early_tally(set.counts(), txn.now);
    let untallied = expiry_counts(&*txn.snapshot, set.id, first_untallied(&counts));
    counts.tallied_through = txn.now;
    for (nth, count) in untallied.enumerate() {
        let count = count?;
        if count.time > txn.now || nth == TALLY_STEP {
            counts.tallied_through = txn.now.min(count.time - 1);
            break;
        }
        counts.tallied += count.rows;
    }
    *txn.counts_mut(set) = counts;
    Ok(())
}

/// Drops a tally that was made under a clock that was ahead.
fn without_early_tally(mut counts: Counts, now: Millis) -> Counts {
    if counts.tallied_through > now {
        counts.tallied = 0;
        counts.tallied_through = 0;
    }
    counts
}

/// A time that no unfolded count comes before.
fn first_unfolded(counts: &Counts) -> Millis {
    counts.next_expiry.max(counts.folded_through + 1)
}

fn first_untallied(counts: &Counts) -> Millis {
    first_unfolded(counts).max(counts.tallied_through + 1)
}

/// The number of rows that expire at one time.
pub struct ExpiryCount {
    pub time: Millis,
    pub rows: u64,
    /// The records that add up to `rows`. There is more than one only after a failed read.
    store_keys: Vec<Slice>,
}

/// A set's counts from a time on. Each is whole: it is given only once the next one has been read.
pub fn expiry_counts(
    snapshot: &dyn Snapshot,
    set: SetId,
    from: Millis,
) -> impl Iterator<Item = Result<ExpiryCount>> + use<> {
    let pairs = snapshot.scan_from(&Space::Expiry.prefix(set), &Space::Expiry.key(set, &[from]));
    let decode = |pair: Result<(Slice, Slice)>| {
        let (key, value) = pair?;
        Ok(ExpiryCount {
            time: schema::number_in(&key, 0)?,
            rows: schema::decode_number(&value)?,
            store_keys: vec![key],
        })
    };
    let mut records = pairs.map(decode).peekable();
    let mut next_count = move || {
        let Some(mut count) = records.next().transpose()? else {
            return Ok(None);
        };
        let time = count.time;
        let may_belong =
            |next: &Result<ExpiryCount>| !matches!(next, Ok(next) if next.time != time);
        while let Some(record) = records.next_if(may_belong).transpose()? {
            count.rows = count.rows.wrapping_add(record.rows);
            count.store_keys.extend(record.store_keys);
        }
        // A count of a folder of format 2 may have been too low, and so have become negative.
        count.rows = (count.rows as i64).max(0) as u64;
        Ok(Some(count))
    };
    iter::from_fn(move || next_count().transpose())
}
