//! What a caller reports about unfinished keys: that they are done, have failed, or deserve
//! another try.

use std::collections::HashMap;
use std::sync::Arc;

use super::batch::{STEP_KEYS, WorkBatch};
use crate::Result;
use crate::engine::embedded::handle::EmbeddedSet;
use crate::engine::embedded::read::screen::Need;
use crate::engine::embedded::state::SetState;
use crate::engine::embedded::write::room::{self, Demand, entry_bytes};
use crate::engine::embedded::write::txn::{RowKey, Txn};
use crate::engine::embedded::write::writer::Grouping;
use crate::engine::set_aside::{self, Cause};
use crate::engine::{STEP_BYTES, STEP_ROWS};
use crate::lsm::Purpose;
use crate::model::{
    BatchBuilder, Failure, Holder, KeyBatch, LeaseId, MAX_KEY_BYTES, Unfinished, Versions,
};
use crate::util::Millis;

/// A large acknowledgement goes in steps, since each row is read and written again with whatever
/// version it has.
pub async fn ack(handle: &EmbeddedSet, keys: Arc<KeyBatch>) -> Result<u64> {
    let step_bytes = || room::step_bytes(&handle.engine, Purpose::Free, STEP_BYTES);
    if keys.len() <= STEP_ROWS && keys.key_bytes() <= step_bytes() {
        return ack_step(handle, keys).await;
    }
    let mut sent = keys.expected_versions();
    let mut acked = 0;
    loop {
        let mut builder = BatchBuilder::new(&handle.set.rules, MAX_KEY_BYTES, STEP_ROWS, 0);
        let mut versions = Versions::default();
        let mut bytes = 0;
        let step_bytes = step_bytes();
        while builder.positions() < STEP_ROWS
            && bytes < step_bytes
            && let Some((index, version)) = sent.next()
        {
            builder.push_stored(keys.key(index));
            versions.push(version.flatten());
            bytes += keys.key(index).len();
        }

        let mut step_keys = builder.finish();
        if step_keys.is_empty() {
            return Ok(acked);
        }
        if keys.versions().is_some() {
            step_keys.set_versions(versions);
        }
        acked += ack_step(handle, Arc::new(step_keys)).await?;
    }
}

async fn ack_step(handle: &EmbeddedSet, keys: Arc<KeyBatch>) -> Result<u64> {
    let screen = handle.screen(&keys, Need::Row).await?;
    // The writer looks only at the unfinished keys, so that it reads no finished key from the disk.
    let mut is_unfinished = vec![false; keys.len()];
    for (index, stored) in screen.rows() {
        is_unfinished[index] = stored.place.is_some();
    }
    if !is_unfinished.contains(&true) {
        return Ok(0);
    }
    let demand = Demand::Room(Purpose::Free, 2 * entry_bytes(&keys));
    let job = move |txn: &mut Txn<'_>, set: &Arc<SetState>| {
        let mut acked = 0;
        for (index, expected) in keys.expected_versions() {
            if !is_unfinished[index] {
                continue;
            }
            let at = RowKey::in_batch(set, &keys, index);
            if let Some(old) = txn.row(at, &screen, index)?
                && old.place.is_some()
                && expected.is_none_or(|version| version == old.version())
            {
                txn.write_row(at, Some(&old), Some((old.row.clone(), None)));
                if old.is_live(txn.now) {
                    acked += 1;
                }
            }
        }
        Ok(acked)
    };
    handle.write(Grouping::Grouped, demand, job).await
}

pub fn fail(
    handle: &EmbeddedSet,
    keys: &KeyBatch,
    lease: LeaseId,
    failure: Failure,
) -> Result<u64> {
    handle.set.check_lease(lease, handle.engine.now())?;
    let max_attempts = handle.engine.options.max_attempts;
    let fail = move |key: &mut Unfinished, now| key.fail(&failure, max_attempts, now);
    change_held(handle, keys, Holder::Lease(lease), fail)
}

pub fn requeue(handle: &EmbeddedSet, keys: &KeyBatch) -> Result<u64> {
    change_held(handle, keys, Holder::SetAside, Unfinished::requeue)
}

/// The version that a caller expects a key to have. `None` accepts any, and `Some(None)` only a key
/// without one.
type ExpectedVersion = Option<Option<Box<str>>>;

/// Changes those of the keys that `holder` has with an expected version, and counts them.
fn change_held(
    handle: &EmbeddedSet,
    keys: &KeyBatch,
    holder: Holder,
    change: impl Fn(&mut Unfinished, Millis) + Clone + Send + 'static,
) -> Result<u64> {
    let mut sent = keys.expected_versions().peekable();
    let mut changed = 0;
    while sent.peek().is_some() {
        let mut batch = WorkBatch::begin(handle, STEP_BYTES)?;
        // A key may be sent several times, with different versions.
        let mut expected = HashMap::<Vec<u8>, Vec<ExpectedVersion>>::new();
        for (index, version) in sent.by_ref().take(STEP_KEYS) {
            let versions = expected.entry(keys.key(index).into()).or_default();
            if versions.is_empty() {
                batch.add(keys.key(index), holder)?;
            }
            versions.push(version.map(|version| version.map(Box::from)));
            if !batch.has_capacity(STEP_KEYS) {
                break;
            }
        }
        if batch.key_count() == 0 {
            continue;
        }

        let pending = batch.finish();
        let change = change.clone();
        let written =
            handle.write_blocking(Grouping::Grouped, pending.demand(), move |txn, set| {
                let now = txn.now;
                pending.write(txn, set, |key, row, unfinished| {
                    let accepts = |expected: &ExpectedVersion| match expected {
                        Some(version) => *version == row.version,
                        None => true,
                    };
                    let is_expected = expected[key].iter().any(accepts);
                    if is_expected {
                        change(unfinished, now);
                    }
                    is_expected
                })
            })?;
        set_aside::log(
            &handle.set.settings().name,
            written.set_aside,
            Cause::Failure,
        );
        changed += written.keys;
    }
    Ok(changed)
}
