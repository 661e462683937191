//! A quick test that tells a URL from a heading, a note or a row of a table.

/// Links in these schemes may hold spaces and commas anywhere.
const FREE_TEXT_SCHEMES: [&str; 4] = ["data", "javascript", "mailto", "tel"];

/// False for text that is plainly not a URL. A URL with no scheme, such as `shop.example/a` or
/// `/a`, passes, as a `url` set can hold it.
#[inline]
pub fn may_be_url(text: &[u8]) -> bool {
    if let Some(rest) = without_web_scheme(text) {
        let host = authority(rest).rsplit(|&byte| byte == b'@').next();
        return !holds_any(host.unwrap_or_default(), b" ,;|");
    }

    let fits_a_scheme = |byte: &&u8| byte.is_ascii_alphanumeric() || b"+-.".contains(byte);
    let (scheme, rest) = text.split_at(text.iter().take_while(fits_a_scheme).count());
    let is_free_text = |name: &&str| scheme.eq_ignore_ascii_case(name.as_bytes());
    let has_scheme = scheme.first().is_some_and(u8::is_ascii_alphabetic) && rest.starts_with(b":");
    if has_scheme && (rest.starts_with(b"://") || FREE_TEXT_SCHEMES.iter().any(is_free_text)) {
        return true;
    }

    let host = authority(text);
    let before_query = text.split(|&byte| byte == b'?').next().unwrap_or_default();
    if holds_any(before_query, b" ,") || holds_any(host, b";|\"<>{}") {
        return false;
    }
    // A bare word, such as the heading `url`, has no scheme, no dot and nothing after its host.
    has_scheme || host.contains(&b'.') || host.len() < text.len()
}

#[inline]
fn without_web_scheme(text: &[u8]) -> Option<&[u8]> {
    text.strip_prefix(b"https://")
        .or_else(|| text.strip_prefix(b"http://"))
}

/// The text before the first `/`, `?` or `#`.
#[inline]
fn authority(text: &[u8]) -> &[u8] {
    &text[..memchr::memchr3(b'/', b'?', b'#', text).unwrap_or(text.len())]
}

#[inline]
fn holds_any<const N: usize>(text: &[u8], bytes: &[u8; N]) -> bool {
    text.iter().any(|byte| bytes.contains(byte))
}
