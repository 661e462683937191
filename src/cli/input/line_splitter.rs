//! One key per line, ended by LF or CRLF.

use memchr::{memchr, memchr_iter, memchr2};

use super::lines::{Collector, trim};
use super::{Splitter, open};
use crate::model::KeyKind;
use crate::wire::key::MAX_LINE_BYTES;

pub(super) struct LineSplitter<F> {
    take: F,
    /// Lines ended so far.
    line: u64,
    /// The start of a line whose end has not come, up to one byte past the limit.
    partial: Vec<u8>,
    /// Whether the only line so far that is not empty has a CR inside it. `None` before that line.
    all_cr: Option<bool>,
}

impl<F: Fn(&mut Collector, u64, &[u8])> LineSplitter<F> {
    pub fn new(take: F) -> Self {
        Self {
            take,
            line: 0,
            partial: Vec::new(),
            all_cr: None,
        }
    }

    fn hold(&mut self, bytes: &[u8]) {
        let room = MAX_LINE_BYTES + 1 - self.partial.len();
        self.partial.extend(&bytes[..bytes.len().min(room)]);
    }

    #[inline]
    fn pass_on(&mut self, text: &[u8], keys: &mut Collector) {
        if self.all_cr != Some(false) && !without_cr(text).is_empty() {
            self.all_cr = Some(self.all_cr.is_none() && has_inner_cr(text));
        }
        match text.len() {
            ..=MAX_LINE_BYTES => (self.take)(keys, self.line, without_cr(text)),
            _ => keys.too_long(self.line),
        }
    }
}

impl<F: Fn(&mut Collector, u64, &[u8])> Splitter for LineSplitter<F> {
    fn feed(&mut self, piece: &[u8], keys: &mut Collector) -> Result<(), String> {
        let mut start = 0;
        for end in memchr_iter(b'\n', piece) {
            self.line += 1;
            if self.partial.is_empty() {
                self.pass_on(&piece[start..end], keys);
            } else {
                self.hold(&piece[..end]);
                let line = std::mem::take(&mut self.partial);
                self.pass_on(&line, keys);
            }
            start = end + 1;
        }
        self.hold(&piece[start..]);
        Ok(())
    }

    fn finish(&mut self, keys: &mut Collector) -> Result<(), String> {
        self.feed(b"\n", keys)?;
        if self.all_cr == Some(true) {
            return Err(r"its lines end with CR alone: pass it through tr '\r' '\n'".into());
        }
        Ok(())
    }
}

#[inline]
fn without_cr(line: &[u8]) -> &[u8] {
    line.strip_suffix(b"\r").unwrap_or(line)
}

fn has_inner_cr(line: &[u8]) -> bool {
    memchr(b'\r', line.trim_ascii()).is_some()
}

/// Why an import would not read this key back from a line of its own, if it would not. The reason
/// follows the words "a key".
pub fn unfit_for_a_line(key: &[u8], kind: KeyKind, first_line: bool) -> Option<&'static str> {
    if memchr2(b'\n', b'\r', key).is_some() {
        Some("holds a line break")
    } else if key.contains(&0) {
        // That covers UTF-16 with no byte-order mark.
        Some("holds a NUL byte")
    } else if str::from_utf8(key).is_err() {
        // That covers the magic numbers of gzip and UTF-16.
        Some("is not UTF-8")
    } else if kind != KeyKind::Bytes && trim(key) != key {
        Some("has spaces around it")
    } else if key.starts_with("\u{feff}".as_bytes()) {
        Some("starts with a byte-order mark")
    } else if first_line && open::archive_format(key).is_some() {
        Some("starts like an archive")
    } else {
        None
    }
}
