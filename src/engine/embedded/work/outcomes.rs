//! What a caller reports about unfinished keys: that they are done, have failed, or deserve
//! another try.

use std::collections::HashMap;
use std::sync::Arc;

use super::batch::{STEP_KEYS, WorkBatch};
use crate::Result;
use crate::engine::embedded::handle::EmbeddedSet;
use crate::engine::embedded::read::screen::Need;
use crate::engine::embedded::state::SetState;
use crate::engine::embedded::write::txn::{RowKey, Txn};
use crate::engine::embedded::write::writer::Grouping;
use crate::engine::set_aside::{self, Cause};
use crate::engine::{STEP_BYTES, STEP_ROWS};
use crate::model::{
    BatchBuilder, Failure, Holder, KeyBatch, LeaseId, MAX_KEY_BYTES, Unfinished, Versions,
};
use crate::util::Millis;

/// In steps, since each row is read and written again with whatever version it has.
pub async fn ack(handle: &EmbeddedSet, keys: Arc<KeyBatch>) -> Result<u64> {
    if keys.len() <= STEP_ROWS && keys.key_bytes() <= STEP_BYTES {
        return ack_step(handle, keys).await;
    }
    let (mut sent, mut acked) = (keys.expected_versions(), 0);
    loop {
        let mut step = BatchBuilder::new(&handle.set.rules, MAX_KEY_BYTES, STEP_ROWS, 0);
        let (mut versions, mut bytes) = (Versions::default(), 0);
        while step.positions() < STEP_ROWS
            && bytes < STEP_BYTES
            && let Some((index, version)) = sent.next()
        {
            step.push_stored(keys.key(index));
            versions.push(version.flatten());
            bytes += keys.key(index).len();
        }
        let mut step = step.finish();
        if step.is_empty() {
            return Ok(acked);
        }
        if keys.versions().is_some() {
            step.set_versions(versions);
        }
        acked += ack_step(handle, Arc::new(step)).await?;
    }
}

async fn ack_step(handle: &EmbeddedSet, keys: Arc<KeyBatch>) -> Result<u64> {
    let screen = handle.screen(&keys, Need::Row).await?;
    // The writer looks only at these, so that it reads no finished key from the disk.
    let mut is_unfinished = vec![false; keys.len()];
    for (index, stored) in screen.rows() {
        is_unfinished[index] = stored.place.is_some();
    }
    if !is_unfinished.contains(&true) {
        return Ok(0);
    }
    let bytes = keys.memory_bytes();
    let job = move |txn: &mut Txn<'_>, set: &Arc<SetState>| {
        let mut acked = 0;
        for (index, expected) in keys
            .expected_versions()
            .filter(|sent| is_unfinished[sent.0])
        {
            let at = RowKey::in_batch(set, &keys, index);
            if let Some(old) = txn.row(at, &screen, index)?
                && old.place.is_some()
                && expected.is_none_or(|version| version == old.version())
            {
                txn.write_row(at, Some(&old), Some((old.row.clone(), None)));
                acked += u64::from(old.is_live(txn.now));
            }
        }
        Ok(acked)
    };
    handle.write(Grouping::Grouped, bytes, job).await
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

/// Changes those of the keys that `holder` has with an expected version, and counts them.
fn change_held(
    handle: &EmbeddedSet,
    keys: &KeyBatch,
    holder: Holder,
    change: impl Fn(&mut Unfinished, Millis) + Clone + Send + 'static,
) -> Result<u64> {
    let (mut sent, mut changed) = (keys.expected_versions().peekable(), 0);
    while sent.peek().is_some() {
        let mut step = WorkBatch::begin(handle, STEP_BYTES)?;
        let mut expected = HashMap::<Vec<u8>, Vec<_>>::new();
        for (index, version) in sent.by_ref().take(STEP_KEYS) {
            let versions = expected.entry(keys.key(index).into()).or_default();
            if versions.is_empty() {
                step.add(keys.key(index), holder)?;
            }
            versions.push(version.map(|version| version.map(Box::<str>::from)));
            if !step.has_capacity(STEP_KEYS) {
                break;
            }
        }
        if step.key_count() == 0 {
            continue;
        }
        let (step, change) = (step.finish(), change.clone());
        let written = handle.write_blocking(Grouping::Grouped, move |txn, set| {
            let now = txn.now;
            step.write(txn, set, |key, row, unfinished| {
                let mut versions = expected[key].iter();
                let matches = versions.any(|sent| sent.as_ref().is_none_or(|v| *v == row.version));
                if matches {
                    change(unfinished, now);
                }
                matches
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
