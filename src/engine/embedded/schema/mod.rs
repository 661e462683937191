//! How sets are laid out in the store; docs/format.md describes the same bytes.
//!
//! A key is its space's byte, the set's id and a tail. Numbers in keys are big-endian, so that they
//! sort; numbers in values are little-endian.

mod values;

pub use values::*;

use crate::lsm::keys::{KeyRange, past_prefix};
use crate::lsm::{Reach, Snapshot};
use crate::model::{Holder, LeaseId, Unfinished};
use crate::util::Millis;
use crate::{Error, Result};

/// An id is never reused, so nothing that a deleted set leaves behind can belong to a later one.
pub type SetId = u32;

/// The kind of a store key, which is its first byte.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Space {
    Settings = 1,
    Counts = 2,
    Row = 3,
    /// How many rows expire at one millisecond. A change that was made while that count could not
    /// be read is stored after it.
    Expiry = 4,
    Lease = 5,
    /// How many unfinished keys a holder has.
    HolderCount = 6,
    Unfinished = 7,
    Receipt = 8,
    /// Marks a deleted set whose other keys may still be in the store.
    Dropped = 9,
    /// The settings again, far from the first: without them a set's keys are of little use.
    SettingsCopy = 10,
}

/// Holds the id that the next new set gets.
pub const NEXT_SET_ID: &[u8] = b"\0next-set";

/// Present in every store that has had a set, unless it still has the counts of format 1.
pub const UPGRADED: &[u8] = b"\0upgraded";

/// The nonce of the saved filters, and the last commit that they cover.
pub const SAVED_FILTERS: &[u8] = b"\0snapshots";

/// Never present. Deleting it is a write that changes nothing.
pub const NOTHING: &[u8] = b"\0nothing";

/// Present while a jump of the clock is in doubt.
pub const CLOCK_JUMP: &[u8] = b"\0clock";

/// The length of a key's space and set id.
pub const PREFIX_LEN: usize = 5;

/// The length of a number in a key's tail, or of a value that is one number.
pub const NUMBER_LEN: usize = 8;

impl Space {
    /// The spaces that a deleted set leaves for merges to drop.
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

    /// All of a set's keys in this space.
    pub fn range(self, set: SetId) -> KeyRange {
        self.prefix(set).into()..past_prefix(&self.prefix(set))
    }

    pub fn key(self, set: SetId, numbers: &[u64]) -> Vec<u8> {
        let numbers = numbers.iter().flat_map(|number| number.to_be_bytes());
        self.prefix(set).into_iter().chain(numbers).collect()
    }
}

pub fn row_key(set: SetId, key: &[u8]) -> Vec<u8> {
    [&Space::Row.prefix(set), key].concat()
}

pub fn receipt_key(set: SetId, lease: LeaseId, retry_id: u64) -> Vec<u8> {
    Space::Receipt.key(set, &[lease.0.get(), retry_id])
}

pub fn read_row(snapshot: &dyn Snapshot, store_key: &[u8]) -> Result<Option<StoredRow>> {
    let value = snapshot.get(store_key)?;
    value.as_deref().map(StoredRow::decode).transpose()
}

/// How many keys to give `read_rows` at once, at most.
pub const READ_ROWS: usize = 512;

/// Calls `found` with the index and the row of each key that has one, in any order. Returns the
/// indexes of those that are out of `reach`.
#[inline]
pub fn read_rows<'a>(
    snapshot: &dyn Snapshot,
    set: SetId,
    keys: impl Iterator<Item = &'a [u8]> + Clone,
    reach: Reach,
    mut found: impl FnMut(usize, StoredRow),
) -> Result<Vec<usize>> {
    let lengths = keys.clone().map(|key| PREFIX_LEN + key.len());
    let mut bytes = Vec::with_capacity(lengths.clone().sum());
    for key in keys {
        bytes.extend_from_slice(&Space::Row.prefix(set));
        bytes.extend_from_slice(key);
    }
    let mut rest = &bytes[..];
    let store_keys = Vec::from_iter(lengths.map(|len| rest.split_off(..len).unwrap_or_default()));
    snapshot.get_each(&store_keys, reach, &mut |index, value| {
        found(index, StoredRow::decode(value)?);
        Ok(())
    })
}

/// The entry of an unfinished key.
pub fn read_unfinished(
    snapshot: &dyn Snapshot,
    set: SetId,
    place: Place,
    key: &[u8],
) -> Result<Unfinished> {
    let value = snapshot.get(&[&place.prefix(set), key].concat())?;
    decode_unfinished(place, &value.ok_or_else(malformed)?)
}

pub fn read_number(snapshot: &dyn Snapshot, store_key: &[u8]) -> Result<Option<u64>> {
    let value = snapshot.get(store_key)?;
    value.as_deref().map(decode_number).transpose()
}

pub fn set_of(key: &[u8]) -> Result<SetId> {
    FieldReader::new(key.get(1..).unwrap_or_default())
        .array()
        .map(SetId::from_be_bytes)
}

/// The `index`th number of a key's tail.
pub fn number_in(key: &[u8], index: usize) -> Result<u64> {
    let tail = key
        .get(PREFIX_LEN + NUMBER_LEN * index..)
        .unwrap_or_default();
    FieldReader::new(tail).array().map(u64::from_be_bytes)
}

pub fn decode_number(value: &[u8]) -> Result<u64> {
    FieldReader::new(value).number(NUMBER_LEN)
}

/// Where an unfinished key's entry is in the lease index.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Place {
    pub holder: Holder,
    pub turn: Millis,
}

impl Place {
    pub fn of(unfinished: &Unfinished) -> Self {
        let Unfinished { holder, turn, .. } = *unfinished;
        Self { holder, turn }
    }

    /// What comes before the user's key in the entry's store key.
    pub fn prefix(self, set: SetId) -> Vec<u8> {
        let holder = self.holder.to_stored();
        if self.holder.has_turns() {
            Space::Unfinished.key(set, &[holder, self.turn])
        } else {
            Space::Unfinished.key(set, &[holder])
        }
    }

    /// The place and the user's key that an entry's store key names. Only the row has the turn of a
    /// key that is set aside.
    pub fn split(index_key: &[u8]) -> Result<(Self, &[u8])> {
        let holder = Holder::from_stored(number_in(index_key, 0)?);
        let mut key_start = PREFIX_LEN + NUMBER_LEN;
        let mut turn = 0;
        if holder.has_turns() {
            turn = number_in(index_key, 1)?;
            key_start += NUMBER_LEN;
        }
        Ok((Self { holder, turn }, &index_key[key_start..]))
    }
}

/// The error for a record that cannot be decoded. The store checksums everything, so the fault lies
/// with the program that wrote the record.
pub fn malformed() -> Error {
    Error::Unavailable(
        "a stored record is malformed: run `firstseen restore` with a backup into an empty folder"
            .into(),
    )
}

/// Reads fields from the front of a key or a value.
struct FieldReader<'a> {
    rest: &'a [u8],
}

impl<'a> FieldReader<'a> {
    #[inline]
    fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes }
    }

    #[inline]
    fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..len).ok_or_else(malformed)
    }

    #[inline]
    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.take(N)?.try_into().map_err(|_| malformed())
    }

    /// A little-endian number of `len` bytes.
    #[inline]
    fn number(&mut self, len: usize) -> Result<u64> {
        let mut bytes = [0; 8];
        bytes[..len].copy_from_slice(self.take(len)?);
        Ok(u64::from_le_bytes(bytes))
    }

    /// Like `number`, for a field that is stored only if `is_present`.
    #[inline]
    fn number_if(&mut self, is_present: bool, len: usize) -> Result<Option<u64>> {
        if !is_present {
            return Ok(None);
        }
        self.number(len).map(Some)
    }

    /// Bytes that follow their length.
    fn sized(&mut self) -> Result<&'a [u8]> {
        let len = self.number(4)?;
        self.take(len as usize)
    }
}
