//! The values that the scripts keep. Numbers are big-endian.
//!
//! ```text
//! row      retry id (8), first seen (6), then expiry (6) if there is one
//! entry    holder (16 hex digits), attempts (4), length (4) and spelling, payload
//! receipt  sealed (1), then for each key: holder (8), length (4) and key, length (4) and spelling
//! ```

use bytes::{Buf, BufMut};

use crate::model::{Holder, RetryId, Row, Unfinished, UnfinishedKey};
use crate::{Error, Result};

/// A key, its row and its entry, as the scripts give them. Empty stands for none.
pub type Described = (Vec<u8>, Vec<u8>, Vec<u8>);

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

pub fn row(row: &Row) -> Vec<u8> {
    let mut bytes = retry_id(row.retry_id).to_vec();
    for time in [row.first_seen].into_iter().chain(row.expires_at) {
        bytes.put_uint(time.min((1 << 48) - 1), 6);
    }
    bytes
}

pub fn read_row(mut bytes: &[u8]) -> Result<Option<Row>> {
    match bytes.len() {
        0 => Ok(None),
        14 | 20 => Ok(Some(Row {
            retry_id: RetryId::from_stored(bytes.get_u64()),
            first_seen: bytes.get_uint(6),
            expires_at: bytes.try_get_uint(6).ok(),
        })),
        _ => Err(damaged()),
    }
}

pub fn entry(by: Holder, attempts: u32, (spelling, payload): (&[u8], &[u8])) -> Vec<u8> {
    let mut bytes = holder(by).into_bytes();
    bytes.put_u32(attempts);
    put_sized(&mut bytes, spelling);
    bytes.put_slice(payload);
    bytes
}

pub fn read_entry(bytes: &[u8]) -> Result<Option<Unfinished>> {
    if bytes.is_empty() {
        return Ok(None);
    }
    let (holder, mut rest) = bytes.split_at_checked(16).ok_or_else(damaged)?;
    let attempts = rest.try_get_u32().map_err(|_| damaged())?;
    let spelling = take_sized(&mut rest)?;
    let payload = str::from_utf8(rest).map_err(|_| damaged())?;
    let holder = read_holder(holder)?;
    Ok(Some(Unfinished::new(holder, attempts, &spelling, payload)))
}

pub fn work_bytes(work: &UnfinishedKey) -> usize {
    work.key.len() + work.payload.as_deref().map_or(0, str::len)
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
    /// The lapsed lease to take it from; `None` once it is taken.
    pub from: Option<Holder>,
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
            bytes.put_u64(candidate.from.map_or(0, Holder::to_stored));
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
            let from = bytes.try_get_u64().map_err(|_| damaged())?;
            candidates.push(Candidate {
                from: (from != 0).then(|| Holder::from_stored(from)),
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
    let length = bytes.try_get_u32().map_err(|_| damaged())?;
    let part = bytes.split_off(..length as usize).ok_or_else(damaged)?;
    Ok(part.to_vec())
}
