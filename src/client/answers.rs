//! Reads the bodies of a server's successful answers.

use std::collections::HashMap;
use std::io;

use serde::Deserialize;
use serde::de::{DeserializeOwned, Error as _};
use serde_json::value::RawValue;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};

use super::transport::Transport;
use crate::engine::Verdict;
use crate::library::backend::{Page, PartAnswer};
use crate::library::{Key, SetAside, Work};
use crate::service::ByPosition;
use crate::wire::bodies::{Failures, WorkList, field};
use crate::wire::key::{JsonKey, MAX_LINE_BYTES, read_key};
use crate::{Error, Result};

impl Transport {
    pub(super) fn read<'a, T: Deserialize<'a>>(&self, answer: &'a [u8]) -> Result<T> {
        self.expected(serde_json::from_slice(answer))
    }

    /// Reads the answer to a list of keys, whose value is in `field`.
    pub(super) fn read_part<T: DeserializeOwned>(
        &self,
        field: &'static str,
        answer: &[u8],
    ) -> Result<PartAnswer<T>> {
        self.expected(parse_part(field, answer))
    }

    /// Reads the answer to a claim, which names the changed keys only if the claim had versions.
    pub(super) fn read_verdicts(
        &self,
        answer: &[u8],
        has_versions: bool,
    ) -> Result<PartAnswer<ByPosition<Verdict>>> {
        let new = self.read_part::<ByPosition<bool>>(field::NEW, answer)?;
        let mut changed = ByPosition::<bool>::new();
        if has_versions {
            changed = self.read_part(field::CHANGED, answer)?.value;
        }

        let verdict = |(position, is_new): (usize, Option<bool>)| match is_new {
            None => None,
            Some(false) => Some(Verdict::Duplicate),
            Some(true) if changed.get(position) == Some(&Some(true)) => Some(Verdict::Changed),
            Some(true) => Some(Verdict::New),
        };
        Ok(PartAnswer {
            value: new.value.into_iter().enumerate().map(verdict).collect(),
            rejected: new.rejected,
        })
    }

    pub(super) fn read_work(&self, answer: &[u8]) -> Result<Vec<Work>> {
        let WorkList {
            keys,
            payloads,
            versions,
        } = self.read(answer)?;
        self.check_lengths([keys.len(), payloads.len(), versions.len()])?;
        let rows = keys.into_iter().zip(payloads).zip(versions);
        let work = rows.map(|((JsonKey(_, key), payload), version)| Work {
            key: Key(key.into_owned()),
            version: version.map(String::from),
            payload: payload.map(|json| json.get().into()),
        });
        Ok(work.collect())
    }

    pub(super) fn read_set_aside(&self, answer: &[u8]) -> Result<Page> {
        let work = self.read_work(answer)?;
        let Failures {
            attempts,
            reasons,
            cursor,
        } = self.read(answer)?;
        self.check_lengths([work.len(), attempts.len(), reasons.len()])?;
        let rows = work.into_iter().zip(attempts).zip(reasons);
        let keys = rows.map(|((work, attempts), reason)| SetAside {
            work,
            attempts,
            reason: reason.map(String::from),
        });
        Ok(Page {
            keys: keys.collect(),
            next: cursor.map(|cursor| cursor.0),
        })
    }

    /// Checks that three lists, which describe the same keys, are equally long.
    fn check_lengths(&self, [a, b, c]: [usize; 3]) -> Result<()> {
        if a != b || b != c {
            return Err(self.wrong_body());
        }
        Ok(())
    }

    /// Replaces a parser's error, whose message could quote a key.
    pub(super) fn expected<T, E>(&self, parsed: Result<T, E>) -> Result<T> {
        parsed.map_err(|_| self.wrong_body())
    }

    pub(super) fn wrong_body(&self) -> Error {
        self.unexpected("not the JSON expected")
    }
}

/// Reads the next line of an export. `line` is a buffer that the calls share.
pub async fn next_key(
    lines: impl AsyncBufRead + Unpin,
    line: &mut Vec<u8>,
) -> io::Result<Option<Key>> {
    line.clear();
    let mut limited = lines.take(MAX_LINE_BYTES as u64);
    if limited.read_until(b'\n', line).await? == 0 {
        return Ok(None);
    }
    let Some(json) = line.strip_suffix(b"\n") else {
        return Err(io::Error::other("its last line has no end"));
    };
    let key = read_key(json).map_err(io::Error::other)?;
    Ok(Some(Key(key.into_owned())))
}

fn parse_part<T: DeserializeOwned>(
    field: &'static str,
    body: &[u8],
) -> serde_json::Result<PartAnswer<T>> {
    let fields: HashMap<&str, &RawValue> = serde_json::from_slice(body)?;
    let value = fields
        .get(field)
        .ok_or_else(|| serde_json::Error::missing_field(field))?;
    let rejected = fields.get(field::REJECTED).map_or("[]", |list| list.get());
    Ok(PartAnswer {
        value: serde_json::from_str(value.get())?,
        rejected: serde_json::from_str(rejected)?,
    })
}
