//! Brings a store that has lost entries back into agreement with itself. Rows and unfinished keys
//! are the truth, and all counts are worked out from them again. Every step can be run twice.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use crate::Result;
use crate::engine::embedded::background::garbage::deleted_sets;
use crate::engine::embedded::keys::catalog::write_settings;
use crate::engine::embedded::schema::{
    self, Counts, NEXT_SET_ID, PREFIX_LEN, Place, SetId, Space, StoredRow, UPGRADED,
};
use crate::engine::embedded::state::damage::{RECOVERED, touches};
use crate::engine::embedded::state::{EngineState, SetState, decode_settings, read_counts};
use crate::engine::embedded::write::txn::Txn;
use crate::lsm::keys::past_prefix;
use crate::lsm::{Damage, OrderedMap, Snapshot, WriteBatch};
use crate::model::{Row, SetChange, SetSettings, Unfinished};
use crate::util::{Millis, Span};

const STEP_BYTES: usize = 1 << 20;
const STEP_ROWS: usize = 100_000;

/// A set that `mend_catalog` found.
pub struct FoundSet {
    pub id: SetId,
    ttl: Option<Span>,
}

/// Gives each set that has data its settings, under a name of its own.
pub fn mend_catalog(store: &dyn OrderedMap, found: &[Damage]) -> Result<Vec<FoundSet>> {
    let snapshot = store.snapshot();
    let deleted = deleted_sets(&*snapshot).collect::<Result<BTreeSet<_>>>()?;
    let mut ids = BTreeSet::new();
    for space in [
        Space::Settings,
        Space::SettingsCopy,
        Space::Row,
        Space::Unfinished,
    ] {
        ids.extend(sets_in(&*snapshot, space)?);
    }

    // The record of the next id may be lost or old, and no id may be used again.
    let mut batch = WriteBatch::default();
    let highest = ids.union(&deleted).last().map_or(0, |&id| u64::from(id));
    let next = schema::read_number(&*snapshot, NEXT_SET_ID)?.unwrap_or(0);
    batch.put(NEXT_SET_ID, &next.max(highest + 1).to_le_bytes());
    batch.put(UPGRADED, &[]);

    let mut names = HashSet::new();
    let mut sets = Vec::new();
    // Newest first: of two sets with one name, the older was deleted.
    for &id in ids.iter().rev() {
        if deleted.contains(&id) {
            batch.delete(&Space::Settings.prefix(id));
            batch.delete(&Space::SettingsCopy.prefix(id));
            continue;
        }
        let recovered = format!("{RECOVERED}{id}");
        let mut settings = match surviving_settings(&*snapshot, id, found)? {
            Some(settings) => settings,
            None => SetChange::default().create(&recovered)?,
        };
        if !names.insert(settings.name.clone()) {
            settings.name = recovered;
        }
        write_settings(&mut batch, id, &settings);
        sets.push(FoundSet {
            id,
            ttl: settings.ttl,
        });
    }
    store.commit(&batch)?;
    Ok(sets)
}

/// The ids of the sets that have an entry in a space.
fn sets_in(snapshot: &dyn Snapshot, space: Space) -> Result<Vec<SetId>> {
    let prefix = [space as u8];
    let mut from = prefix.to_vec();
    let mut ids = Vec::new();
    while let Some((key, _)) = snapshot.scan_from(&prefix, &from).next().transpose()? {
        ids.push(schema::set_of(&key)?);
        from = past_prefix(&key[..PREFIX_LEN]);
    }
    Ok(ids)
}

/// Prefers the copy that no damage touched: where a block was lost, what is left may be older.
fn surviving_settings(
    snapshot: &dyn Snapshot,
    set: SetId,
    found: &[Damage],
) -> Result<Option<SetSettings>> {
    let mut spaces = [Space::Settings, Space::SettingsCopy];
    spaces.sort_by_key(|&space| found.iter().any(|damage| touches(damage, space, set)));
    for space in spaces {
        if let Some(stored) = snapshot.get(&space.prefix(set))? {
            return decode_settings(&stored).map(Some);
        }
    }
    Ok(None)
}

/// Makes a set's rows and its lease index agree, and empties its counts for [`recount`]. Whichever
/// of the two still knows of unfinished work keeps it.
pub fn mend_set(store: &dyn OrderedMap, set: &FoundSet, now: Millis) -> Result<()> {
    mend_from_index(store, set, now)?;

    let old = read_counts(&*store.snapshot(), set.id)?;
    // A sweep under a clock that was ahead would take every new row too, so it is taken back.
    if old.swept_through > now {
        mend_from_rows(store, set.id, Some(old.swept_through))?;
        reset_counts(store, set.id, old.as_of, 0)
    } else {
        mend_from_rows(store, set.id, None)?;
        reset_counts(store, set.id, old.as_of, old.swept_through)
    }
}

/// Gives a new row to each entry of the lease index that has none, and deletes each entry whose row
/// names another place, or no place.
fn mend_from_index(store: &dyn OrderedMap, set: &FoundSet, now: Millis) -> Result<()> {
    let new_row = Row {
        first_seen: now,
        expires_at: set.ttl.map(|ttl| schema::expiry_after(now, ttl.0)),
        ..Row::default()
    };
    let set = set.id;
    // The places of the rows that the present batch adds, which its snapshot does not show.
    let mut added = HashMap::new();
    edit(
        store,
        Space::Unfinished,
        set,
        |snapshot, batch, index_key, _| {
            if batch.op_count() == 0 {
                added.clear();
            }
            let (place, key) = Place::split(index_key)?;
            let row_key = schema::row_key(set, key);

            let place_in_row = if let Some(stored) = schema::read_row(snapshot, &row_key)? {
                stored.place
            } else if let Some(&place) = added.get(&row_key) {
                Some(place)
            } else {
                let stored = StoredRow {
                    row: new_row.clone(),
                    place: Some(place),
                };
                let mut value = Vec::new();
                stored.encode(&mut value);
                batch.put(&row_key, &value);
                added.insert(row_key, place);
                return Ok(());
            };
            // Prefixes are compared because the entry of a set-aside key does not have its turn.
            if place_in_row.is_none_or(|in_row| in_row.prefix(set) != place.prefix(set)) {
                batch.delete(index_key);
            }
            Ok(())
        },
    )
}

/// Gives a bare entry in the lease index to each unfinished row that has none. Also deletes the
/// rows that were swept through the time `undone_sweep`, which would otherwise come back.
fn mend_from_rows(store: &dyn OrderedMap, set: SetId, undone_sweep: Option<Millis>) -> Result<()> {
    edit(store, Space::Row, set, |snapshot, batch, row_key, value| {
        let stored = StoredRow::decode(value)?;
        if let Some(place) = stored.place {
            let index_key = [&place.prefix(set), &row_key[PREFIX_LEN..]].concat();
            if snapshot.get(&index_key)?.is_none() {
                let bare = Unfinished::new(place.holder, &[], "");
                batch.put(&index_key, &schema::encode_unfinished(&bare));
            }
        } else if undone_sweep.is_some_and(|through| stored.is_swept(through)) {
            batch.delete(row_key);
        }
        Ok(())
    })
}

/// Sets all of a set's counts to zero, and keeps only these two times.
fn reset_counts(
    store: &dyn OrderedMap,
    set: SetId,
    as_of: Millis,
    swept_through: Millis,
) -> Result<()> {
    for space in [Space::Expiry, Space::HolderCount] {
        edit(store, space, set, |_, batch, key, _| {
            batch.delete(key);
            Ok(())
        })?;
    }
    let counts = Counts {
        as_of,
        folded_through: swept_through,
        swept_through,
        ..Counts::default()
    };
    let mut batch = WriteBatch::default();
    batch.put(&Space::Counts.prefix(set), &counts.encode());
    store.commit(&batch)
}

/// Counts a set's rows, after `mend_set` has emptied its counts.
pub fn recount(engine: &EngineState, set: &Arc<SetState>) -> Result<()> {
    let swept_through = set.counts().swept_through;
    let mut rows = engine
        .store
        .snapshot()
        .scan(&Space::Row.prefix(set.id))
        .peekable();
    while rows.peek().is_some() {
        let mut txn = Txn::begin(engine);
        for pair in rows.by_ref().take(STEP_ROWS) {
            let (_, value) = pair?;
            let stored = StoredRow::decode(&value)?;
            if !stored.is_swept(swept_through) {
                txn.count_row(set, &stored);
            }
        }
        txn.commit()?;
    }
    Ok(())
}

/// Passes the key and value of each entry in a set's space to `change`, which adds writes to a
/// batch. Batches are committed as they fill, and the snapshot shows all but the present one.
fn edit(
    store: &dyn OrderedMap,
    space: Space,
    set: SetId,
    mut change: impl FnMut(&dyn Snapshot, &mut WriteBatch, &[u8], &[u8]) -> Result<()>,
) -> Result<()> {
    let mut entries = store.snapshot().scan(&space.prefix(set)).peekable();
    while entries.peek().is_some() {
        let snapshot = store.snapshot();
        let mut batch = WriteBatch::default();
        while batch.as_bytes().len() < STEP_BYTES
            && let Some((key, value)) = entries.next().transpose()?
        {
            change(&*snapshot, &mut batch, &key, &value)?;
        }
        if batch.op_count() > 0 {
            store.commit(&batch)?;
        }
    }
    Ok(())
}
