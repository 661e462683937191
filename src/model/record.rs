//! A deployment's contents in a form that every store can give and take.

use std::time::Duration;

use super::{LeaseId, Unfinished};
use crate::model::{RetryId, SetSettings};
use crate::util::Millis;

/// What is stored with every key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Row {
    pub first_seen: Millis,
    pub expires_at: Option<Millis>,
    /// The request that owns the key: its claim, or the last reclaim.
    pub retry_id: Option<RetryId>,
}

impl Row {
    pub fn is_live(&self, now: Millis) -> bool {
        self.expires_at.is_none_or(|end| now < end)
    }
}

/// A `Set` comes first, and the records up to the next one belong to it: its leases, then the rest
/// in any order. A key appears once. A holder with no `Lease` record has lapsed.
#[derive(Debug, Clone, PartialEq)]
pub enum Record {
    Set(SetSettings),
    /// A lease that had not lapsed, and its `ttl`. It gets its whole time again when restored.
    Lease(LeaseId, Duration),
    /// The keys, as first sent, that a reclaim with this retry id took for this lease.
    Receipt(LeaseId, RetryId, Vec<Vec<u8>>),
    /// A key in its stored form.
    Key(Vec<u8>, Row, Option<Unfinished>),
}
