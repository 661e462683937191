//! One key per line, ended by LF or CRLF.

use memchr::{memchr, memchr_iter, memchr2};

use super::collector::Collector;
use super::guard::binary_format;
use super::source::Source;
use super::trim::trim;
use crate::model::KeyKind;
use crate::util::Size;

/// What the lines so far suggest about a file's line ends. A file whose lines end with CR alone
/// arrives as a single line with CRs inside it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum LineEnds {
    /// Every line so far is empty.
    Unknown,
    /// Only one line is not empty, and it has a CR inside it.
    CrAlone,
    Lf,
}

impl LineEnds {
    #[inline]
    fn after(self, line: &[u8]) -> Self {
        if self == Self::Lf || without_cr(line).is_empty() {
            self
        } else if self == Self::Unknown && has_inner_cr(line) {
            Self::CrAlone
        } else {
            Self::Lf
        }
    }
}

/// Gives `take` each line of up to `limit` bytes, with its number. A longer line is a bad line.
pub(super) fn split(
    source: &mut Source,
    limit: usize,
    take: impl Fn(&mut Collector, u64, &[u8]),
) -> Result<(), String> {
    let mut line_ends = LineEnds::Unknown;
    let mut line = 0;
    let mut end_line = |keys: &mut Collector, text: &[u8], is_cut: bool| {
        line += 1;
        line_ends = line_ends.after(text);
        if is_cut || text.len() > limit {
            let limit = Size(limit as u64);
            keys.bad(line, format!("the line is too long: the limit is {limit}"));
        } else {
            take(keys, line, without_cr(text));
        }
    };

    // This many bytes at the start of the unread text are known to hold no LF.
    let mut searched = 0;
    // Whether the start of the present line has been dropped.
    let mut is_cut = false;
    loop {
        let (text, keys) = source.unread_and_keys();
        let mut start = 0;
        for found in memchr_iter(b'\n', &text[searched..]) {
            let end = searched + found;
            end_line(keys, &text[start..end], is_cut);
            is_cut = false;
            start = end + 1;
        }
        // To bound memory, keep only the tail of a line that is too long. The tail still shows
        // whether the line has CRs inside it.
        if text.len() - start > limit {
            start = text.len() - limit / 2;
            is_cut = true;
        }
        searched = text.len() - start;
        source.consume(start);
        if !source.fill()? {
            break;
        }
    }

    let (last_line, keys) = source.unread_and_keys();
    end_line(keys, last_line, is_cut);
    if line_ends == LineEnds::CrAlone {
        return Err(r"its lines end with CR alone: pass it through tr '\r' '\n'".into());
    }
    Ok(())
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
        // This test also catches UTF-16 with no byte-order mark.
        Some("holds a NUL byte")
    } else if str::from_utf8(key).is_err() {
        // This test also catches the magic numbers of gzip and UTF-16.
        Some("is not UTF-8")
    } else if kind != KeyKind::Bytes && trim(key) != key {
        Some("has spaces around it")
    } else if kind == KeyKind::Url && key.contains(&b'\t') {
        Some("holds a tab")
    } else if key.starts_with("\u{feff}".as_bytes()) {
        Some("starts with a byte-order mark")
    } else if first_line && binary_format(key).is_some() {
        Some("starts like a binary file")
    } else {
        None
    }
}
