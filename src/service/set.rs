//! [`SetService`], with the operations that check, look up and remove keys or describe the set.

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

/// One set, as one caller may use it. Its other operations are in `claim.rs`, `work.rs` and
/// `inspect.rs`.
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
        self.role.authorise(Operation::Check)?;
        let (answer, _) = self.admit(Operation::Check, source).await?;
        let present = self.set.check(answer.keys.clone()).await?;
        Ok(answer.by_position(&present))
    }

    /// The filter's answer alone: `false` is certain.
    pub async fn maybe<S: KeySource>(
        &self,
        source: S,
    ) -> Result<Answer<ByPosition<bool>>, S::Error> {
        self.role.authorise(Operation::Check)?;
        let (answer, _) = self.admit(Operation::Check, source).await?;
        let maybe = self.set.maybe(answer.keys.clone()).await?;
        Ok(answer.by_position(&maybe))
    }

    /// What is stored about each key.
    pub async fn lookup<S: KeySource>(
        &self,
        source: S,
    ) -> Result<Answer<ByPosition<Option<Arc<Entry>>>>, S::Error> {
        self.role.authorise(Operation::Lookup)?;
        let (answer, _) = self.admit(Operation::Lookup, source).await?;
        let keys = &answer.keys;

        // The answer repeats a key's entry at each of its positions.
        let mut times_sent = vec![0; keys.len()];
        for occurrence in keys.occurrences().flatten() {
            times_sent[occurrence.index] += 1;
        }

        let entries_that_fit = self.budget.largest() / 2 / self.limits.largest_entry();
        let step_keys = entries_that_fit.clamp(1, LOOKUP_STEP);
        let mut entries = Vec::with_capacity(keys.len());
        let mut answer_bytes = 0;
        for start in (0..keys.len()).step_by(step_keys) {
            let indexes = start..keys.len().min(start + step_keys);
            let step = KeyBatch::of_stored(self.set.rules(), indexes.map(|index| keys.key(index)));
            for mut entry in self.set.lookup(Arc::new(step)).await? {
                if let Some(entry) = &mut entry {
                    // The answer does not show the spelling, so free it now.
                    if let Some(unfinished) = &mut entry.unfinished {
                        unfinished.spelling = None;
                    }
                    answer_bytes += text_bytes(entry) * times_sent[entries.len()];
                }
                entries.push(entry.map(Arc::new));
            }
            if answer_bytes > MAX_WORK_BYTES {
                return Err(Error::TooLarge(format!(
                    "these keys' payloads, versions and reasons come to more than {MAX_WORK_BYTES} bytes: look up fewer at once"
                )).into());
            }
        }
        Ok(answer.by_position(&entries))
    }

    /// Forgets the request's keys, or all under its prefix, and counts those that were stored.
    pub async fn remove<S: KeySource>(&self, source: S) -> Result<Answer<u64>, S::Error> {
        self.role.authorise(Operation::Remove)?;
        let (mut answer, request) = self.admit(Operation::Remove, source).await?;
        let removed = match &request.prefix {
            Some(prefix) => {
                answer.release_memory();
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

    /// Like `info`, this needs only `ReadSet`, which `Service::set` has checked.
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

/// The length of an entry's version, payload and reason together.
fn text_bytes(entry: &Entry) -> usize {
    let mut bytes = entry.row.version.as_deref().map_or(0, str::len);
    if let Some(unfinished) = &entry.unfinished {
        bytes += unfinished.payload.as_deref().map_or(0, str::len);
        bytes += unfinished.reason.as_deref().map_or(0, str::len);
    }
    bytes
}
