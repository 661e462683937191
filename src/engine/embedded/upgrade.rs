//! Brings the contents of a format 1 store up to date.
//!
//! Its keys and values are all valid today. But it counted unfinished keys among the rows that
//! expire, and kept no copy of the settings. One commit corrects both.

use super::catalog;
use super::schema::{self, NEXT_SET_ID, Place, Space, UPGRADED};
use super::state::Core;
use super::txn::Txn;
use crate::Result;

pub fn upgrade(core: &Core) -> Result<()> {
    let mut txn = Txn::begin(core);
    if txn.snapshot.get(NEXT_SET_ID)?.is_none() || txn.snapshot.get(UPGRADED)?.is_some() {
        return Ok(());
    }
    for set in core.all_sets() {
        catalog::write_settings(&mut txn.batch, set.id, &set.settings());
        let counts = set.counts();
        if counts.expiring + counts.expired == 0 {
            continue;
        }
        for entry in txn.snapshot.scan(&Space::Unfinished.prefix(set.id)) {
            let row_key = schema::row_key(set.id, Place::split(&entry?.0)?.1);
            let stored = schema::read_row(&*txn.snapshot, &row_key)?;
            let stored = stored.ok_or_else(schema::malformed)?;
            if let (Some(time), None) = (stored.row.expires_at, stored.expiry()) {
                txn.uncount_expiry(&set, time);
            }
        }
    }
    txn.batch.put(UPGRADED, &[]);
    txn.commit()
}
