//! A request that carries keys: the limits on it, and the way in which the service reads it.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use super::budget::Permit;
use crate::Error;
use crate::engine::Verdict;
use crate::model::{BatchBuilder, KeyBatch, KeyKind, KeyRules, Versions};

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

    /// Its length in bytes, and a number of keys that it does not exceed.
    fn size(&self) -> (usize, usize);

    /// The number of its keys, which may take longer to tell.
    fn count(&self) -> usize {
        self.size().1
    }

    /// What it seems to ask for. A wrong guess costs only time.
    fn extras(&self) -> Extras;

    fn read(&self, spec: BatchSpec<'_>) -> Result<KeysRequest, Self::Error>;
}

/// What makes a claim write more than a row for each key.
#[derive(Clone, Copy, Default)]
pub struct Extras {
    pub is_unfinished: bool,
    pub has_versions: bool,
}

/// A position whose key must be rejected, and why.
pub type Refusal = (usize, String);

/// What a source needs in order to fill a batch.
#[derive(Clone, Copy)]
pub struct BatchSpec<'a> {
    pub rules: &'a KeyRules,
    pub limits: &'a Limits,
    pub(super) size: (usize, usize),
    /// By ascending position.
    pub refusals: &'a [Refusal],
}

impl<'a> BatchSpec<'a> {
    pub fn builder(self) -> BatchBuilder<'a> {
        let (bytes, keys) = self.size;
        let is_integer = self.rules.kind == KeyKind::Integer;
        let room = if is_integer { 8 * keys } else { bytes };
        BatchBuilder::new(self.rules, self.limits.max_key_bytes, keys, room)
    }

    /// Rejects the builder's next position if it is among the refusals, and says whether it did.
    pub fn refuses_next(self, builder: &mut BatchBuilder<'_>) -> bool {
        let found = (self.refusals).binary_search_by_key(&builder.positions(), |refusal| refusal.0);
        if let Ok(at) = found {
            builder.reject(self.refusals[at].1.clone());
        }
        found.is_ok()
    }
}

#[derive(Default)]
pub struct KeysRequest {
    pub keys: KeyBatch,
    /// Whether it has one key in place of a list. A bad key then fails the request.
    pub single: bool,
    pub ttl: Option<Duration>,
    pub lease: Option<String>,
    /// JSON text, by position.
    pub payloads: Option<Vec<Option<Box<str>>>>,
    /// By position. The service moves them into `keys`.
    pub versions: Option<Versions>,
    /// The positions whose version is not text.
    pub bad_versions: Vec<usize>,
    pub queue: bool,
    pub reason: Option<Box<str>>,
    pub retry_after: Duration,
    pub no_retry: bool,
    /// In a removal, in place of keys.
    pub prefix: Option<String>,
    /// In a requeue, in place of keys.
    pub selection: Option<Selection>,
}

/// Which of the keys that are set aside to requeue.
pub enum Selection {
    All,
    /// `None` stands for no reason.
    Reasons(HashSet<Option<Box<str>>>),
}

/// The answer to a request with keys.
pub struct Answer<T, P = Permit> {
    pub value: T,
    /// Knows which keys were rejected.
    pub keys: Arc<KeyBatch>,
    pub single: bool,
    /// The request's memory, which the caller keeps until it has passed the answer on. Merged
    /// claims have one permit between them, and `()` here.
    pub permit: P,
}

/// One value for each key sent, in order, with `None` for a rejected key.
pub type ByPosition<T> = Vec<Option<T>>;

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
        let places = self.keys.places();
        let value = places.map(|place| Some(values[place?.0].clone())).collect();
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
