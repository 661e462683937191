//! What a store may assume of the records that it is given. A checksum shows only that a file is
//! as it was written, not that a server wrote it.
//!
//! Every value has a limit on its size, because a store cannot read back a value of any size. No
//! limit may be lower than what some release could write.

use std::collections::HashSet;

use serde::de::IgnoredAny;

use super::codec::Defect;
use crate::model::sizing::Sizing;
use crate::model::{
    Holder, KeyKind, LeaseId, MAX_KEY_BYTES, MAX_PAYLOAD_BYTES, MAX_REASON_BYTES,
    MAX_VERSION_BYTES, Record, Row, SetChange, SetSettings, Unfinished, UrlRules, check_name,
};
use crate::util::{END_OF_TIME, Span};

/// The most that a receipt's keys take, each with its length. A reclaim stops once its keys pass
/// 4 MiB, which with the lengths of the shortest distinct keys is under 10 MiB.
pub(super) const MAX_RECEIPT_BYTES: usize = 16 << 20;

/// Checks a backup's records, which it must be given in order.
#[derive(Default)]
pub struct Checker {
    /// The names of the sets so far.
    names: HashSet<String>,
    set: Option<OpenSet>,
}

/// The set that the next records belong to.
struct OpenSet {
    kind: KeyKind,
    leases: HashSet<LeaseId>,
    /// Whether a receipt or a key has come, after which no lease may.
    past_leases: bool,
}

impl Checker {
    pub fn check(&mut self, record: &Record) -> Result<(), Defect> {
        match (record, &mut self.set) {
            (Record::Set(settings), _) => {
                check_settings(settings)?;
                self.set = Some(OpenSet {
                    kind: settings.rules.kind,
                    leases: HashSet::new(),
                    past_leases: false,
                });
                require(self.names.insert(settings.name.clone()), "a set twice")
            }
            (_, None) => Err(Defect("a record before any set")),
            (Record::Lease(id, ttl), Some(set)) => {
                require(!set.past_leases, "a lease after its set's keys")?;
                require(set.leases.insert(*id), "a lease twice")?;
                let holder = Holder::from_stored(id.0.get());
                require(
                    holder == Holder::Lease(*id),
                    "a lease with an impossible id",
                )?;
                require(Span::RANGE.contains(ttl), "a lease with an impossible time")
            }
            (Record::Receipt(_, _, keys), Some(set)) => {
                set.past_leases = true;
                check_receipt(keys)
            }
            (Record::Key(key, row, unfinished), Some(set)) => {
                set.past_leases = true;
                check_key(set.kind, key, row)?;
                if let Some(work) = unfinished {
                    check_unfinished(work)?;
                }
                Ok(())
            }
        }
    }
}

fn check_settings(set: &SetSettings) -> Result<(), Defect> {
    require(check_name(&set.name).is_ok(), "a set with a bad name")?;
    require(
        (1..=UrlRules::default().version).contains(&set.rules.url.version),
        "a set with URL rules that this release does not know",
    )?;
    let drop_params = SetChange {
        drop_params: Some(set.rules.url.drop_params.clone()),
        ..SetChange::default()
    };
    require(
        drop_params.check_size().is_ok(),
        "a set with impossible `drop_params`",
    )?;
    let sensible = Sizing::of(set.filter).is_ok() && SetChange::default().apply(set).is_ok();
    require(sensible, "a set with impossible settings")
}

fn check_receipt(keys: &[Vec<u8>]) -> Result<(), Defect> {
    let mut bytes = 0;
    for key in keys {
        check_length(key)?;
        bytes += size_of::<u32>() + key.len();
    }
    require(
        bytes <= MAX_RECEIPT_BYTES,
        "a receipt that is larger than any reclaim",
    )
}

fn check_key(kind: KeyKind, key: &[u8], row: &Row) -> Result<(), Defect> {
    check_length(key)?;
    require(
        kind != KeyKind::Integer || key.len() == size_of::<u64>(),
        "a key that is no integer in an integer set",
    )?;
    let has_sound_version = match &row.version {
        Some(version) => version.len() <= MAX_VERSION_BYTES,
        None => row.changed_at.is_none(),
    };
    require(has_sound_version, "a key with an impossible version")?;
    let latest = row
        .first_seen
        .max(row.expires_at.unwrap_or(0))
        .max(row.changed_at.unwrap_or(0));
    require(latest <= END_OF_TIME, "a key with an impossible time")
}

fn check_unfinished(work: &Unfinished) -> Result<(), Defect> {
    if let Some(spelling) = &work.spelling {
        check_length(spelling)?;
    }

    let is_in_place = match work.holder {
        Holder::Queue(lapses) => lapses == work.lapses,
        Holder::Lease(_) => work.turn == 0,
        Holder::Delayed | Holder::SetAside => true,
    };
    require(
        is_in_place && work.turn <= END_OF_TIME,
        "a key with an impossible place in the queue",
    )?;

    let reason = work.reason.as_deref().unwrap_or_default();
    require(
        reason.len() <= MAX_REASON_BYTES,
        "a reason that is too long",
    )?;

    let payload = work.payload.as_deref().unwrap_or_default();
    require(
        payload.len() <= MAX_PAYLOAD_BYTES,
        "a payload that is longer than any server takes",
    )?;

    let is_json = |text: &str| serde_json::from_str::<IgnoredAny>(text).is_ok();
    require(
        work.payload.as_deref().is_none_or(is_json),
        "a payload that is not JSON",
    )
}

fn check_length(key: &[u8]) -> Result<(), Defect> {
    require(
        (1..=MAX_KEY_BYTES).contains(&key.len()),
        "a key that is empty or too long",
    )
}

fn require(holds: bool, otherwise: &'static str) -> Result<(), Defect> {
    if holds {
        Ok(())
    } else {
        Err(Defect(otherwise))
    }
}
