//! The operations on one set, except those that scan it and those on leases and unfinished keys.

use std::sync::Arc;

use super::budget::Budget;
use super::request::{Answer, ByPosition, KeySource, Limits};
use super::roles::{Operation, Role};
use crate::engine::{Entry, KeySet, MAX_WORK_BYTES, Params};
use crate::model::{KeyBatch, KeyKind, SetInfo};
use crate::{Error, Result};

/// Any key may bring a payload with it, so a lookup asks the engine for at most this many at a
/// time.
const LOOKUP_STEP: usize = 128;

pub struct SetService<'a> {
    pub(super) set: Arc<dyn KeySet>,
    pub(super) role: Role,
    pub(super) limits: &'a Limits,
    pub(super) budget: &'a Budget,
}

impl SetService<'_> {
    /// Whether each key is stored. Exact.
    pub async fn check<S: KeySource>(
        &self,
        source: S,
    ) -> Result<Answer<ByPosition<bool>>, S::Error> {
        let (answer, _) = self.admit(Operation::Check, source).await?;
        let present = self.set.check(answer.keys.clone()).await?;
        Ok(answer.by_position(&present))
    }

    /// The filter's answer alone: `false` is certain.
    pub async fn maybe<S: KeySource>(
        &self,
        source: S,
    ) -> Result<Answer<ByPosition<bool>>, S::Error> {
        let (answer, _) = self.admit(Operation::Check, source).await?;
        let maybe = self.set.maybe(answer.keys.clone()).await?;
        Ok(answer.by_position(&maybe))
    }

    /// What is stored about each key.
    pub async fn lookup<S: KeySource>(
        &self,
        source: S,
    ) -> Result<Answer<ByPosition<Option<Arc<Entry>>>>, S::Error> {
        let (answer, _) = self.admit(Operation::Lookup, source).await?;
        let keys = &answer.keys;
        let mut repeats = vec![0; keys.len()];
        keys.places()
            .flatten()
            .for_each(|(index, _)| repeats[index] += 1);

        let (mut entries, mut payload_bytes) = (Vec::with_capacity(keys.len()), 0);
        let step_keys =
            (self.budget.largest() / 2 / self.limits.largest_entry()).clamp(1, LOOKUP_STEP);
        for start in (0..keys.len()).step_by(step_keys) {
            let step = (start..keys.len())
                .take(step_keys)
                .map(|index| keys.key(index));
            let step = KeyBatch::of_stored(self.set.rules(), step);
            for mut entry in self.set.lookup(Arc::new(step)).await? {
                if let Some(unfinished) = entry.as_mut().and_then(|entry| entry.unfinished.as_mut())
                {
                    unfinished.spelling = None;
                    let texts = [&unfinished.payload, &unfinished.reason]
                        .into_iter()
                        .flatten();
                    payload_bytes +=
                        texts.map(|text| text.len()).sum::<usize>() * repeats[entries.len()];
                }
                let version = entry
                    .as_ref()
                    .and_then(|entry| entry.row.version.as_deref());
                payload_bytes += version.map_or(0, str::len) * repeats[entries.len()];
                entries.push(entry.map(Arc::new));
            }
            if payload_bytes > MAX_WORK_BYTES {
                Err(Error::TooLarge(format!(
                    "these keys' payloads, versions and reasons come to more than {MAX_WORK_BYTES} bytes: look up fewer at once"
                )))?;
            }
        }
        Ok(answer.by_position(&entries))
    }

    /// Forgets the request's keys, or all under its prefix, and counts those that were stored.
    pub async fn remove<S: KeySource>(&self, source: S) -> Result<Answer<u64>, S::Error> {
        let (mut answer, request) = self.admit(Operation::Remove, source).await?;
        let removed = match &request.prefix {
            Some(prefix) => {
                // It has room of its own, and a request that needs this whole pool must not wait.
                drop(answer.permit.split(answer.permit.num_permits()));
                self.remove_prefix(prefix).await?
            }
            None => self.set.remove(answer.keys.clone()).await?,
        };
        Ok(answer.with(removed))
    }

    pub async fn rebuild(&self) -> Result<()> {
        self.role.authorise(Operation::Rebuild)?;
        self.set.rebuild().await
    }

    /// Like `info`, it needs only `ReadSet`, which `Service::set` has checked.
    pub async fn params(&self) -> Result<Params> {
        self.set.params().await
    }

    pub fn info(&self) -> SetInfo {
        self.set.settings().into()
    }

    pub fn key_kind(&self) -> KeyKind {
        self.set.rules().kind
    }
}
