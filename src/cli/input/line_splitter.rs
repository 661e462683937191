//! One key per line, ended by LF or CRLF.

use memchr::{memchr, memchr_iter, memchr2};

use super::collector::Collector;
use super::guard::binary_format;
use super::source::Source;
use super::trim::trim;
use crate::model::KeyKind;
use crate::util::Size;

/// Gives `take` each line of up to `limit` bytes, with its number.
pub(super) fn split(
    source: &mut Source,
    limit: usize,
    take: impl Fn(&mut Collector, u64, &[u8]),
) -> Result<(), String> {
    // Whether the only line so far that is not empty has a CR inside it. `None` before that line.
    let mut all_cr = None;
    let mut line = 0;
    let mut pass_on = |keys: &mut Collector, text: &[u8], is_cut: bool| {
        line += 1;
        if all_cr != Some(false) && !without_cr(text).is_empty() {
            all_cr = Some(all_cr.is_none() && has_inner_cr(text));
        }
        if is_cut || text.len() > limit {
            let limit = Size(limit as u64);
            return keys.bad(line, format!("the line is too long: the limit is {limit}"));
        }
        take(keys, line, without_cr(text));
    };
    // `searched` bytes of the unread text are known to hold no LF.
    let (mut searched, mut is_cut) = (0, false);
    loop {
        let (text, keys) = source.unread_and_keys();
        let mut start = 0;
        for end in memchr_iter(b'\n', &text[searched..]) {
            pass_on(
                keys,
                &text[start..searched + end],
                std::mem::take(&mut is_cut),
            );
            start = searched + end + 1;
        }
        if text.len() - start > limit {
            (start, is_cut) = (text.len() - limit / 2, true);
        }
        searched = text.len() - start;
        source.consume(start);
        if !source.fill()? {
            break;
        }
    }
    let (text, keys) = source.unread_and_keys();
    pass_on(keys, text, is_cut);
    if all_cr == Some(true) {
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
        // That covers UTF-16 with no byte-order mark.
        Some("holds a NUL byte")
    } else if str::from_utf8(key).is_err() {
        // That covers the magic numbers of gzip and UTF-16.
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
