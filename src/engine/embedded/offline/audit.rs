//! Checks each set's counts and its lease index against its rows.
//!
//! The rows come in another order than the counts and the index. So both sides are added up as
//! hashes, which takes one pass and no memory.

use xxhash_rust::xxh3::xxh3_64;

use crate::Result;
use crate::engine::embedded::background::expiry::expiry_counts;
use crate::engine::embedded::schema::{
    self, Counts, NEXT_SET_ID, PREFIX_LEN, SetId, Space, StoredRow, UPGRADED,
};
use crate::engine::embedded::state::{decode_settings, read_counts};
use crate::lsm::Snapshot;

/// Returns a line for each disagreement.
pub fn audit(snapshot: &dyn Snapshot) -> Result<Vec<String>> {
    // Format 1 counted in another way.
    if snapshot.get(NEXT_SET_ID)?.is_some() && snapshot.get(UPGRADED)?.is_none() {
        return Ok(Vec::new());
    }
    let mut lines = Vec::new();
    for pair in snapshot.scan(&[Space::Settings as u8]) {
        let (key, settings) = pair?;
        let name = decode_settings(&settings)?.name;
        let set = schema::set_of(&key)?;
        let counts = read_counts(snapshot, set)?;
        let found = Totals::of_rows(snapshot, set, &counts)?;
        let stated = Totals::as_stated(snapshot, set, &counts)?;

        if found.rows != stated.rows {
            lines.push(format!(
                "the set {name:?} counts {} keys, and has {}",
                stated.rows, found.rows
            ));
        }
        if found.expiries != stated.expiries {
            lines.push(format!("the set {name:?} miscounts its keys that expire"));
        }
        if found.work != stated.work {
            lines.push(format!(
                "the queue and leases of the set {name:?} disagree with its keys"
            ));
        }
    }
    Ok(lines)
}

#[derive(Default)]
struct Totals {
    rows: u64,
    expiries: Expiries,
    work: Work,
}

/// The first three fields are those of [`Counts`].
#[derive(Default, PartialEq, Eq)]
struct Expiries {
    expiring: u64,
    expired: u64,
    tallied: u64,
    /// The time of each expiring row.
    times: HashSum,
}

#[derive(Default, PartialEq, Eq)]
struct Work {
    /// The store key of each entry in the lease index.
    entries: HashSum,
    /// The holder of each unfinished key.
    holders: HashSum,
}

/// Stands for a collection, in any order.
#[derive(Default, PartialEq, Eq)]
struct HashSum(u64);

impl HashSum {
    fn add(&mut self, item: &[u8], times: u64) {
        self.0 = self.0.wrapping_add(xxh3_64(item).wrapping_mul(times));
    }
}

impl Totals {
    fn of_rows(snapshot: &dyn Snapshot, set: SetId, counts: &Counts) -> Result<Self> {
        let mut totals = Self::default();
        for pair in snapshot.scan(&Space::Row.prefix(set)) {
            let (row_key, value) = pair?;
            let stored = StoredRow::decode(&value)?;
            if stored.is_swept(counts.swept_through) {
                continue;
            }
            totals.rows += 1;

            let expiries = &mut totals.expiries;
            match stored.expiry() {
                Some(time) if time <= counts.folded_through => expiries.expired += 1,
                Some(time) => {
                    expiries.expiring += 1;
                    expiries.tallied += u64::from(time <= counts.tallied_through);
                    expiries.times.add(&time.to_le_bytes(), 1);
                }
                None => {}
            }
            if let Some(place) = stored.place {
                let index_key = [&place.prefix(set), &row_key[PREFIX_LEN..]].concat();
                totals.work.entries.add(&index_key, 1);
                totals
                    .work
                    .holders
                    .add(&place.holder.to_stored().to_le_bytes(), 1);
            }
        }
        Ok(totals)
    }

    fn as_stated(snapshot: &dyn Snapshot, set: SetId, counts: &Counts) -> Result<Self> {
        let mut times = HashSum::default();
        for count in expiry_counts(snapshot, set, 0) {
            let count = count?;
            times.add(&count.time.to_le_bytes(), count.rows);
        }

        let mut work = Work::default();
        for pair in snapshot.scan(&Space::Unfinished.prefix(set)) {
            let (index_key, _) = pair?;
            work.entries.add(&index_key, 1);
        }
        for pair in snapshot.scan(&Space::HolderCount.prefix(set)) {
            let (key, value) = pair?;
            let holder = schema::number_in(&key, 0)?;
            work.holders
                .add(&holder.to_le_bytes(), schema::decode_number(&value)?);
        }

        Ok(Self {
            rows: counts.rows,
            expiries: Expiries {
                expiring: counts.expiring,
                expired: counts.expired,
                tallied: counts.tallied,
                times,
            },
            work,
        })
    }
}
