//! A batch of keys, with the lines that they came from.

use std::borrow::Cow;
use std::sync::Arc;

use crate::library::Counted;
use crate::model::{MAX_KEY_BYTES, Rejected};

/// A line that gave no key. The reason never quotes the line.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BadLine {
    pub line: u64,
    pub why: Cow<'static, str>,
}

/// A stretch of one file. Each key has 1 to `MAX_KEY_BYTES` bytes.
#[derive(Debug, Default)]
pub struct Lines {
    pub file: Arc<str>,
    pub bad: Vec<BadLine>,
    /// Rows of a table that stood above its header.
    pub title_rows: u64,
    /// Whether the keys were JSON strings, and so may hold any bytes.
    pub is_json: bool,
    /// Every key, end to end.
    bytes: Vec<u8>,
    /// Where each key ends in `bytes`.
    ends: Vec<u32>,
    /// The number of each key's line.
    lines: Vec<u64>,
}

impl Lines {
    /// An empty batch with capacity for a little more than `self` holds, as the next batch of a
    /// file is likely to be much like the last.
    pub(super) fn sized_for_next(&self) -> Self {
        let with_margin = |used: usize| used + used / 8;
        Self {
            bytes: Vec::with_capacity(with_margin(self.bytes.len())),
            ends: Vec::with_capacity(with_margin(self.len())),
            lines: Vec::with_capacity(with_margin(self.len())),
            ..Self::default()
        }
    }

    #[inline]
    pub(super) fn push(&mut self, line: u64, key: &[u8]) {
        debug_assert!(
            (1..=MAX_KEY_BYTES).contains(&key.len()),
            "an empty or overlong key never enters a batch"
        );
        self.bytes.extend_from_slice(key);
        self.ends.push(self.bytes.len() as u32);
        self.lines.push(line);
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    #[inline]
    pub fn key(&self, index: usize) -> &[u8] {
        let start = if index == 0 { 0 } else { self.ends[index - 1] };
        &self.bytes[start as usize..self.ends[index] as usize]
    }

    pub fn keys(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        (0..self.len()).map(|index| self.key(index))
    }

    /// Notes that a key turned out to be bad. The key stays in the batch, so no index changes.
    pub fn reject(&mut self, index: usize, why: impl Into<Cow<'static, str>>) {
        self.bad.push(BadLine {
            line: self.lines[index],
            why: why.into(),
        });
    }

    /// Notes the keys that a server rejected, and returns its count.
    pub fn count(&mut self, answer: Counted) -> u64 {
        for key in answer.rejected {
            self.reject(key.index, key.detail);
        }
        answer.count
    }

    /// Notes the keys that a server rejected, and returns its answer for each of the others.
    pub fn answers<T>(&mut self, answers: Vec<Result<T, Rejected>>) -> Vec<Option<T>> {
        answers
            .into_iter()
            .map(|answer| match answer {
                Ok(answer) => Some(answer),
                Err(key) => {
                    self.reject(key.index, key.detail);
                    None
                }
            })
            .collect()
    }
}
