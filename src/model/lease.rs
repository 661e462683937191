//! Leases, and the terms on which they take and give up keys.

use std::fmt;
use std::num::NonZeroU64;
use std::str::FromStr;
use std::time::Duration;

use super::key::RetryId;
use crate::{Error, Result};

/// A lease's id. It is random, and written as 16 hexadecimal digits.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LeaseId(pub NonZeroU64);

impl LeaseId {
    pub fn random() -> Result<Self> {
        // In a stored `Holder`, low numbers stand for the holders that are not leases.
        const HIGH: NonZeroU64 = NonZeroU64::new(1 << 63).unwrap();
        Ok(Self(HIGH | crate::util::random()?))
    }
}

impl fmt::Display for LeaseId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl FromStr for LeaseId {
    type Err = Error;

    /// Text that is not an id names no lease, which callers treat like a lapsed one.
    fn from_str(text: &str) -> Result<Self> {
        let bits = u64::from_str_radix(text, 16).ok().and_then(NonZeroU64::new);
        bits.map(Self).ok_or(Error::LeaseLapsed)
    }
}

/// How a lease ended, which decides what that costs its unfinished keys.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// Its worker gave the keys back.
    Released = 1,
    /// Its worker died, and any of the keys may be the cause.
    Lapsed = 2,
    /// Its worker died with only one key.
    LapsedAlone = 3,
}

/// The terms of a reclaim.
#[derive(Debug, Clone, Copy)]
pub struct Reclaim {
    /// The lease that takes the keys over.
    pub lease: LeaseId,
    pub limit: usize,
    pub retry_id: Option<RetryId>,
}

pub const MAX_REASON_BYTES: usize = 256;

/// The highest limit on a payload's length.
pub const MAX_PAYLOAD_BYTES: usize = 1 << 20;

/// A worker's report that it tried some keys and failed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Failure {
    pub reason: Option<Box<str>>,
    /// How long the keys wait for their next attempt. With `None` they are set aside now.
    pub retry_after: Option<Duration>,
}
