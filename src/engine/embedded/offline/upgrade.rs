//! Brings the contents of a format 1 store up to date.
//!
//! Its keys and values are all valid today. But it counted unfinished keys among the rows that
//! expire, and kept no copy of the settings. One commit corrects both.

use crate::Result;
use crate::engine::embedded::keys::catalog;
use crate::engine::embedded::schema::{self, NEXT_SET_ID, Place, Space, UPGRADED};
use crate::engine::embedded::state::EngineState;
use crate::engine::embedded::write::txn::Txn;

pub fn upgrade(engine: &EngineState) -> Result<()> {
    let mut txn = Txn::begin(engine);
    // A store that has never had a set has nothing to upgrade.
    if txn.snapshot.get(NEXT_SET_ID)?.is_none() || txn.snapshot.get(UPGRADED)?.is_some() {
        return Ok(());
    }
    for set in engine.all_sets() {
        catalog::write_settings(&mut txn.batch, set.id, &set.settings());
        let counts = set.counts();
        if counts.expiring + counts.expired == 0 {
            continue;
        }
        for entry in txn.snapshot.scan(&Space::Unfinished.prefix(set.id)) {
            let (index_key, _) = entry?;
            let (_, key) = Place::split(&index_key)?;
            let row_key = schema::row_key(set.id, key);
            let stored = schema::read_row(&*txn.snapshot, &row_key)?;
            let stored = stored.ok_or_else(schema::malformed)?;
            if let Some(time) = stored.row.expires_at
                && stored.expiry().is_none()
            {
                txn.uncount_expiry(&set, time);
            }
        }
    }
    txn.batch.put(UPGRADED, &[]);
    txn.commit()
}
