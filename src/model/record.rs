//! A deployment's contents in a form that every store can give and take.

use std::time::Duration;

use super::{Holder, LeaseId, Unfinished};
use crate::model::{RetryId, SetSettings};
use crate::util::{END_OF_TIME, Millis};

/// What is stored with every key.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Row {
    pub first_seen: Millis,
    /// The time of the key's last claim plus its `ttl`. [`Row::expiry`] says when it does expire.
    pub expires_at: Option<Millis>,
    /// The request that owns the key: its last claim or reclaim.
    pub retry_id: Option<RetryId>,
    pub version: Option<Box<str>>,
    /// When a claim last replaced the key's version.
    pub changed_at: Option<Millis>,
}

impl Row {
    /// When the key expires as things stand, given its holder and turn if it is unfinished. A key
    /// whose work is still to be done never expires. A key that is set aside is kept for its
    /// `ttl` from then, so that an operator can see it.
    #[inline]
    pub fn expiry(&self, place: Option<(Holder, Millis)>) -> Option<Millis> {
        match place {
            None => self.expires_at,
            Some((Holder::SetAside, since)) => {
                let claimed_at = self.changed_at.unwrap_or(self.first_seen);
                // Both times are stored clock readings, so they may be in either order.
                let unfinished_for = since.saturating_sub(claimed_at);
                Some(END_OF_TIME.min(self.expires_at? + unfinished_for))
            }
            Some(_) => None,
        }
    }
}

/// One item of a dump or a backup.
///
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
