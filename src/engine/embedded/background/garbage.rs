//! Tells the store what its merges may drop: the rows that are swept, and all of deleted sets.

use std::sync::Arc;

use crate::Result;
use crate::engine::embedded::schema::{self, SetId, Space, StoredRow};
use crate::engine::embedded::state::EngineState;
use crate::engine::embedded::write::room::{Demand, ENTRY_BYTES};
use crate::engine::embedded::write::writer::{Grouping, Writer};
use crate::lsm::{Garbage, Purpose, Snapshot};
use crate::util::Millis;

/// Both lists ascend by id.
struct SetGarbage {
    deleted: Vec<SetId>,
    swept_through: Vec<(SetId, Millis)>,
}

impl Garbage for SetGarbage {
    #[inline]
    fn covers(&self, first: &[u8], last: &[u8]) -> bool {
        if self.deleted.is_empty() {
            return false;
        }
        let is_space_of_first = |&space: &Space| first.first() == Some(&(space as u8));
        Space::CONTENTS.iter().any(is_space_of_first)
            && first.get(..schema::PREFIX_LEN) == last.get(..schema::PREFIX_LEN)
            && schema::set_of(first).is_ok_and(|set| self.deleted.binary_search(&set).is_ok())
    }

    #[inline]
    fn has_expired(&self, key: &[u8], value: &[u8]) -> bool {
        if self.swept_through.is_empty() || key[0] != Space::Row as u8 {
            return false;
        }
        let Ok(set) = schema::set_of(key) else {
            return false;
        };
        let Ok(nth) = self.swept_through.binary_search_by_key(&set, |&(id, _)| id) else {
            return false;
        };
        let (_, through) = self.swept_through[nth];
        StoredRow::decode(value).is_ok_and(|row| row.is_swept(through))
    }
}

/// Gives the store the present rule. The rule rests only on what is committed, so a crash cannot
/// make a dropped entry matter again.
pub fn publish(engine: &EngineState) {
    let mut swept_through = Vec::new();
    for set in engine.all_sets() {
        let through = set.counts().swept_through;
        if through > 0 {
            swept_through.push((set.id, through));
        }
    }
    swept_through.sort_unstable();

    // A deleted set whose mark lies past a damaged block keeps its disk space until a retry.
    let deleted = deleted_sets(&*engine.store.snapshot())
        .map_while(Result::ok)
        .collect();
    engine.store.set_garbage(Arc::new(SetGarbage {
        deleted,
        swept_through,
    }));
}

/// Deletes the marks of the deleted sets of which nothing is left.
pub fn forget_cleared_sets(engine: &EngineState, writer: &Writer) -> Result<()> {
    let snapshot = engine.store.snapshot();
    let mut cleared = Vec::new();
    for set in deleted_sets(&*snapshot) {
        let set = set?;
        let is_empty = |space: &Space| snapshot.scan(&space.prefix(set)).next().is_none();
        if Space::CONTENTS.iter().all(is_empty) {
            cleared.push(set);
        }
    }
    drop(snapshot);
    if cleared.is_empty() {
        return Ok(());
    }

    let demand = Demand::Room(Purpose::Free, cleared.len() * ENTRY_BYTES);
    writer.submit_and_block(Grouping::Grouped, demand, move |txn| {
        for set in cleared {
            txn.batch.delete(&Space::Dropped.prefix(set));
        }
        Ok(())
    })
}

pub fn deleted_sets(snapshot: &dyn Snapshot) -> impl Iterator<Item = Result<SetId>> + use<> {
    let marks = snapshot.scan(&[Space::Dropped as u8]);
    marks.map(|pair| {
        let (key, _) = pair?;
        schema::set_of(&key)
    })
}
