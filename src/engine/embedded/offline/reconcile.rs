//! Brings a store that has lost entries back into agreement with itself. Rows and unfinished keys
//! are the truth, and all counts are worked out from them again. Every step can be run twice.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use crate::Result;
use crate::engine::embedded::background::garbage::deleted_sets;
use crate::engine::embedded::keys::catalog::write_settings;
use crate::engine::embedded::schema::{
    self, Counts, LAST_TIME, NEXT_SET_ID, PREFIX_LEN, Place, SetId, Space, StoredRow, UPGRADED,
};
use crate::engine::embedded::state::damage::{RECOVERED, lost_in};
use crate::engine::embedded::state::{EngineState, SetState, decode_settings, read_counts};
use crate::engine::embedded::write::txn::Txn;
use crate::lsm::keys::past_prefix;
use crate::lsm::{Damage, OrderedMap, Snapshot, WriteBatch};
use crate::model::{Row, SetChange, Unfinished};
use crate::util::{Millis, Span, millis};

const STEP_BYTES: usize = 1 << 20;
const STEP_ROWS: usize = 100_000;

/// Gives each set that has data its settings, under a name of its own. Returns the sets, each
/// with its `ttl`.
pub fn mend_catalog(
    store: &dyn OrderedMap,
    found: &[Damage],
) -> Result<Vec<(SetId, Option<Span>)>> {
    let (snapshot, mut batch) = (store.snapshot(), WriteBatch::default());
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
    let highest = ids.union(&deleted).last().map_or(0, |&id| u64::from(id));
    let next = schema::read_number(&*snapshot, NEXT_SET_ID)?.unwrap_or(0);
    batch.put(NEXT_SET_ID, &next.max(highest + 1).to_le_bytes());
    batch.put(UPGRADED, &[]);

    let (mut names, mut sets) = (HashSet::new(), Vec::new());
    // Of two sets with one name, the older was deleted.
    for &id in ids.iter().rev() {
        let mut spaces = [Space::Settings, Space::SettingsCopy];
        if deleted.contains(&id) {
            spaces
                .iter()
                .for_each(|space| batch.delete(&space.prefix(id)));
            continue;
        }
        // Where a block was lost, what is left may be older.
        spaces.sort_by_key(|&space| {
            found
                .iter()
                .any(|damage| lost_in(damage, space, id).is_some())
        });
        let stored = spaces
            .iter()
            .find_map(|space| snapshot.get(&space.prefix(id)).transpose());
        let recovered = format!("{RECOVERED}{id}");
        let mut settings = match stored {
            Some(stored) => decode_settings(&stored?)?,
            None => SetChange::default().create(&recovered)?,
        };
        if !names.insert(settings.name.clone()) {
            settings.name = recovered;
        }
        write_settings(&mut batch, id, &settings);
        sets.push((id, settings.ttl));
    }
    store.commit(&batch).map(|()| sets)
}

fn sets_in(snapshot: &dyn Snapshot, space: Space) -> Result<Vec<SetId>> {
    let (prefix, mut from, mut ids) = ([space as u8], vec![space as u8], Vec::new());
    while let Some((key, _)) = snapshot.scan_from(&prefix, &from).next().transpose()? {
        ids.push(schema::set_of(&key)?);
        from = past_prefix(&key[..PREFIX_LEN]);
    }
    Ok(ids)
}

/// Makes a set's rows and its lease index agree, and empties its counts for [`recount`]. Whichever
/// of the two still knows of unfinished work keeps it.
pub fn mend_set(store: &dyn OrderedMap, set: SetId, ttl: Option<Span>, now: Millis) -> Result<()> {
    let mut given_rows = HashMap::new();
    edit(
        store,
        Space::Unfinished,
        set,
        |snapshot, batch, index_key, _| {
            let (place, key) = Place::split(index_key)?;
            let row_key = schema::row_key(set, key);
            if batch.op_count() == 0 {
                given_rows.clear();
            }
            let stored = schema::read_row(snapshot, &row_key)?.map(|stored| stored.place);
            match stored.or(given_rows.get(&row_key).copied()) {
                Some(its) if its.is_some_and(|its| its.prefix(set) == place.prefix(set)) => {}
                Some(_) => batch.delete(index_key),
                None => {
                    let (row, mut value) = (
                        Row {
                            first_seen: now,
                            expires_at: ttl
                                .map(|ttl| now.saturating_add(millis(ttl.0)).min(LAST_TIME)),
                            ..Row::default()
                        },
                        Vec::new(),
                    );
                    StoredRow {
                        row,
                        place: Some(place),
                    }
                    .encode(&mut value);
                    batch.put(&row_key, &value);
                    given_rows.insert(row_key, Some(place));
                }
            }
            Ok(())
        },
    )?;

    let old = read_counts(&*store.snapshot(), set)?;
    // A sweep under a clock that was ahead would take every new row too.
    let swept_through = if old.swept_through > now {
        0
    } else {
        old.swept_through
    };
    edit(store, Space::Row, set, |snapshot, batch, row_key, value| {
        let stored = StoredRow::decode(value)?;
        if let Some(place) = stored.place {
            let index_key = [&place.prefix(set), &row_key[PREFIX_LEN..]].concat();
            if snapshot.get(&index_key)?.is_none() {
                let bare = Unfinished::new(place.holder, &[], "");
                batch.put(&index_key, &schema::encode_unfinished(&bare));
            }
        } else if swept_through < old.swept_through && stored.is_swept(old.swept_through) {
            batch.delete(row_key);
        }
        Ok(())
    })?;

    for space in [Space::Expiry, Space::HolderCount] {
        edit(store, space, set, |_, batch, key, _| {
            batch.delete(key);
            Ok(())
        })?;
    }
    let counts = Counts {
        as_of: old.as_of,
        folded_through: swept_through,
        swept_through,
        ..Counts::default()
    };
    let mut batch = WriteBatch::default();
    batch.put(&Space::Counts.prefix(set), &counts.encode());
    store.commit(&batch)
}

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
            let stored = StoredRow::decode(&pair?.1)?;
            if !stored.is_swept(swept_through) {
                txn.count_row(set, &stored);
            }
        }
        txn.commit()?;
    }
    Ok(())
}

/// Passes each entry of a set's space to `change`, with the store as of the last step.
fn edit(
    store: &dyn OrderedMap,
    space: Space,
    set: SetId,
    mut change: impl FnMut(&dyn Snapshot, &mut WriteBatch, &[u8], &[u8]) -> Result<()>,
) -> Result<()> {
    let mut entries = store.snapshot().scan(&space.prefix(set)).peekable();
    while entries.peek().is_some() {
        let (snapshot, mut batch) = (store.snapshot(), WriteBatch::default());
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
