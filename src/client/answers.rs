//! Reads the bodies of a server's successful answers.

use std::collections::HashMap;
use std::io;

use serde::Deserialize;
use serde::de::{DeserializeOwned, Error as _};
use serde_json::value::RawValue;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};

use super::transport::Transport;
use crate::Result;
use crate::library::{Key, Work};
use crate::model::Rejected;
use crate::wire::bodies::{WorkList, field};
use crate::wire::key::{MAX_LINE_BYTES, read_key};

impl Transport {
    pub(super) fn read<'a, T: Deserialize<'a>>(&self, answer: &'a [u8]) -> Result<T> {
        self.expected(serde_json::from_slice(answer))
    }

    pub(super) fn read_work(&self, answer: &[u8]) -> Result<Vec<Work>> {
        let WorkList {
            keys,
            payloads,
            versions,
        } = self.read(answer)?;
        self.check_lengths([keys.len(), payloads.len(), versions.len()])?;
        let work = keys.into_iter().zip(payloads).zip(versions);
        let work = work.map(|((key, payload), version)| Work {
            key: Key(key.1.into_owned()),
            version: version.map(String::from),
            payload: payload.map(|json| json.get().into()),
        });
        Ok(work.collect())
    }

    pub(super) fn check_lengths(&self, [a, b, c]: [usize; 3]) -> Result<()> {
        self.expected((a == b && b == c).then_some(()).ok_or(()))
    }

    /// A parser's own message could quote a key.
    pub(super) fn expected<T, E>(&self, parsed: Result<T, E>) -> Result<T> {
        parsed.map_err(|_| self.unexpected("not the JSON expected"))
    }
}

pub async fn next_key(
    lines: impl AsyncBufRead + Unpin,
    line: &mut Vec<u8>,
) -> io::Result<Option<Key>> {
    line.clear();
    if lines
        .take(MAX_LINE_BYTES as u64)
        .read_until(b'\n', line)
        .await?
        == 0
    {
        return Ok(None);
    }
    let value = line.strip_suffix(b"\n").ok_or("its last line has no end");
    let key = value.and_then(read_key).map_err(io::Error::other)?;
    Ok(Some(Key(key.into_owned())))
}

/// The value of a field, and the keys that were rejected.
pub fn read_keys_answer<T: DeserializeOwned>(
    field: &'static str,
    body: &[u8],
) -> serde_json::Result<(T, Vec<Rejected>)> {
    let fields: HashMap<&str, &RawValue> = serde_json::from_slice(body)?;
    let value = fields
        .get(field)
        .ok_or_else(|| serde_json::Error::missing_field(field))?;
    let rejected = fields.get(field::REJECTED).map_or("[]", |list| list.get());
    Ok((
        serde_json::from_str(value.get())?,
        serde_json::from_str(rejected)?,
    ))
}
