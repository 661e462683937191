//! A request that carries keys: the limits on it, and the way in which the service reads it.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use super::budget::Permit;
use crate::Error;
use crate::engine::Verdict;
use crate::model::{BatchBuilder, KeyBatch, KeyKind, KeyRules, Versions, integer};

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub max_key_bytes: usize,
    pub max_payload_bytes: usize,
    pub max_keys: usize,
    /// How long a request waits for memory.
    pub overload_timeout: Duration,
}

impl Limits {
    pub const MAX_KEY_BYTES: usize = 16 << 10;
    pub const MAX_PAYLOAD_BYTES: usize = 64 << 10;
    pub const MAX_KEYS: usize = 100_000;

    /// The most bytes in one unfinished key's spelling and payload.
    pub(super) fn largest_entry(&self) -> usize {
        self.max_key_bytes + self.max_payload_bytes
    }
}

/// Keys in the form in which a caller has them, such as a JSON body. The service reads them only
/// once it has reserved their memory, and straight into a batch under the set's rules.
pub trait KeySource: Send + Sync + 'static {
    type Error: From<Error> + Send;

    /// The source's length in bytes, and a quick upper bound on its number of keys.
    fn size(&self) -> SourceSize;

    /// The exact number of keys, which may take longer to find than the bound.
    fn count(&self) -> usize {
        self.size().keys
    }

    /// A quick guess at which extras the source asks for. A wrong guess costs only time.
    fn extras(&self) -> Extras;

    /// Reads the source into a request. Admission may call this more than once.
    fn read(&self, spec: BatchSpec<'_>) -> Result<KeysRequest, Self::Error>;
}

/// How large a [`KeySource`] is, as far as that is known before it is read.
#[derive(Debug, Clone, Copy)]
pub struct SourceSize {
    pub bytes: usize,
    /// An upper bound on the keys that will be read from the source.
    pub keys: usize,
}

/// What makes a claim write more than a row for each key.
#[derive(Clone, Copy, Default)]
pub struct Extras {
    pub is_unfinished: bool,
    pub has_versions: bool,
}

/// A position whose key must be rejected because of its payload or its version.
pub struct Refusal {
    pub position: usize,
    /// What the caller is told.
    pub detail: String,
}

/// The batch that a source is to build: its rules, its limits and the positions to reject.
#[derive(Clone, Copy)]
pub struct BatchSpec<'a> {
    pub rules: &'a KeyRules,
    pub limits: &'a Limits,
    /// Decides how much capacity the batch starts with.
    pub(super) source_size: SourceSize,
    /// Sorted by position. It is empty when a source is first read.
    pub refusals: &'a [Refusal],
}

impl<'a> BatchSpec<'a> {
    /// An empty batch, with capacity for the source's keys.
    pub fn builder(self) -> BatchBuilder<'a> {
        let SourceSize { bytes, keys } = self.source_size;
        let key_bytes = match self.rules.kind {
            KeyKind::Integer => integer::STORED_BYTES * keys,
            KeyKind::Bytes | KeyKind::Url => bytes,
        };
        BatchBuilder::new(self.rules, self.limits.max_key_bytes, keys, key_bytes)
    }

    /// Rejects the builder's next position if it is among the refusals, and says whether it did.
    pub fn refuses_next(self, builder: &mut BatchBuilder<'_>) -> bool {
        let next = builder.positions();
        let Ok(found) = self
            .refusals
            .binary_search_by_key(&next, |refusal| refusal.position)
        else {
            return false;
        };
        builder.reject(self.refusals[found].detail.clone());
        true
    }
}

/// A source once it has been read. Each operation uses only some of the fields.
#[derive(Default)]
pub struct KeysRequest {
    pub keys: KeyBatch,
    /// Whether the request has one key in place of a list. A bad key then fails the request.
    pub single: bool,
    pub ttl: Option<Duration>,
    pub lease: Option<String>,
    /// JSON text, by position.
    pub payloads: Option<Vec<Option<Box<str>>>>,
    /// The versions by position, until admission moves them into `keys`.
    pub versions: Option<Versions>,
    /// The positions whose version is not text.
    pub bad_versions: Vec<usize>,
    pub queue: bool,
    pub reason: Option<Box<str>>,
    pub retry_after: Duration,
    pub no_retry: bool,
    /// What a removal may send in place of keys.
    pub prefix: Option<String>,
    /// What a requeue may send in place of keys.
    pub selection: Option<Selection>,
}

/// Which of the keys that are set aside to requeue.
pub enum Selection {
    All,
    /// Those with one of these reasons. `None` selects the keys that have no reason.
    Reasons(HashSet<Option<Box<str>>>),
}

/// The answer to a request with keys.
pub struct Answer<T, P = Permit> {
    pub value: T,
    /// The request's batch, which lists the rejected keys.
    pub keys: Arc<KeyBatch>,
    /// Whether the request had one key in place of a list.
    pub single: bool,
    /// The request's memory, which the caller keeps until it has passed the answer on. Merged
    /// claims have one permit between them, and `()` here.
    pub permit: P,
}

/// One value for each key sent, in order, with `None` for a rejected key.
pub type ByPosition<T> = Vec<Option<T>>;

impl Answer<()> {
    /// Gives back the request's memory. An operation that scans a set does so first and reserves
    /// its own, so that a request which needs the whole pool does not wait for the scan.
    pub(super) fn release_memory(&mut self) {
        drop(self.permit.split(self.permit.num_permits()));
    }
}

impl<P> Answer<(), P> {
    /// Moves a request's keys into an answer that has no value yet.
    pub(super) fn take_keys(request: &mut KeysRequest, permit: P) -> Self {
        Self {
            value: (),
            keys: Arc::new(std::mem::take(&mut request.keys)),
            single: request.single,
            permit,
        }
    }

    pub(super) fn with<T>(self, value: T) -> Answer<T, P> {
        Answer {
            value,
            keys: self.keys,
            single: self.single,
            permit: self.permit,
        }
    }

    /// Gives each position the value of its key. `values` follow the batch's distinct keys.
    pub(super) fn by_position<T: Clone>(self, values: &[T]) -> Answer<ByPosition<T>, P> {
        let value = self
            .keys
            .occurrences()
            .map(|occurrence| Some(values[occurrence?.index].clone()))
            .collect();
        self.with(value)
    }

    /// Like `by_position`, except that a repeated key is a duplicate after its first position.
    pub(super) fn new_at_first_position(
        self,
        verdicts: &[Verdict],
    ) -> Answer<ByPosition<Verdict>, P> {
        let value = Vec::from_iter(self.keys.new_at_first_position(|index| verdicts[index]));
        self.with(value)
    }
}
