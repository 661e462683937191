//! Leases, and the keys that are unfinished under them.

use std::fmt;
use std::num::NonZeroU64;
use std::str::FromStr;

use super::key::RetryId;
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

impl Unfinished {
    /// From its stored parts. Neither a spelling nor JSON is ever empty, so empty stands for none.
    pub fn new(holder: Holder, attempts: u32, spelling: &[u8], payload: &str) -> Self {
        Self {
            holder,
            attempts,
            spelling: (!spelling.is_empty()).then(|| spelling.into()),
            payload: (!payload.is_empty()).then(|| payload.into()),
        }
    }

    /// The spelling and the payload, as they are stored.
    pub fn stored_parts(&self) -> (&[u8], &[u8]) {
        let payload = self.payload.as_deref().unwrap_or_default();
        (
            self.spelling.as_deref().unwrap_or_default(),
            payload.as_bytes(),
        )
    }

    /// `key` is in its stored form.
    pub fn with_key(self, key: &[u8]) -> UnfinishedKey {
        UnfinishedKey::new(
            self.spelling.clone().unwrap_or_else(|| key.into()),
            Some(self),
        )
    }
}

/// The terms of a reclaim.
#[derive(Debug, Clone, Copy)]
pub struct Reclaim {
    /// The lease that takes the keys over.
    pub lease: LeaseId,
    pub limit: usize,
    pub retry_id: Option<RetryId>,
}

/// An unfinished key, as handed to a worker or an operator.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct UnfinishedKey {
    /// Spelled as first sent; an integer is in its stored form.
    pub key: Vec<u8>,
    pub payload: Option<Box<str>>,
    pub attempts: u32,
}

impl UnfinishedKey {
    /// A retried reclaim also lists keys that were finished since, with no payload or attempts.
    pub fn new(key: Vec<u8>, state: Option<Unfinished>) -> Self {
        let (payload, attempts) = state.map_or((None, 0), |state| (state.payload, state.attempts));
        Self {
            key,
            payload,
            attempts,
        }
    }
}
