//! Admission: reserving the memory that a request with keys will expand to, and reading the
//! request.
//!
//! The memory is reserved first, on an estimate from the source's size. `cost.rs` does the sums,
//! and `budget.rs` gives out the memory. Each operation authorises its caller before it admits
//! anything.

use std::future::ready;
use std::sync::Arc;

use super::budget::{LARGE_BODY, Permit};
use super::request::{Answer, BatchSpec, KeySource, KeysRequest, Limits, SourceSize};
use super::roles::Operation;
use super::set::SetService;
use super::{columns, cost};
use crate::model::KeyRules;
use crate::util::blocking;
use crate::{Error, Result};

impl SetService<'_> {
    /// Reserves a request's memory and reads the request. The keys and the permit come back in an
    /// answer that has no value yet, beside the rest of the request.
    pub(super) async fn admit<S: KeySource>(
        &self,
        operation: Operation,
        source: S,
    ) -> Result<(Answer<()>, KeysRequest), S::Error> {
        let size = self.measure(&source, self.budget.largest());
        let estimate = self.estimate(operation, &[(&source, size)])?;

        let source = Arc::new(source);
        let read = || {
            let source = source.clone();
            let set = self.set.clone();
            let limits = *self.limits;
            let read_now = move || read_request(&*source, set.rules(), &limits, size);
            async move {
                if size.bytes <= LARGE_BODY {
                    return read_now();
                }
                // The permits bound how many large sources are read at once.
                blocking(move || Ok(read_now())).await?
            }
        };
        let cost_of = |request: &KeysRequest| cost::of_request(operation, self.limits, request);

        let (mut request, permit) = self.reserve_and_read(estimate, read, cost_of).await?;
        Ok((Answer::take_keys(&mut request, permit), request))
    }

    /// Admits the claims of a merged request, and reads them on this thread. They share one permit,
    /// because claims that each held a part of the memory could wait for each other.
    pub(super) async fn admit_merged<S: KeySource>(
        &self,
        claims: &[(S, String)],
    ) -> Result<(Vec<KeysRequest>, Permit), S::Error> {
        let memory_each = self.budget.largest() / claims.len().max(1);
        let mut sources = Vec::with_capacity(claims.len());
        for (source, _idempotency_key) in claims {
            sources.push((source, self.measure(source, memory_each)));
        }
        let estimate = self.estimate(Operation::Claim, &sources)?;

        let read = || {
            let requests = sources
                .iter()
                .map(|&(source, size)| read_request(source, self.set.rules(), self.limits, size));
            ready(requests.collect())
        };
        let cost_of = |requests: &Vec<KeysRequest>| {
            requests
                .iter()
                .map(|request| cost::of_request(Operation::Claim, self.limits, request))
                .sum()
        };

        self.reserve_and_read(estimate, read, cost_of).await
    }

    /// Calls `read` under a permit for `reserved` bytes. If the result costs more than that, it
    /// gets a larger permit. A request never waits while it holds memory, so if that permit is not
    /// free at once, the result is dropped and read again after the wait.
    async fn reserve_and_read<T, E: From<Error>, F: Future<Output = Result<T, E>>>(
        &self,
        mut reserved: usize,
        read: impl Fn() -> F,
        cost_of: impl Fn(&T) -> usize,
    ) -> Result<(T, Permit), E> {
        loop {
            let permit = self.budget.reserve(reserved).await?;
            let request = read().await?;
            let needed = cost_of(&request);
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

    /// A source's size. Its keys are counted exactly only where that may decide whether it fits in
    /// `memory` bytes. Otherwise the source's quick bound is used.
    fn measure(&self, source: &impl KeySource, memory: usize) -> SourceSize {
        let SourceSize {
            bytes,
            keys: quick_bound,
        } = source.size();
        let size_with = |keys: usize| SourceSize {
            bytes,
            keys: keys.min(self.limits.max_keys),
        };
        let fits_with = |keys| cost::of_reading(self.key_kind(), size_with(keys)) <= memory;
        if fits_with(quick_bound) || !fits_with(0) {
            return size_with(quick_bound);
        }
        size_with(source.count())
    }

    /// The bytes to reserve before these sources are read. It fails only if reading them cannot
    /// fit. The cost of their work is still a guess, so that is capped and refuses no request.
    fn estimate<S: KeySource>(
        &self,
        operation: Operation,
        sources: &[(&S, SourceSize)],
    ) -> Result<usize> {
        let kind = self.key_kind();
        let mut for_reading = 0;
        let mut total = 0;
        for &(source, size) in sources {
            for_reading += cost::of_reading(kind, size);
            total += cost::estimate(operation, kind, self.limits, size, source.extras());
        }
        self.budget.check_fits(for_reading)?;
        Ok(total.min(self.budget.largest()))
    }
}

/// Reads a source into a batch, and checks the payloads and versions that come with its keys.
fn read_request<S: KeySource>(
    source: &S,
    rules: &KeyRules,
    limits: &Limits,
    source_size: SourceSize,
) -> Result<KeysRequest, S::Error> {
    let mut spec = BatchSpec {
        rules,
        limits,
        source_size,
        refusals: &[],
    };
    let mut request = source.read(spec)?;

    // A bad payload or version rejects its key. It may come after the keys in the source, when the
    // key is already in the batch, so the source is read again with the refusals known.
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
