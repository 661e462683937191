//! A deployment's contents in a form that every store can give and take.

use std::time::Duration;

use super::{LeaseId, Unfinished};
use crate::model::{RetryId, SetSettings};
use crate::util::Millis;

/// What is stored with every key.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Row {
    pub first_seen: Millis,
    /// It has no effect while the key is unfinished, unless the key is set aside.
    pub expires_at: Option<Millis>,
    /// The request that owns the key: its last claim or reclaim.
    pub retry_id: Option<RetryId>,
    pub version: Option<Box<str>>,
    /// When a claim last replaced its version.
    pub changed_at: Option<Millis>,
}

/// A `Set` comes first, and the records up to the next one belong to it: its leases, then the rest
/// in any order. A key appears once. A lease that has keys but no record counts as released.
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
