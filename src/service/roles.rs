//! Who may do what.

use crate::{Error, Result};

/// What a caller has proved about itself.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Anonymous,
    Worker,
    Admin,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    Claim,
    Check,
    Lookup,
    Remove,
    RemovePrefix,
    UseLease,
    Ack,
    Fail,
    Requeue,
    ListSetAside,
    ReadSet,
    CreateSet,
    ChangeSet,
    DeleteSet,
    Rebuild,
    Count,
    Export,
    Backup,
    Monitor,
}

impl Role {
    /// The one table of which role each operation needs.
    pub fn authorise(self, operation: Operation) -> Result<()> {
        use Operation::*;
        // For an operation that only an admin may do, what the error calls it.
        let admin_only = match operation {
            Claim | Check | Lookup | Remove | UseLease | Ack | Fail | Requeue | ReadSet
            | CreateSet | Monitor => None,
            RemovePrefix => Some("removing by prefix"),
            ListSetAside => Some("listing the keys that were set aside"),
            ChangeSet => Some("the set exists with other settings, and changing it"),
            DeleteSet => Some("deleting a set"),
            Rebuild => Some("a rebuild"),
            Count => Some("counting keys by prefix or by host"),
            Export => Some("an export"),
            Backup => Some("a backup"),
        };
        match (self, admin_only) {
            (Self::Admin, _) | (Self::Worker, None) => Ok(()),
            (Self::Worker, Some(action)) => Err(Error::Forbidden(format!(
                "{action} needs the admin token (FIRSTSEEN_ADMIN_TOKEN), and this is the worker token"
            ))),
            (Self::Anonymous, _) => Err(Error::Forbidden("this needs a token".into())),
        }
    }
}
