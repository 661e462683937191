//! Creating, changing and deleting sets. Each of these has its transaction to itself.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::engine::Put;
use crate::engine::embedded::schema::{self, NEXT_SET_ID, SetId, Space, UPGRADED};
use crate::engine::embedded::state::SetState;
use crate::engine::embedded::write::room::check_room;
use crate::engine::embedded::write::txn::Txn;
use crate::engine::limits::{check_set_fits, first_filter};
use crate::filter::LiveFilter;
use crate::lsm::WriteBatch;
use crate::model::{DEFAULT_SET, SetChange, SetSettings};
use crate::{Error, Result};

pub fn put(txn: &mut Txn<'_>, name: &str, change: &SetChange, may_change: bool) -> Result<Put> {
    txn.assert_untouched();
    let Ok(set) = txn.engine.find_set(name) else {
        create_within_limits(txn, name, change)?;
        return Ok(Put::Created);
    };

    let old = set.settings();
    let settings = change.apply(&old)?;
    if settings == old {
        return Ok(Put::Unchanged);
    }
    if !may_change {
        return Ok(Put::Refused);
    }
    if settings.filter != old.filter {
        set.filter.check_spec(settings.filter_spec())?;
    }

    assert!(
        settings.rules == set.rules,
        "a set's hash seed and URL rules never change"
    );
    write_settings(&mut txn.batch, set.id, &settings);
    txn.on_commit(move |_| {
        set.filter.set_spec(settings.filter_spec());
        *set.settings.write() = settings;
    });
    Ok(Put::Changed)
}

fn create_within_limits(txn: &mut Txn<'_>, name: &str, change: &SetChange) -> Result<()> {
    let engine = txn.engine;
    let settings = change.create(name)?;
    // A server must start on a full disk, and creates this set as it does.
    if name != DEFAULT_SET {
        check_room(engine, 0)?;
    }
    check_set_fits(
        &settings,
        engine.sets.read().values().map(|set| &set.rules),
        engine.options.max_sets,
    )?;
    let filter = first_filter(&settings, &engine.budget)?;
    create(txn, settings, filter)?;
    Ok(())
}

/// Creates a set under the next id, whatever the limits on sets.
pub fn create(
    txn: &mut Txn<'_>,
    settings: SetSettings,
    filter: LiveFilter,
) -> Result<Arc<SetState>> {
    // Ids are never reused, but two sets that one transaction created would read the same one.
    txn.assert_untouched();
    let next = schema::read_number(&*txn.snapshot, NEXT_SET_ID)?.unwrap_or(1);
    let id = SetId::try_from(next).map_err(|_| {
        Error::Conflict("this data folder has used up its set ids: back up and restore it".into())
    })?;
    txn.batch.put(NEXT_SET_ID, &(next + 1).to_le_bytes());
    txn.batch.put(UPGRADED, &[]);
    write_settings(&mut txn.batch, id, &settings);
    let set = Arc::new(SetState::new(id, settings, filter));
    let listed = set.clone();
    txn.on_commit(move |engine| {
        let name = listed.settings().name;
        engine.sets.write().insert(name, listed);
    });
    Ok(set)
}

/// Marks a set as deleted. Merges drop its contents later.
pub fn delete(txn: &mut Txn<'_>, name: String) -> Result<()> {
    txn.assert_untouched();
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
