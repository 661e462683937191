//! Keys and answers as a program sees them.

use std::fmt;

use serde::de::DeserializeOwned;

use crate::model::Rejected;
use crate::{Error, Result};

/// The answer to one key of a claim.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Claimed {
    /// This call owns the key, and nobody else will hear that it is new.
    New,
    /// The key was claimed before, or earlier in this call.
    Duplicate,
    /// The key or its payload cannot be stored. The other keys are not affected.
    Rejected(Rejected),
}

impl Claimed {
    /// Whether this is [`Claimed::New`].
    pub fn is_new(&self) -> bool {
        *self == Self::New
    }
}

/// The answer to a call that counts keys.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Counted {
    /// How many keys the call changed.
    pub count: u64,
    /// The keys that it left out.
    pub rejected: Vec<Rejected>,
}

/// A key that a set gives back. An integer is its decimal digits.
///
/// `Display` replaces bytes that are not UTF-8, so pass the key itself to later calls.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(pub(crate) Vec<u8>);

impl Key {
    /// The key as text, if it is UTF-8.
    pub fn as_str(&self) -> Option<&str> {
        str::from_utf8(&self.0).ok()
    }
}

impl AsRef<[u8]> for Key {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        String::from_utf8_lossy(&self.0).fmt(f)
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\"", self.0.escape_ascii())
    }
}

/// An unfinished key, with the payload that it was claimed with. A repeated reclaim also lists
/// those of its keys that have been finished since, and they have no payload.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Work {
    /// Spelled as it was first sent.
    pub key: Key,
    pub(crate) payload: Option<Box<str>>,
}

impl Work {
    /// Reads the payload. A key that has none has `null`, which reads as `None` in an `Option`.
    pub fn payload<T: DeserializeOwned>(&self) -> Result<T> {
        // The parser's own message would quote the payload, which may hold secrets.
        serde_json::from_str(self.payload.as_deref().unwrap_or("null")).map_err(|_| {
            let wanted = std::any::type_name::<T>();
            Error::Invalid(format!("the payload cannot be read as {wanted}"))
        })
    }
}
