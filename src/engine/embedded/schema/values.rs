//! The values that the store keeps for rows, leases, counts, unfinished keys and receipts.

use std::time::Duration;

use super::{FieldReader, Place, decode_number, malformed};
use crate::Result;
use crate::model::{Ending, Holder, RetryId, Row, Unfinished};
use crate::util::{Millis, millis};

/// A key's row, with its place while it is unfinished.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct StoredRow {
    pub row: Row,
    pub place: Option<Place>,
}

// The flags in a row's first byte, which say which fields follow.
const HAS_RETRY_ID: u8 = 1;
const HAS_EXPIRY: u8 = 2;
const HAS_HOLDER: u8 = 4;
const HAS_TURN: u8 = 8;
const HAS_CHANGE: u8 = 16;
const HAS_VERSION: u8 = 32;

/// Times take 6 bytes, which lasts until the year 10889.
const TIME_BYTES: usize = 6;
pub const LAST_TIME: Millis = (1 << (8 * TIME_BYTES)) - 1;

/// The expiry of a row that is claimed at `now`: later than that, and a time that can be stored.
pub fn expiry_after(now: Millis, ttl: Duration) -> Millis {
    now.saturating_add(millis(ttl).max(1)).min(LAST_TIME)
}

impl StoredRow {
    #[inline]
    pub fn expiry(&self) -> Option<Millis> {
        self.row
            .expiry(self.place.map(|place| (place.holder, place.turn)))
    }

    #[inline]
    pub fn is_live(&self, now: Millis) -> bool {
        self.expiry().is_none_or(|end| now < end)
    }

    /// Whether the row counts as absent in a set that is swept through this time.
    #[inline]
    pub fn is_swept(&self, through: Millis) -> bool {
        self.place.is_none() && !self.is_live(through)
    }

    #[inline]
    pub fn version(&self) -> Option<&str> {
        self.row.version.as_deref()
    }

    /// Replaces the contents of `value`.
    #[inline]
    pub fn encode(&self, value: &mut Vec<u8>) {
        value.clear();
        value.push(if self.version().is_some() {
            HAS_VERSION
        } else {
            0
        });
        let mut field = |flag: u8, number: Option<u64>, bytes: usize| {
            if let Some(number) = number {
                value.extend_from_slice(&number.to_le_bytes()[..bytes]);
                value[0] |= flag;
            }
        };
        let Self { row, place } = self;
        field(0, Some(row.first_seen), TIME_BYTES);
        field(HAS_RETRY_ID, row.retry_id.map(|id| id.0.get()), 8);
        field(HAS_EXPIRY, row.expires_at, TIME_BYTES);
        field(HAS_HOLDER, place.map(|place| place.holder.to_stored()), 8);
        let turn = place.map(|place| place.turn).filter(|&turn| turn > 0);
        field(HAS_TURN, turn, TIME_BYTES);
        field(HAS_CHANGE, row.changed_at, TIME_BYTES);
        value.extend_from_slice(self.version().unwrap_or_default().as_bytes());
    }

    #[inline]
    pub fn decode(value: &[u8]) -> Result<Self> {
        let mut reader = FieldReader::new(value);
        let [flags] = reader.array()?;
        let first_seen = reader.number(TIME_BYTES)?;
        let has = |flag: u8| flags & flag != 0;
        let retry_id = reader
            .number_if(has(HAS_RETRY_ID), 8)?
            .and_then(RetryId::from_stored);
        let expires_at = reader.number_if(has(HAS_EXPIRY), TIME_BYTES)?;
        let holder = reader
            .number_if(has(HAS_HOLDER), 8)?
            .map(Holder::from_stored);
        let turn = reader.number_if(has(HAS_TURN), TIME_BYTES)?;
        let changed_at = reader.number_if(has(HAS_CHANGE), TIME_BYTES)?;
        let version = if has(HAS_VERSION) {
            Some(text(reader.rest)?.into())
        } else {
            None
        };
        Ok(Self {
            row: Row {
                first_seen,
                expires_at,
                retry_id,
                version,
                changed_at,
            },
            place: holder.map(|holder| Place {
                holder,
                turn: turn.unwrap_or(0),
            }),
        })
    }
}

/// What is stored for a lease until its keys and receipts are gone.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StoredLease {
    Open { ttl: Millis },
    Ended(Ending),
}

impl StoredLease {
    pub fn encode(self) -> Vec<u8> {
        match self {
            Self::Open { ttl } => ttl.to_le_bytes().into(),
            Self::Ended(ending) => vec![ending as u8],
        }
    }

    pub fn decode(value: &[u8]) -> Result<Self> {
        Ok(match value {
            [1] => Self::Ended(Ending::Released),
            [2] => Self::Ended(Ending::Lapsed),
            [3] => Self::Ended(Ending::LapsedAlone),
            _ => Self::Open {
                ttl: decode_number(value)?,
            },
        })
    }
}

/// A set's totals, rewritten by each commit that touches the set.
///
/// In a folder of format 2, a failed read may have left the totals wrong until a repair counts
/// again. So code that subtracts from them saturates.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Counts {
    /// Rows in the store that are not swept, expired ones too.
    pub rows: u64,
    /// Rows that expire after `folded_through`; the `Expiry` space counts them by time.
    pub expiring: u64,
    /// Rows that expired after `swept_through`, and at or before `folded_through`.
    pub expired: u64,
    pub folded_through: Millis,
    /// The latest time at which the counts were written.
    pub as_of: Millis,
    /// Finished rows that expired at or before this count as absent, and merges drop them.
    pub swept_through: Millis,
    /// None of the `expiring` rows expires before this.
    pub next_expiry: Millis,
    /// Those of the `expiring` rows that expire at or before `tallied_through`.
    pub tallied: u64,
    pub tallied_through: Millis,
}

impl Counts {
    /// Whether any of the `expiring` rows may have expired.
    pub fn may_have_due(&self, now: Millis) -> bool {
        self.expiring > 0 && self.next_expiry <= now
    }

    pub fn encode(&self) -> Vec<u8> {
        let fields = [
            self.rows,
            self.expiring,
            self.expired,
            self.folded_through,
            self.as_of,
            self.swept_through,
            self.next_expiry,
            self.tallied,
            self.tallied_through,
        ];
        fields.map(u64::to_le_bytes).concat()
    }

    /// Format 1 lacks the last four fields, and format 2 the last two.
    pub fn decode(value: &[u8]) -> Result<Self> {
        let mut reader = FieldReader::new(value);
        Ok(Self {
            rows: reader.number(8)?,
            expiring: reader.number(8)?,
            expired: reader.number(8)?,
            folded_through: reader.number(8)?,
            as_of: reader.number(8)?,
            swept_through: reader.number(8).unwrap_or(0),
            next_expiry: reader.number(8).unwrap_or(0),
            tallied: reader.number(8).unwrap_or(0),
            tallied_through: reader.number(8).unwrap_or(0),
        })
    }
}

/// Set in an entry's number of attempts if its history follows.
const HAS_HISTORY: u32 = 1 << 31;

/// The value of an entry in the lease index. The key's place is in the entry's store key.
pub fn encode_unfinished(unfinished: &Unfinished) -> Vec<u8> {
    let (spelling, payload) = unfinished.stored_parts();
    let mut value = Vec::with_capacity(32 + spelling.len() + payload.len());
    let attempts = unfinished.attempts.min(!HAS_HISTORY);
    if unfinished.has_history() {
        let (lapses, last_lease, reason) = unfinished.stored_history();
        value.extend((attempts | HAS_HISTORY).to_le_bytes());
        value.push(lapses);
        value.extend(last_lease.to_le_bytes());
        push_sized(&mut value, reason);
    } else {
        value.extend(attempts.to_le_bytes());
    }
    push_sized(&mut value, spelling);
    value.extend_from_slice(payload);
    value
}

pub fn decode_unfinished(place: Place, value: &[u8]) -> Result<Unfinished> {
    let mut reader = FieldReader::new(value);
    let attempts = reader.array().map(u32::from_le_bytes)?;
    let mut history = None;
    if attempts & HAS_HISTORY != 0 {
        let lapses = reader.number(1)? as u8;
        let last_lease = reader.number(8)?;
        let reason = text(reader.sized()?)?;
        history = Some((lapses, last_lease, reason));
    }
    let spelling = reader.sized()?;
    let payload = text(reader.rest)?;

    let mut unfinished = Unfinished::new(place.holder, spelling, payload);
    unfinished.turn = place.turn;
    unfinished.attempts = attempts & !HAS_HISTORY;
    if let Some((lapses, last_lease, reason)) = history {
        unfinished.set_history(lapses, last_lease, reason);
    }
    Ok(unfinished)
}

fn text(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes).map_err(|_| malformed())
}

pub fn encode_receipt<'a>(keys: impl IntoIterator<Item = &'a Vec<u8>>) -> Vec<u8> {
    let mut value = Vec::new();
    for key in keys {
        push_sized(&mut value, key);
    }
    value
}

pub fn decode_receipt(value: &[u8]) -> Result<Vec<Vec<u8>>> {
    let mut reader = FieldReader::new(value);
    let mut keys = Vec::new();
    while !reader.rest.is_empty() {
        keys.push(reader.sized()?.to_vec());
    }
    Ok(keys)
}

fn push_sized(value: &mut Vec<u8>, bytes: &[u8]) {
    value.extend_from_slice(&(bytes.len() as u32).to_le_bytes());
    value.extend_from_slice(bytes);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_has_the_documented_bytes() {
        let row = Row {
            first_seen: 0x0102,
            expires_at: Some(3),
            retry_id: RetryId::from_stored(4),
            version: Some("v2".into()),
            changed_at: Some(6),
        };
        let place = Some(Place {
            holder: Holder::Queue(1),
            turn: 5,
        });
        let stored = StoredRow { row, place };
        let mut bytes = Vec::new();
        stored.encode(&mut bytes);
        let fields: [&[u8]; 8] = [
            &[63],
            &[2, 1, 0, 0, 0, 0],
            &[4, 0, 0, 0, 0, 0, 0, 0],
            &[3, 0, 0, 0, 0, 0],
            &[1, 2, 0, 0, 0, 0, 0, 0],
            &[5, 0, 0, 0, 0, 0],
            &[6, 0, 0, 0, 0, 0],
            b"v2",
        ];
        assert_eq!(bytes, fields.concat());
        assert_eq!(StoredRow::decode(&bytes), Ok(stored));
        assert!((0..bytes.len() - 2).all(|len| StoredRow::decode(&bytes[..len]).is_err()));
    }
}
