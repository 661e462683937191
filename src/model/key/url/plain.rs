//! Recognises, without parsing it, an ordinary URL that the parser would leave as it is. Most links
//! are *plain* in this sense. Anything in doubt is left to the parser.

use super::{escaped_byte, is_unreserved};

// The bits of a byte's class.
const NOT_HOST: u8 = 1;
const NOT_PATH: u8 = 2;
const NOT_QUERY: u8 = 4;
const PERCENT: u8 = 8;

/// For each byte, the parts of a plain URL in which it may not appear, and whether it is `%`.
const CLASSES: [u8; 256] = {
    let mut classes = [0; 256];
    let mut index = 0;
    while index < 256 {
        classes[index] = match index as u8 {
            b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.' => 0,
            b'%' => NOT_HOST | PERCENT,
            b'\'' => NOT_HOST | NOT_QUERY,
            b'!' | b'$' | b'&' | b'('..=b',' | b'/' | b':' | b';' | b'=' => NOT_HOST,
            b'?' | b'@' | b'[' | b']' => NOT_HOST,
            byte if is_unreserved(byte) => NOT_HOST,
            _ => NOT_HOST | NOT_PATH | NOT_QUERY,
        };
        index += 1;
    }
    classes
};

pub(super) struct HostAndRest<'a> {
    pub host: &'a [u8],
    /// The path, the query and the fragment.
    pub rest: &'a [u8],
}

/// Splits a URL where its path starts, if it is canonical up to there.
#[inline]
pub(super) fn split_at_path(url: &[u8]) -> Option<HostAndRest<'_>> {
    let (rest, default_port) = match url {
        [b'h', b't', b't', b'p', b's', b':', b'/', b'/', rest @ ..] => (rest, 443),
        [b'h', b't', b't', b'p', b':', b'/', b'/', rest @ ..] => (rest, 80),
        _ => return None,
    };
    let (host, rest) = rest.split_at(rest.iter().position(|&b| class(b) != 0)?);
    let (port, rest) = rest.split_at(rest.iter().position(|&b| b == b'/')?);
    if is_plain_host(host) && is_plain_port(port, default_port) {
        Some(HostAndRest { host, rest })
    } else {
        None
    }
}

/// The URL up to its fragment, if that much is canonical and the fragment is one to drop.
#[inline]
pub(super) fn without_fragment(text: &str, keep_fragment: bool) -> Option<&str> {
    let rest = split_at_path(text.as_bytes())?.rest;
    let (rest, fragment) = rest.split_at(memchr::memchr(b'#', rest).unwrap_or(rest.len()));
    let (path, query) = rest.split_at(memchr::memchr(b'?', rest).unwrap_or(rest.len()));

    // `fragment` includes its `#`. One that starts with a reserved character may be a route.
    let is_dropped = match *fragment {
        [] => true,
        [_] => !keep_fragment,
        [_, first, ..] => !keep_fragment && is_unreserved(first),
    };
    // `/.` may start a dot segment, which the parser would resolve.
    let is_plain = is_dropped
        && is_plain_part(path, NOT_PATH)
        && is_plain_part(query, NOT_QUERY)
        && !has_pair(path, *b"/.");
    if !is_plain {
        return None;
    }
    Some(&text[..text.len() - fragment.len()])
}

#[inline]
fn class(byte: u8) -> u8 {
    CLASSES[usize::from(byte)]
}

/// Whether `first` is ever followed by `second`. The loop has no early exit, so that it compiles to
/// vector code.
#[inline]
fn has_pair(bytes: &[u8], [first, second]: [u8; 2]) -> bool {
    let pairs = bytes.iter().zip(bytes.get(1..).unwrap_or_default());
    pairs.fold(false, |found, (&a, &b)| {
        found | ((a == first) & (b == second))
    })
}

/// A host is not plain if its last label starts with a digit, as in an IPv4 address, or if it has
/// the `--` of Punycode's `xn--`.
#[inline]
fn is_plain_host(host: &[u8]) -> bool {
    let last_label = host.rsplit(|&byte| byte == b'.').next().unwrap_or_default();
    last_label.first().is_some_and(u8::is_ascii_lowercase) && !has_pair(host, *b"--")
}

/// `port` includes its `:`. The parser would drop a default port and any leading zeros.
#[inline]
fn is_plain_port(port: &[u8], default: u16) -> bool {
    match port {
        [] => true,
        [b':', b'1'..=b'9', ..] => str::from_utf8(&port[1..])
            .is_ok_and(|digits| digits.parse().is_ok_and(|port: u16| port != default)),
        _ => false,
    }
}

/// Whether a path or a query has no byte of the class `forbidden`, and only normalised escapes.
#[inline]
fn is_plain_part(part: &[u8], forbidden: u8) -> bool {
    let classes = part.iter().fold(0, |all, &byte| all | class(byte));
    let is_plain_escape = |at: usize| {
        let digits = &part[at + 1..];
        escaped_byte(digits).is_some_and(|byte| !is_unreserved(byte))
            && !digits[..2].iter().any(u8::is_ascii_lowercase)
    };
    classes & forbidden == 0
        && (classes & PERCENT == 0 || memchr::memchr_iter(b'%', part).all(is_plain_escape))
}
