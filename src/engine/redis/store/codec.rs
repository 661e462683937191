//! The values that the scripts keep: a *row* for each key, an *entry* for each unfinished key, and a
//! *receipt* for each reclaim that can be retried. Numbers are big-endian, and sizes are in bytes.
//!
//! ```text
//! row      retry id (8), first seen (6), then expiry (6) if there is one
//!          with a version: retry id, first seen, expiry (all ones for none), time of change (6, zero
//!          for none), version
//! entry    holder (16 hex digits), attempts (4), history if the top bit of those is set, length (4)
//!          and spelling, payload
//! history  turn (6), lapses (1), last lease (16 hex digits), length (2) and reason
//! receipt  sealed (1), then for each key: its turn plus one, or zero once it is taken (8),
//!          length (4) and key, length (4) and spelling
//! ```

use bytes::{Buf, BufMut};
use redis::{FromRedisValue, ParsingError, Value};

use crate::model::{Holder, RetryId, Row, Unfinished, UnfinishedKey};
use crate::util::Millis;
use crate::{Error, Result};

const TIME_BYTES: usize = 6;
const HOLDER_BYTES: usize = 16;

/// The lengths of a row without a version, and without and with an expiry.
const SHORT_ROW: usize = 8 + TIME_BYTES;
const EXPIRING_ROW: usize = SHORT_ROW + TIME_BYTES;
/// Where the version starts, in a row that has one.
const VERSION_START: usize = EXPIRING_ROW + TIME_BYTES;

/// The largest time, which stands for no expiry.
const NEVER: Millis = (1 << 48) - 1;
/// The bit of an entry's attempts that says that a history follows.
const HAS_HISTORY: u32 = 1 << 31;

// Versions are UTF-8, which never has either of these bytes.
const NO_VERSION: &[u8] = b"\xff";
pub const ANY_VERSION: &[u8] = b"\xfe";

/// The letters in the reply to a claim, one for each key. Any other letter means that the key is new
/// to this request although it had a row.
pub mod claimed {
    /// The key had no row, and now has one.
    pub const ADDED: u8 = b'a';
    pub const CHANGED: u8 = b'c';
    pub const DUPLICATE: u8 = b'd';
}

/// A key with its encoded row and entry, as the scripts exchange them. Empty stands for none.
pub struct Described {
    pub key: Vec<u8>,
    pub row: Vec<u8>,
    pub entry: Vec<u8>,
}

impl Described {
    /// The key as it is handed out, unless it has expired or is absent. It is spelled as `key` if
    /// its entry has no spelling.
    pub fn to_unfinished_key(&self, key: &[u8]) -> Result<Option<UnfinishedKey>> {
        let state = read_entry(&self.entry)?;
        Ok(read_row(&self.row)?.map(|row| UnfinishedKey::new(key, row, state)))
    }
}

impl FromRedisValue for Described {
    fn from_redis_value(value: Value) -> Result<Self, ParsingError> {
        let (key, row, entry) = FromRedisValue::from_redis_value(value)?;
        Ok(Self { key, row, entry })
    }
}

pub fn damaged() -> Error {
    Error::Unavailable(
        "the store holds a value that firstseen did not write: let nothing else change its keys"
            .into(),
    )
}

pub fn retry_id(retry_id: Option<RetryId>) -> [u8; 8] {
    RetryId::to_stored(retry_id).to_be_bytes()
}

pub fn holder(holder: Holder) -> String {
    format!("{:016x}", holder.to_stored())
}

pub fn read_holder(text: &[u8]) -> Result<Holder> {
    let text = str::from_utf8(text).map_err(|_| damaged())?;
    let stored = u64::from_str_radix(text, 16).map_err(|_| damaged())?;
    Ok(Holder::from_stored(stored))
}

/// A version as the scripts take it.
pub fn version(version: Option<&str>) -> &[u8] {
    version.map_or(NO_VERSION, str::as_bytes)
}

/// The length of a row's version, or zero if it has none.
pub fn version_bytes(row: &[u8]) -> usize {
    row.len().saturating_sub(VERSION_START)
}

pub fn time(time: Millis) -> Vec<u8> {
    let bytes = time.min(NEVER).to_be_bytes();
    bytes[bytes.len() - TIME_BYTES..].into()
}

pub fn row(row: &Row) -> Vec<u8> {
    let mut bytes = [&retry_id(row.retry_id)[..], &time(row.first_seen)].concat();
    if let Some(version) = &row.version {
        bytes.extend(time(row.expires_at.unwrap_or(NEVER)));
        bytes.extend(time(row.changed_at.unwrap_or(0)));
        bytes.extend(version.as_bytes());
    } else if let Some(expires_at) = row.expires_at {
        bytes.extend(time(expires_at));
    }
    bytes
}

pub fn read_row(mut bytes: &[u8]) -> Result<Option<Row>> {
    let has_version = match bytes.len() {
        0 => return Ok(None),
        SHORT_ROW | EXPIRING_ROW => false,
        VERSION_START.. => true,
        _ => return Err(damaged()),
    };
    let retry_id = RetryId::from_stored(bytes.get_u64());
    let first_seen = bytes.get_uint(TIME_BYTES);
    let expires_at = bytes.try_get_uint(TIME_BYTES).ok();
    let changed_at = bytes.try_get_uint(TIME_BYTES).ok();
    let version = if has_version {
        Some(text(bytes)?.into())
    } else {
        None
    };
    Ok(Some(Row {
        retry_id,
        first_seen,
        expires_at: expires_at.filter(|&time| time != NEVER),
        changed_at: changed_at.filter(|&time| time != 0),
        version,
    }))
}

pub fn entry(key: &Unfinished) -> Vec<u8> {
    let mut bytes = holder(key.holder).into_bytes();
    let attempts = key.attempts.min(!HAS_HISTORY);
    if key.has_history() || key.holder.has_turns() || key.turn > 0 {
        let (lapses, last_lease, reason) = key.stored_history();
        bytes.put_u32(attempts | HAS_HISTORY);
        bytes.extend(time(key.turn));
        bytes.put_u8(lapses);
        bytes.extend(format!("{last_lease:016x}").as_bytes());
        bytes.put_u16(reason.len() as u16);
        bytes.put_slice(reason);
    } else {
        bytes.put_u32(attempts);
    }
    let (spelling, payload) = key.stored_parts();
    put_sized(&mut bytes, spelling);
    bytes.put_slice(payload);
    bytes
}

pub fn read_entry(mut bytes: &[u8]) -> Result<Option<Unfinished>> {
    if bytes.is_empty() {
        return Ok(None);
    }
    let rest = &mut bytes;
    let holder = read_holder(take(rest, HOLDER_BYTES)?)?;
    let attempts = take(rest, 4)?.get_u32();
    let history = if attempts & HAS_HISTORY != 0 {
        History::take(rest)?
    } else {
        History::default()
    };
    let spelling = take_sized(rest)?;
    let payload = text(rest)?;

    let mut key = Unfinished::new(holder, &spelling, payload);
    key.turn = history.turn;
    key.attempts = attempts & !HAS_HISTORY;
    key.set_history(history.lapses, history.last_lease, history.reason);
    Ok(Some(key))
}

/// The optional part of an entry. Zero and empty stand for none.
#[derive(Default)]
struct History<'a> {
    turn: Millis,
    lapses: u8,
    last_lease: u64,
    reason: &'a str,
}

impl<'a> History<'a> {
    fn take(bytes: &mut &'a [u8]) -> Result<Self> {
        let turn = take(bytes, TIME_BYTES)?.get_uint(TIME_BYTES);
        let lapses = take(bytes, 1)?.get_u8();
        let last_lease = read_holder(take(bytes, HOLDER_BYTES)?)?.to_stored();
        let reason_bytes = take(bytes, 2)?.get_u16();
        let reason = text(take(bytes, reason_bytes.into())?)?;
        Ok(Self {
            turn,
            lapses,
            last_lease,
            reason,
        })
    }
}

/// The keys that one reclaim has taken or is about to take.
#[derive(Debug, Default, PartialEq)]
pub struct Receipt {
    /// Whether the list is final.
    pub sealed: bool,
    pub candidates: Vec<Candidate>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Candidate {
    /// The key's turn in the queue; `None` once the key is taken.
    pub turn: Option<Millis>,
    pub key: Vec<u8>,
    pub spelling: Option<Vec<u8>>,
}

impl Candidate {
    pub fn as_first_sent(&self) -> Vec<u8> {
        self.spelling.as_ref().unwrap_or(&self.key).clone()
    }
}

impl Receipt {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = vec![u8::from(self.sealed)];
        for candidate in &self.candidates {
            bytes.put_u64(candidate.turn.map_or(0, |turn| turn + 1));
            put_sized(&mut bytes, &candidate.key);
            put_sized(&mut bytes, candidate.spelling.as_deref().unwrap_or(b""));
        }
        bytes
    }

    /// No bytes make an open, empty receipt.
    pub fn decode(mut bytes: &[u8]) -> Result<Self> {
        let sealed = bytes.try_get_u8().is_ok_and(|flag| flag == 1);
        let mut candidates = Vec::new();
        while !bytes.is_empty() {
            let turn = bytes.try_get_u64().map_err(|_| damaged())?;
            let key = take_sized(&mut bytes)?;
            let spelling = take_sized(&mut bytes)?;
            candidates.push(Candidate {
                turn: turn.checked_sub(1),
                key,
                spelling: if spelling.is_empty() {
                    None
                } else {
                    Some(spelling)
                },
            });
        }
        Ok(Self { sealed, candidates })
    }
}

fn put_sized(bytes: &mut Vec<u8>, part: &[u8]) {
    bytes.put_u32(part.len() as u32);
    bytes.put_slice(part);
}

fn take_sized(bytes: &mut &[u8]) -> Result<Vec<u8>> {
    let length = take(bytes, 4)?.get_u32();
    take(bytes, length as usize).map(Vec::from)
}

fn take<'a>(bytes: &mut &'a [u8], length: usize) -> Result<&'a [u8]> {
    bytes.split_off(..length).ok_or_else(damaged)
}

fn text(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes).map_err(|_| damaged())
}
