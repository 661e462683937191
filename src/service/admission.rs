//! Admission.

use std::sync::Arc;

pub use super::budget::{BodyCharge, BodyPool, Budget, LARGE_BODY, Permit, overloaded, shrink};
use super::request::{Answer, BatchSpec, KeySource, KeysRequest, Limits};
use super::roles::Operation;
use super::set::SetService;
use super::{columns, cost};
use crate::model::KeyRules;
use crate::util::blocking;
use crate::{Error, Result};

impl SetService<'_> {
    /// Authorises the caller, reserves the memory that the request will expand to, and reads it.
    /// The keys come back in an answer that has no value yet, beside the rest of the request.
    pub(super) async fn admit<S: KeySource>(
        &self,
        operation: Operation,
        source: S,
    ) -> Result<(Answer<()>, KeysRequest), S::Error> {
        self.role.authorise(operation)?;
        let size @ (bytes, _) = self.size(&source, self.budget.largest());
        let estimate = self.estimate(operation, [(&source, size)])?;
        let source = Arc::new(source);
        let read_once = || {
            let (source, set, limits) = (source.clone(), self.set.clone(), *self.limits);
            let read = move || read(&*source, set.rules(), &limits, size);
            async move {
                if bytes <= LARGE_BODY {
                    return read();
                }
                // The permits bound how many of these run at once.
                blocking(move || Ok(read())).await?
            }
        };
        let cost = |request: &KeysRequest| cost::of(operation, self.limits, request);
        let (mut request, permit) = self.reserve_and_read(estimate, read_once, cost).await?;
        Ok((Answer::take_keys(&mut request, permit), request))
    }

    /// Reads under a permit for `reserved` bytes, and gets a larger one if the `cost` of what was read
    /// is more. It never waits while it holds memory, so it may have to read again.
    pub(super) async fn reserve_and_read<T, E: From<Error>, F: Future<Output = Result<T, E>>>(
        &self,
        mut reserved: usize,
        read: impl Fn() -> F,
        cost: impl Fn(&T) -> usize,
    ) -> Result<(T, Permit), E> {
        loop {
            let permit = self.budget.reserve(reserved).await?;
            let request = read().await?;
            let needed = cost(&request);
            if needed <= reserved {
                return Ok((request, permit));
            }
            drop(permit);
            if let Some(permit) = self.budget.try_reserve(needed)? {
                return Ok((request, permit));
            }
            reserved = needed;
        }
    }

    /// A source's bytes, and the most keys that will be read from it. They are counted exactly if a
    /// quick bound would not fit in `room`.
    pub(super) fn size(&self, source: &impl KeySource, room: usize) -> (usize, usize) {
        let (bytes, keys) = source.size();
        let size = |keys: usize| (bytes, keys.min(self.limits.max_keys));
        let fits = |keys| cost::of_reading(self.key_kind(), size(keys)) <= room;
        if fits(keys) || !fits(0) {
            return size(keys);
        }
        size(source.count())
    }

    /// What to reserve for reading sources of these sizes. A guess at their work refuses none.
    pub(super) fn estimate<'s, S: KeySource>(
        &self,
        operation: Operation,
        sources: impl IntoIterator<Item = (&'s S, (usize, usize))>,
    ) -> Result<usize> {
        let (kind, mut reading, mut all) = (self.key_kind(), 0, 0);
        for (source, size) in sources {
            reading += cost::of_reading(kind, size);
            all += cost::estimate(operation, kind, self.limits, size, source.extras());
        }
        self.budget.check_fits(reading)?;
        Ok(all.min(self.budget.largest()))
    }
}

pub(super) fn read<S: KeySource>(
    source: &S,
    rules: &KeyRules,
    limits: &Limits,
    size: (usize, usize),
) -> Result<KeysRequest, S::Error> {
    let mut spec = BatchSpec {
        rules,
        limits,
        size,
        refusals: &[],
    };
    let mut request = source.read(spec)?;
    // A bad payload or version rejects its key. It may follow the keys, so that takes a second
    // reading.
    let refusals = columns::refusals(&request, limits.max_payload_bytes)?;
    if !refusals.is_empty() {
        drop(request);
        spec.refusals = &refusals;
        request = source.read(spec)?;
    }
    if let Some(versions) = request.versions.take() {
        request.keys.set_versions(versions);
    }
    match request.keys.rejected() {
        [rejected] if request.single => Err(Error::Invalid(rejected.detail.to_string()).into()),
        _ => Ok(request),
    }
}
