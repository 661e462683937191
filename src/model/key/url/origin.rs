//! Finds the scheme and the host in text that may or may not be a URL.

use std::borrow::Cow;

use url::Url;

use super::plain;

/// The start of a key, through the `/`, `?` or `#` that follows its host. Keys with the same origin
/// have the same host.
pub fn origin(key: &[u8]) -> Option<&[u8]> {
    let host_start = memchr::memchr(b'/', key)? + 2;
    let (scheme, rest) = key.split_at_checked(host_start)?;
    if !scheme.ends_with(b"://") {
        return None;
    }
    match memchr::memchr3(b'/', b'?', b'#', rest) {
        Some(end) => Some(&key[..=host_start + end]),
        None => Some(key),
    }
}

/// The host of an [`origin`], as a browser would spell it.
pub fn host(origin: &[u8]) -> Option<Cow<'_, [u8]>> {
    if let Some(parts) = plain::split_at_path(origin) {
        return Some(parts.host.into());
    }
    let url = Url::parse(str::from_utf8(origin).ok()?).ok()?;
    Some(url.host_str()?.as_bytes().to_vec().into())
}

/// Whether a prefix starts like `shop.example` or `localhost:8080`, which no canonical URL does.
pub fn lacks_scheme(prefix: &str) -> bool {
    let start = prefix.split(['/', '?', '#']).next().unwrap_or_default();
    match start.split_once(':') {
        Some((_, rest)) => rest.starts_with(|c: char| c.is_ascii_digit()),
        None => true,
    }
}
