//! Removes the spaces and byte-order marks around a key.

const BYTE_ORDER_MARK: char = '\u{feff}';
const ZERO_WIDTH_SPACE: char = '\u{200b}';

/// Drops the byte-order marks that joining files leaves at the start of a line.
#[inline]
pub(super) fn without_marks(mut text: &[u8]) -> &[u8] {
    while let Some(rest) = text.strip_prefix("\u{feff}".as_bytes()) {
        text = rest;
    }
    text
}

/// Drops the spaces around a URL or a number. Those include the no-break spaces that come with
/// pasted text, and the byte-order marks that `cat` leaves between files.
#[inline]
pub(super) fn trim(text: &[u8]) -> &[u8] {
    let text = text.trim_ascii();
    if text.first().is_none_or(u8::is_ascii) && text.last().is_none_or(u8::is_ascii) {
        return text;
    }
    let is_blank = |c: char| c.is_whitespace() || c == BYTE_ORDER_MARK || c == ZERO_WIDTH_SPACE;
    match str::from_utf8(text) {
        Ok(utf8) => utf8.trim_matches(is_blank).as_bytes(),
        Err(_) => text,
    }
}
