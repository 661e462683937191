//! Leases, and the keys that are unfinished under them.

use std::fmt;
use std::num::NonZeroU64;
use std::str::FromStr;

use crate::{Error, Result};

/// Random, and written as 16 hexadecimal digits.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LeaseId(pub NonZeroU64);

impl LeaseId {
    pub fn random() -> Result<Self> {
        let bits = crate::util::random()?;
        Ok(Self(NonZeroU64::new(bits).unwrap_or(NonZeroU64::MIN)))
    }
}

impl fmt::Display for LeaseId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl FromStr for LeaseId {
    type Err = Error;

    /// Text that is no id names no lease, which callers treat like a lapsed one.
    fn from_str(text: &str) -> Result<Self> {
        let bits = u64::from_str_radix(text, 16).ok().and_then(NonZeroU64::new);
        bits.map(Self).ok_or(Error::LeaseLapsed)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Holder {
    Lease(LeaseId),
    /// The key had all its attempts and waits for an operator.
    SetAside,
}

impl Holder {
    /// Zero stands for `SetAside` wherever a holder is stored.
    pub fn from_stored(stored: u64) -> Self {
        NonZeroU64::new(stored).map_or(Self::SetAside, |id| Self::Lease(LeaseId(id)))
    }

    pub fn to_stored(self) -> u64 {
        match self {
            Self::Lease(id) => id.0.get(),
            Self::SetAside => 0,
        }
    }
}

/// What is kept about a key from its claim under a lease until its acknowledgement.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Unfinished {
    pub holder: Holder,
    /// How many leases have held it, the present one included.
    pub attempts: u32,
    /// How it was first sent, if that differs from its stored form.
    pub spelling: Option<Vec<u8>>,
    /// JSON text.
    pub payload: Option<Box<str>>,
}

/// An unfinished key, as handed to a worker or an operator.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct UnfinishedKey {
    /// Spelled as first sent; an integer is in its stored form.
    pub key: Vec<u8>,
    pub payload: Option<Box<str>>,
    pub attempts: u32,
}
