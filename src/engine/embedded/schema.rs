//! How sets are laid out in the store; docs/format.md describes the same bytes.
//!
//! A key is its space's byte, the set's id and a tail. Numbers in keys are big-endian, so that they
//! sort; numbers in values are little-endian.

use crate::lsm::Snapshot;
use crate::model::{Holder, RetryId, Row, Unfinished};
use crate::util::Millis;
use crate::{Error, Result};

/// Never reused, so nothing that a deleted set leaves behind can belong to a later one.
pub type SetId = u32;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Space {
    Settings = 1,
    Counts = 2,
    Row = 3,
    /// How many rows expire at one millisecond.
    Expiry = 4,
    Lease = 5,
    /// How many unfinished keys a holder has.
    HolderCount = 6,
    Unfinished = 7,
    Receipt = 8,
    /// Marks a deleted set whose other keys are still being cleared.
    Dropped = 9,
}

pub const NEXT_SET_ID: &[u8] = b"\0next-set";

/// The nonce of the saved filters. A clean stop writes it, and the next commit deletes it.
pub const SAVED_FILTERS_NONCE: &[u8] = b"\0snapshots";

pub const PREFIX_LEN: usize = 5;

impl Space {
    /// The spaces that a deleted set leaves to be cleared in the background.
    pub const CONTENTS: [Self; 6] = [
        Self::Row,
        Self::Expiry,
        Self::Lease,
        Self::HolderCount,
        Self::Unfinished,
        Self::Receipt,
    ];

    #[inline]
    pub fn prefix(self, set: SetId) -> [u8; PREFIX_LEN] {
        let [a, b, c, d] = set.to_be_bytes();
        [self as u8, a, b, c, d]
    }

    pub fn key(self, set: SetId, numbers: &[u64]) -> Vec<u8> {
        let numbers = numbers.iter().flat_map(|number| number.to_be_bytes());
        self.prefix(set).into_iter().chain(numbers).collect()
    }
}

pub fn row_key(set: SetId, key: &[u8]) -> Vec<u8> {
    [&Space::Row.prefix(set), key].concat()
}

pub fn read_row(snapshot: &dyn Snapshot, store_key: &[u8]) -> Result<Option<StoredRow>> {
    let value = snapshot.get(store_key)?;
    value.as_deref().map(StoredRow::decode).transpose()
}

pub fn read_number(snapshot: &dyn Snapshot, store_key: &[u8]) -> Result<Option<u64>> {
    let value = snapshot.get(store_key)?;
    value.as_deref().map(decode_number).transpose()
}

pub fn set_of(key: &[u8]) -> Result<SetId> {
    FieldReader(key.get(1..).unwrap_or_default())
        .array()
        .map(SetId::from_be_bytes)
}

/// The `index`th number of a key's tail.
pub fn number_in(key: &[u8], index: usize) -> Result<u64> {
    let tail = key.get(PREFIX_LEN + 8 * index..).unwrap_or_default();
    FieldReader(tail).array().map(u64::from_be_bytes)
}

pub fn decode_number(value: &[u8]) -> Result<u64> {
    FieldReader(value).number(8)
}

/// A key's row, with its holder while it is unfinished.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StoredRow {
    pub row: Row,
    pub holder: Option<Holder>,
}

const HAS_RETRY_ID: u8 = 1;
const HAS_EXPIRY: u8 = 2;
const HAS_HOLDER: u8 = 4;

/// Times take 6 bytes, which lasts until the year 10889.
const TIME_BYTES: usize = 6;
pub const LAST_TIME: Millis = (1 << (8 * TIME_BYTES)) - 1;

impl StoredRow {
    pub const MAX_LEN: usize = 1 + 2 * TIME_BYTES + 16;

    #[inline]
    pub fn encode<'a>(&self, buffer: &'a mut [u8; Self::MAX_LEN]) -> &'a [u8] {
        let (mut flags, mut len) = (0, 1);
        let mut field = |flag: u8, value: Option<u64>, bytes: usize| {
            if let Some(value) = value {
                buffer[len..len + bytes].copy_from_slice(&value.to_le_bytes()[..bytes]);
                len += bytes;
                flags |= flag;
            }
        };
        field(0, Some(self.row.first_seen), TIME_BYTES);
        field(
            HAS_RETRY_ID,
            self.row.retry_id.map(|retry_id| retry_id.0.get()),
            8,
        );
        field(HAS_EXPIRY, self.row.expires_at, TIME_BYTES);
        field(HAS_HOLDER, self.holder.map(Holder::to_stored), 8);
        buffer[0] = flags;
        &buffer[..len]
    }

    #[inline]
    pub fn decode(value: &[u8]) -> Result<Self> {
        let mut reader = FieldReader(value);
        let [flags] = reader.array()?;
        let first_seen = reader.number(TIME_BYTES)?;
        let mut field = |flag, bytes| {
            (flags & flag != 0)
                .then(|| reader.number(bytes))
                .transpose()
        };
        let retry_id = field(HAS_RETRY_ID, 8)?.and_then(RetryId::from_stored);
        let expires_at = field(HAS_EXPIRY, TIME_BYTES)?;
        let holder = field(HAS_HOLDER, 8)?.map(Holder::from_stored);
        Ok(Self {
            row: Row {
                first_seen,
                expires_at,
                retry_id,
            },
            holder,
        })
    }
}

/// A set's totals, rewritten by each commit that touches the set.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Counts {
    /// Rows in the store, expired ones too.
    pub rows: u64,
    /// Rows that expire after `folded_through`; the `Expiry` space counts them by time.
    pub expiring: u64,
    /// Rows that expired at or before `folded_through`.
    pub expired: u64,
    pub folded_through: Millis,
    /// When this was written. The engine's clock never starts behind it.
    pub as_of: Millis,
}

impl Counts {
    pub fn encode(&self) -> Vec<u8> {
        let fields = [
            self.rows,
            self.expiring,
            self.expired,
            self.folded_through,
            self.as_of,
        ];
        fields.map(u64::to_le_bytes).concat()
    }

    pub fn decode(value: &[u8]) -> Result<Self> {
        let mut reader = FieldReader(value);
        Ok(Self {
            rows: reader.number(8)?,
            expiring: reader.number(8)?,
            expired: reader.number(8)?,
            folded_through: reader.number(8)?,
            as_of: reader.number(8)?,
        })
    }
}

/// The holder is in the key.
pub fn encode_unfinished(unfinished: &Unfinished) -> Vec<u8> {
    let mut value = unfinished.attempts.to_le_bytes().to_vec();
    let (spelling, payload) = unfinished.stored_parts();
    push_sized(&mut value, spelling);
    value.extend_from_slice(payload);
    value
}

pub fn decode_unfinished(holder: Holder, value: &[u8]) -> Result<Unfinished> {
    let mut reader = FieldReader(value);
    let attempts = reader.array().map(u32::from_le_bytes)?;
    let spelling = reader.sized()?;
    let payload = str::from_utf8(reader.0).map_err(|_| malformed())?;
    Ok(Unfinished::new(holder, attempts, spelling, payload))
}

pub fn encode_receipt<'a>(keys: impl IntoIterator<Item = &'a Vec<u8>>) -> Vec<u8> {
    let mut value = Vec::new();
    keys.into_iter().for_each(|key| push_sized(&mut value, key));
    value
}

pub fn decode_receipt(value: &[u8]) -> Result<Vec<Vec<u8>>> {
    let mut reader = FieldReader(value);
    std::iter::from_fn(|| (!reader.0.is_empty()).then(|| reader.sized().map(Vec::from))).collect()
}

fn push_sized(value: &mut Vec<u8>, bytes: &[u8]) {
    value.extend_from_slice(&(bytes.len() as u32).to_le_bytes());
    value.extend_from_slice(bytes);
}

/// The store checksums everything, so this is a fault in the program that wrote the record.
pub fn malformed() -> Error {
    Error::Unavailable(
        "a stored record is malformed: run `firstseen restore` with a backup into an empty folder"
            .into(),
    )
}

struct FieldReader<'a>(&'a [u8]);

impl<'a> FieldReader<'a> {
    #[inline]
    fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        self.0.split_off(..len).ok_or_else(malformed)
    }

    #[inline]
    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.take(N)?.try_into().map_err(|_| malformed())
    }

    #[inline]
    fn number(&mut self, len: usize) -> Result<u64> {
        let mut bytes = [0; 8];
        bytes[..len].copy_from_slice(self.take(len)?);
        Ok(u64::from_le_bytes(bytes))
    }

    fn sized(&mut self) -> Result<&'a [u8]> {
        let len = self.number(4)?;
        self.take(len as usize)
    }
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
        };
        let stored = StoredRow {
            row,
            holder: Some(Holder::from_stored(5)),
        };
        let mut buffer = [0; StoredRow::MAX_LEN];
        let bytes = stored.encode(&mut buffer);
        let fields: [&[u8]; 5] = [
            &[7],
            &[2, 1, 0, 0, 0, 0],
            &[4, 0, 0, 0, 0, 0, 0, 0],
            &[3, 0, 0, 0, 0, 0],
            &[5, 0, 0, 0, 0, 0, 0, 0],
        ];
        assert_eq!(bytes, fields.concat());
        assert_eq!(StoredRow::decode(bytes), Ok(stored));
        assert!((0..bytes.len()).all(|len| StoredRow::decode(&bytes[..len]).is_err()));
    }
}
