//! Creating, changing and deleting sets. Each of these has its transaction to itself.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::engine::Put;
use crate::engine::embedded::schema::{self, NEXT_SET_ID, SetId, Space, UPGRADED};
use crate::engine::embedded::state::SetState;
use crate::engine::embedded::write::txn::Txn;
use crate::engine::limits::{check_set_fits, first_filter};
use crate::filter::LiveFilter;
use crate::lsm::WriteBatch;
use crate::model::{DEFAULT_SET, SetChange, SetSettings};
use crate::{Error, Result};

pub fn put(txn: &mut Txn<'_>, name: &str, change: &SetChange, may_change: bool) -> Result<Put> {
    let Ok(set) = txn.engine.find_set(name) else {
        let settings = change.create(name)?;
        // A server must start on a full disk, and creates this set as it does.
        if name != DEFAULT_SET {
            txn.check_free_disk(0)?;
        }
        let max_sets = txn.engine.options.max_sets;
        check_set_fits(
            &settings,
            txn.engine.sets.read().values().map(|set| &set.rules),
            max_sets,
        )?;
        let filter = first_filter(&settings, &txn.engine.budget)?;
        return create(txn, settings, filter).map(|_| Put::Created);
    };
    let settings = change.apply(&set.settings())?;
    if settings == set.settings() {
        return Ok(Put::Unchanged);
    }
    if !may_change {
        return Ok(Put::Refused);
    }
    if settings.filter != set.settings().filter {
        set.filter.check_spec(settings.filter_spec())?;
    }
    write_settings(&mut txn.batch, set.id, &settings);
    txn.on_commit(move |_| {
        set.filter.set_spec(settings.filter_spec());
        *set.settings.write() = settings;
    });
    Ok(Put::Changed)
}

pub fn create(
    txn: &mut Txn<'_>,
    settings: SetSettings,
    filter: LiveFilter,
) -> Result<Arc<SetState>> {
    let next = schema::read_number(&*txn.snapshot, NEXT_SET_ID)?.unwrap_or(1);
    let id = SetId::try_from(next).map_err(|_| {
        Error::Conflict("this data folder has used up its set ids: back up and restore it".into())
    })?;
    txn.batch.put(NEXT_SET_ID, &(next + 1).to_le_bytes());
    txn.batch.put(UPGRADED, &[]);
    write_settings(&mut txn.batch, id, &settings);
    let set = Arc::new(SetState::new(id, settings, filter));
    let (name, listed) = (set.settings().name, set.clone());
    txn.on_commit(move |engine| drop(engine.sets.write().insert(name, listed)));
    Ok(set)
}

pub fn delete(txn: &mut Txn<'_>, name: String) -> Result<()> {
    let set = txn.engine.find_set(&name)?;
    txn.batch.delete(&Space::Settings.prefix(set.id));
    txn.batch.delete(&Space::SettingsCopy.prefix(set.id));
    txn.batch.delete(&Space::Counts.prefix(set.id));
    txn.batch.put(&Space::Dropped.prefix(set.id), &[]);
    txn.on_commit(move |engine| {
        set.deleted.store(true, Ordering::SeqCst);
        engine.sets.write().remove(&name);
        engine.has_new_garbage.store(true, Ordering::SeqCst);
        // Others may hold the set for a while yet, but its filter's memory is free at once.
        set.filter.invalidate();
    });
    Ok(())
}

pub fn write_settings(batch: &mut WriteBatch, id: SetId, settings: &SetSettings) {
    let json = serde_json::to_vec(settings).expect("settings are plain data");
    for space in [Space::Settings, Space::SettingsCopy] {
        batch.put(&space.prefix(id), &json);
    }
}
