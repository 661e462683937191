//! Retry ids: how a stored key tells a retry of the request that owns it from any other request.

use std::num::NonZeroU64;

use xxhash_rust::xxh3::Xxh3Default;

/// Identifies one request. A request without an `Idempotency-Key` has none and matches nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct RetryId(pub NonZeroU64);

impl RetryId {
    /// Hashes the header, the operation and everything in the body that makes it this request.
    /// Retry ids are stored, so the same request must give the same parts in every release.
    pub fn of<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let mut hasher = RetryIdHasher::default();
        for part in parts {
            hasher.add(part);
        }
        hasher.finish()
    }

    /// Zero stands for no retry id wherever one is stored.
    pub fn from_stored(stored: u64) -> Option<Self> {
        NonZeroU64::new(stored).map(Self)
    }

    pub fn to_stored(retry_id: Option<Self>) -> u64 {
        retry_id.map_or(0, |retry_id| retry_id.0.get())
    }
}

/// Computes [`RetryId::of`] one part at a time.
#[derive(Default)]
pub struct RetryIdHasher(Xxh3Default);

impl RetryIdHasher {
    /// The part's length is hashed too, so that the boundaries between parts count.
    pub fn add(&mut self, part: &[u8]) {
        self.0.update(&(part.len() as u64).to_le_bytes());
        self.0.update(part);
    }

    pub fn finish(&self) -> RetryId {
        RetryId(NonZeroU64::new(self.0.digest()).unwrap_or(NonZeroU64::MIN))
    }
}
