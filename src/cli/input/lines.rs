//! A batch of keys, with the lines that they came from.

use std::borrow::Cow;
use std::sync::Arc;

use crate::library::Counted;
use crate::model::Rejected;

/// A line that gave no key. The reason never quotes it.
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
    pub(super) bytes: Vec<u8>,
    pub(super) ends: Vec<u32>,
    pub(super) lines: Vec<u64>,
}

impl Lines {
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    #[inline]
    pub fn key(&self, index: usize) -> &[u8] {
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.bytes[start as usize..self.ends[index] as usize]
    }

    pub fn keys(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        (0..self.len()).map(|index| self.key(index))
    }

    /// Notes that a key turned out to be bad. It keeps its index.
    pub fn reject(&mut self, index: usize, why: impl Into<Cow<'static, str>>) {
        let (line, why) = (self.lines[index], why.into());
        self.bad.push(BadLine { line, why });
    }

    /// Notes the keys that a server rejected, and returns its count.
    pub fn count(&mut self, answer: Counted) -> u64 {
        (answer.rejected.into_iter()).for_each(|key| self.reject(key.index, key.detail));
        answer.count
    }

    /// Notes the keys that a server rejected, and returns its answer for each of the others.
    pub fn answers<T>(&mut self, answers: Vec<Result<T, Rejected>>) -> Vec<Option<T>> {
        let mut reject = |key: Rejected| self.reject(key.index, key.detail);
        (answers
            .into_iter()
            .map(|answer| answer.map_err(&mut reject).ok()))
        .collect()
    }
}
