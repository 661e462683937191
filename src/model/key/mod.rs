//! Keys: what makes two of them equal, and the batches that they travel in.

mod batch;
pub mod integer;
mod retry_id;
pub mod url;
mod versions;

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

pub use batch::{BatchBuilder, KeyBatch, Occurrence, Rejected};
pub use retry_id::{RetryId, RetryIdHasher};
pub use url::UrlRules;
pub use versions::{MAX_VERSION_BYTES, Versions};

/// The highest limit on a key's length. With the store's prefix, a key must fit in 65,535 bytes.
pub const MAX_KEY_BYTES: usize = 60 * 1024;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "client", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
pub enum KeyKind {
    /// Compared as sent.
    #[default]
    Bytes,
    /// Compared after the URL rules.
    Url,
    /// An unsigned 64-bit number.
    Integer,
}

/// Turns a key as sent into its stored form and hash. Fixed for a set's life.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyRules {
    pub kind: KeyKind,
    pub url: UrlRules,
    /// Random for each set, so that nobody can choose keys that collide in its filter or cache.
    pub seed: u64,
}

impl KeyRules {
    /// The one hash of a key in its stored form.
    #[inline]
    pub fn hash(&self, stored: &[u8]) -> u64 {
        match (self.kind, integer::from_stored(stored)) {
            (KeyKind::Integer, Some(number)) => integer::mix(number, self.seed),
            _ => xxh3_64_with_seed(stored, self.seed),
        }
    }

    /// The stored form of a URL as sent. Any other key, and a URL that does not parse, is
    /// unchanged.
    #[inline]
    pub fn stored_form<'a>(&self, sent: &'a [u8]) -> Cow<'a, [u8]> {
        if self.kind != KeyKind::Url {
            return sent.into();
        }
        let Ok(text) = str::from_utf8(sent) else {
            return sent.into();
        };
        match self.url.canonical(text) {
            Some(Cow::Borrowed(url)) => url.as_bytes().into(),
            Some(Cow::Owned(url)) => url.into_bytes().into(),
            None => sent.into(),
        }
    }

    /// The stored form of a prefix that selects keys.
    pub fn prefix(&self, prefix: &str) -> crate::Result<Vec<u8>> {
        let invalid = |why: &str| Err(crate::Error::Invalid(format!("`prefix` {why}")));
        let stored = match self.kind {
            KeyKind::Bytes => prefix.to_owned(),
            KeyKind::Url => self.url.canonical_prefix(prefix)?,
            KeyKind::Integer => return invalid("does not apply to an integer set"),
        };
        match stored.len() {
            0 => invalid(
                "is empty: leave it out to read every key, or delete the set to forget them",
            ),
            1..=MAX_KEY_BYTES => Ok(stored.into_bytes()),
            _ => invalid("is longer than any key can be"),
        }
    }
}
