//! Keys and answers as a program sees them.

use std::fmt;

use crate::model::Rejected;

/// The answer to one key of a claim.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Claimed {
    /// This call owns the key, and nobody else will hear that it is new.
    New,
    /// The key was stored with another version, or with none. This call owns it now.
    Changed,
    /// The key was claimed before, or earlier in this call.
    Duplicate,
    /// The key, its payload or its version cannot be stored. The other keys are not affected.
    Rejected(Rejected),
}

impl Claimed {
    /// Whether this call owns the key: it is new, or has changed.
    pub fn is_new(&self) -> bool {
        matches!(self, Self::New | Self::Changed)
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
