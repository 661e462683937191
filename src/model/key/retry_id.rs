//! Retry ids: what lets a stored key tell its owner's retry from everybody else.

use std::num::NonZeroU64;

use xxhash_rust::xxh3::Xxh3Default;

/// Identifies one request. A request without an `Idempotency-Key` has none and matches nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct RetryId(pub NonZeroU64);

impl RetryId {
    /// Hashes the header, the operation and everything in the body that makes it this request.
    /// Retry ids are stored, so the same request must give the same parts in every release.
    pub fn of<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let mut hasher = Xxh3Default::new();
        for part in parts {
            hasher.update(&(part.len() as u64).to_le_bytes());
            hasher.update(part);
        }
        Self(NonZeroU64::new(hasher.digest()).unwrap_or(NonZeroU64::MIN))
    }

    /// Zero stands for no retry id wherever one is stored.
    pub fn from_stored(stored: u64) -> Option<Self> {
        NonZeroU64::new(stored).map(Self)
    }

    pub fn to_stored(retry_id: Option<Self>) -> u64 {
        retry_id.map_or(0, |retry_id| retry_id.0.get())
    }
}
