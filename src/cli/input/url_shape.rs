//! A quick test that tells a URL from a heading, a note or a row of a table.

/// False for text that is plainly not a URL. One with no scheme, such as `shop.example/a` or `/a`,
/// passes, as a `url` set can hold it.
#[inline]
pub fn may_be_url(text: &[u8]) -> bool {
    let is_web = (text.strip_prefix(b"https://")).or_else(|| text.strip_prefix(b"http://"));
    if let Some(rest) = is_web {
        let host = authority(rest).rsplit(|&byte| byte == b'@').next();
        return !host
            .unwrap_or_default()
            .iter()
            .any(|byte| b" ,;|".contains(byte));
    }
    let fits_a_scheme = |byte: &&u8| byte.is_ascii_alphanumeric() || b"+-.".contains(byte);
    let (scheme, rest) = text.split_at(text.iter().take_while(fits_a_scheme).count());
    let is_free_text = |name: &&str| scheme.eq_ignore_ascii_case(name.as_bytes());
    let has_scheme = scheme.first().is_some_and(u8::is_ascii_alphabetic) && rest.starts_with(b":");
    if has_scheme && (rest.starts_with(b"://") || FREE_TEXT_SCHEMES.iter().any(is_free_text)) {
        return true;
    }
    let (start, page) = (authority(text), text.split(|&byte| byte == b'?').next());
    !page
        .unwrap_or_default()
        .iter()
        .any(|byte| b" ,".contains(byte))
        && !start.iter().any(|byte| b";|\"<>{}".contains(byte))
        && (has_scheme || start.contains(&b'.') || start.len() < text.len())
}

/// Links in these schemes may hold spaces and commas anywhere.
const FREE_TEXT_SCHEMES: [&str; 4] = ["data", "javascript", "mailto", "tel"];

#[inline]
fn authority(text: &[u8]) -> &[u8] {
    &text[..memchr::memchr3(b'/', b'?', b'#', text).unwrap_or(text.len())]
}
