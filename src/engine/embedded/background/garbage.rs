//! Tells the store what its merges may drop: the rows that are swept, and all of deleted sets.

use std::sync::Arc;

use crate::Result;
use crate::engine::embedded::schema::{self, SetId, Space, StoredRow};
use crate::engine::embedded::state::EngineState;
use crate::engine::embedded::write::writer::{Grouping, Writer};
use crate::lsm::{Garbage, Snapshot};
use crate::util::Millis;

/// Both lists ascend by id.
struct SetGarbage {
    deleted: Vec<SetId>,
    swept_through: Vec<(SetId, Millis)>,
}

impl Garbage for SetGarbage {
    #[inline]
    fn covers(&self, first: &[u8], last: &[u8]) -> bool {
        !self.deleted.is_empty()
            && Space::CONTENTS
                .iter()
                .any(|&space| first.first() == Some(&(space as u8)))
            && first.get(..schema::PREFIX_LEN) == last.get(..schema::PREFIX_LEN)
            && schema::set_of(first).is_ok_and(|set| self.deleted.binary_search(&set).is_ok())
    }

    #[inline]
    fn has_expired(&self, key: &[u8], value: &[u8]) -> bool {
        let is_swept = || {
            let set = schema::set_of(key).ok()?;
            let at = self
                .swept_through
                .binary_search_by_key(&set, |it| it.0)
                .ok()?;
            Some(
                StoredRow::decode(value)
                    .ok()?
                    .is_swept(self.swept_through[at].1),
            )
        };
        !self.swept_through.is_empty() && key[0] == Space::Row as u8 && is_swept() == Some(true)
    }
}

/// It rests only on what is committed, so a crash cannot make a dropped entry matter again.
pub fn publish(engine: &EngineState) {
    let sets = engine.all_sets().into_iter();
    let swept = sets.map(|set| (set.id, set.counts().swept_through));
    let mut swept_through = Vec::from_iter(swept.filter(|&(_, through)| through > 0));
    swept_through.sort_unstable();
    engine.store.set_garbage(Arc::new(SetGarbage {
        // Past a damaged block, sets only keep their space.
        deleted: deleted_sets(&*engine.store.snapshot())
            .map_while(Result::ok)
            .collect(),
        swept_through,
    }));
}

/// Deletes the marks of the deleted sets of which nothing is left.
pub fn forget_cleared_sets(engine: &EngineState, writer: &Writer) -> Result<()> {
    let (snapshot, mut cleared) = (engine.store.snapshot(), Vec::new());
    for set in deleted_sets(&*snapshot) {
        let set = set?;
        let is_empty = |space: &Space| snapshot.scan(&space.prefix(set)).next().is_none();
        cleared.extend(Space::CONTENTS.iter().all(is_empty).then_some(set));
    }
    drop(snapshot);
    writer.submit_and_block(Grouping::Grouped, move |txn| {
        (cleared.iter()).for_each(|&set| txn.batch.delete(&Space::Dropped.prefix(set)));
        Ok(())
    })
}

pub fn deleted_sets(snapshot: &dyn Snapshot) -> impl Iterator<Item = Result<SetId>> + use<> {
    let marks = snapshot.scan(&[Space::Dropped as u8]);
    marks.map(|pair| schema::set_of(&pair?.0))
}
