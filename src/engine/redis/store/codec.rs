//! The values that the scripts keep. Numbers are big-endian.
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

use crate::model::{Holder, RetryId, Row, Unfinished, UnfinishedKey};
use crate::util::Millis;
use crate::{Error, Result};

/// A key, its row and its entry, as the scripts give them. Empty stands for none.
pub type Described = (Vec<u8>, Vec<u8>, Vec<u8>);

const NEVER: Millis = (1 << 48) - 1;
const HAS_HISTORY: u32 = 1 << 31;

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

/// A version as the scripts take it. Versions are UTF-8, which never has this byte or the next.
pub fn version(version: Option<&str>) -> &[u8] {
    version.map_or(b"\xff", str::as_bytes)
}

pub const ANY_VERSION: &[u8] = b"\xfe";

/// The length of a row's version.
pub fn version_bytes(row: &[u8]) -> usize {
    row.len().saturating_sub(26)
}

pub fn time(time: Millis) -> Vec<u8> {
    time.min(NEVER).to_be_bytes()[2..].into()
}

pub fn row(row: &Row) -> Vec<u8> {
    let mut bytes = [&retry_id(row.retry_id)[..], &time(row.first_seen)].concat();
    match &row.version {
        None => bytes.extend(row.expires_at.into_iter().flat_map(time)),
        Some(version) => {
            bytes.extend(time(row.expires_at.unwrap_or(NEVER)));
            bytes.extend(time(row.changed_at.unwrap_or(0)));
            bytes.extend(version.as_bytes());
        }
    }
    bytes
}

pub fn read_row(mut bytes: &[u8]) -> Result<Option<Row>> {
    let has_version = match bytes.len() {
        0 => return Ok(None),
        14 | 20 => false,
        26.. => true,
        _ => return Err(damaged()),
    };
    Ok(Some(Row {
        retry_id: RetryId::from_stored(bytes.get_u64()),
        first_seen: bytes.get_uint(6),
        expires_at: bytes.try_get_uint(6).ok().filter(|&time| time != NEVER),
        changed_at: bytes.try_get_uint(6).ok().filter(|&time| time != 0),
        version: Some(text(bytes)?).filter(|_| has_version).map(Box::from),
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
    let holder = read_holder(take(rest, 16)?)?;
    let attempts = take(rest, 4)?.get_u32();
    let (mut turn, mut lapses, mut last_lease, mut reason) = (0, 0, 0, "");
    if attempts & HAS_HISTORY != 0 {
        (turn, lapses) = (take(rest, 6)?.get_uint(6), take(rest, 1)?[0]);
        last_lease = read_holder(take(rest, 16)?)?.to_stored();
        let length = take(rest, 2)?.get_u16();
        reason = text(take(rest, length.into())?)?;
    }
    let mut key = Unfinished::new(holder, &take_sized(rest)?, text(rest)?);
    (key.turn, key.attempts) = (turn, attempts & !HAS_HISTORY);
    key.set_history(lapses, last_lease, reason);
    Ok(Some(key))
}

/// A described key, unless it has expired or is absent. It is given as `key` if it has no spelling.
pub fn read_work(key: &[u8], (_, row, entry): &Described) -> Result<Option<UnfinishedKey>> {
    let state = read_entry(entry)?;
    Ok(read_row(row)?.map(|row| UnfinishedKey::new(key, row, state)))
}

/// The keys that one reclaim has taken or is about to take.
#[derive(Debug, Default, PartialEq)]
pub struct Receipt {
    /// No key will be added.
    pub sealed: bool,
    pub candidates: Vec<Candidate>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Candidate {
    /// Its turn in the queue; `None` once it is taken.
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
            candidates.push(Candidate {
                turn: turn.checked_sub(1),
                key: take_sized(&mut bytes)?,
                spelling: Some(take_sized(&mut bytes)?).filter(|text| !text.is_empty()),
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
