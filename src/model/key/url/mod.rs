//! The rules that make two spellings of a URL one key. Merging two different pages loses one, so
//! only what cannot change the page is normalised by default.
//!
//! These rules are a stored format: a set's keys were written under them. Any change to a result
//! needs a new [`UrlRules::version`].

mod origin;
mod plain;

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use url::{Host, Position, Url, form_urlencoded};

use crate::{Error, Result};
pub use origin::{host, lacks_scheme, origin};

/// How many more times a URL of another scheme than HTTP's is parsed, at most, until it stops
/// changing.
const MAX_REPARSES: usize = 4;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct UrlRules {
    /// Stored with the set, so that later rules never change which of its keys are equal. Version 1
    /// keeps an empty `#!`, and does not treat `;` as a separator of parameters.
    pub version: u32,
    pub keep_fragment: bool,
    pub sort_query: bool,
    /// Names of query parameters to drop; `*` stands for any run of characters.
    pub drop_params: Vec<String>,
}

impl Default for UrlRules {
    fn default() -> Self {
        Self {
            version: 2,
            keep_fragment: false,
            sort_query: false,
            drop_params: Vec::new(),
        }
    }
}

impl UrlRules {
    /// The stored form of a URL, or `None` if it does not parse and is compared as sent.
    #[inline]
    pub fn canonical<'a>(&self, text: &'a str) -> Option<Cow<'a, str>> {
        let Some(url) = plain::without_fragment(text, self.keep_fragment) else {
            return self.canonical_by_parsing(text).map(Cow::Owned);
        };
        if !self.changes_queries() {
            return Some(Cow::Borrowed(url));
        }
        if self.drops_at_semicolons() && url.contains(';') {
            return self.canonical_by_parsing(text).map(Cow::Owned);
        }
        match url.split_once('?') {
            Some((page, query)) => {
                let mut out = String::with_capacity(url.len());
                out.push_str(page);
                self.push_query(&mut out, query);
                Some(Cow::Owned(out))
            }
            None => Some(Cow::Borrowed(url)),
        }
    }

    /// The definition of [`Self::canonical`], without its shortcut.
    pub fn canonical_by_parsing(&self, text: &str) -> Option<String> {
        let url = Url::parse(text).ok()?;
        let mut out = self.serialise(&url);
        if !matches!(url.scheme(), "http" | "https") {
            // In other schemes our changes can give the parser more to do: `file:///%43|/` comes to
            // name a drive, and `data:a #b` to end in a space.
            for _ in 0..MAX_REPARSES {
                match Url::parse(&out).map(|again| self.serialise(&again)) {
                    Ok(again) if again != out => out = again,
                    _ => break,
                }
            }
        }
        Some(out)
    }

    /// The stored form of a prefix. Fails if the rules would change the prefix so that it matches
    /// keys which it does not spell.
    pub fn canonical_prefix(&self, prefix: &str) -> Result<String> {
        // A prefix stops in mid-URL. With one more character after it, its last `.` is not taken
        // for a dot segment, nor its last space trimmed, nor its last `#` dropped.
        let more = if prefix.ends_with('#') { '/' } else { '~' };
        let longer = format!("{prefix}{more}");

        let lossless = Self {
            version: self.version,
            keep_fragment: true,
            ..Self::default()
        };
        let spelled = lossless.canonical(&longer);
        let Some(stored) = spelled.as_ref().and_then(|url| url.strip_suffix(more)) else {
            return self.host_prefix(prefix);
        };
        if self.canonical(&longer) != spelled {
            return Err(Error::AmbiguousPrefix);
        }
        Ok(stored.to_owned())
    }

    /// A prefix that stops before the path means exactly that host, and none with a longer name.
    fn host_prefix(&self, prefix: &str) -> Result<String> {
        let Ok(url) = Url::parse(prefix) else {
            return Ok(prefix.to_owned());
        };
        match url.host() {
            // The parser reads `10.1` as 10.0.0.1.
            Some(Host::Ipv4(address)) if !prefix.contains(&address.to_string()) => {
                Err(Error::Invalid(
                    "`prefix` ends in part of an IP address: write all four numbers".into(),
                ))
            }
            _ => Ok(self.serialise(&url)),
        }
    }

    fn serialise(&self, url: &Url) -> String {
        let mut out = String::with_capacity(url.as_str().len());
        push_normalised(&mut out, &url[..Position::BeforePath]);

        let path_start = out.len();
        push_normalised(&mut out, url.path());
        if self.drops_at_semicolons() && url.has_host() && url.path().contains(';') {
            let path = out.split_off(path_start);
            let segments = path.split('/').map(|segment| self.path_segment(segment));
            out.push_str(&Vec::from_iter(segments).join("/"));
        }

        match url.query() {
            Some(query) if self.changes_queries() => {
                let mut normalised = String::with_capacity(query.len());
                push_normalised(&mut normalised, query);
                self.push_query(&mut out, &normalised);
            }
            _ => push_normalised(&mut out, &url[Position::AfterPath..Position::AfterQuery]),
        }

        if let Some(fragment) = url.fragment()
            && (self.keep_fragment || self.is_route(fragment))
        {
            out.push('#');
            push_normalised(&mut out, fragment);
        }
        out
    }

    /// A fragment that starts with `/` or `!` is a route of a single-page application.
    fn is_route(&self, fragment: &str) -> bool {
        fragment.starts_with(['/', '!']) && (fragment != "!" || self.version < 2)
    }

    fn changes_queries(&self) -> bool {
        self.sort_query || !self.drop_params.is_empty()
    }

    fn drops_at_semicolons(&self) -> bool {
        self.version >= 2 && !self.drop_params.is_empty()
    }

    /// A segment of a path without the `;name=value` parameters that are to be dropped.
    fn path_segment(&self, segment: &str) -> String {
        // A `*` alone is how users drop the query, and `/cars;colour=red` is a page of its own.
        let patterns = self
            .drop_params
            .iter()
            .filter(|pattern| pattern.contains(|c| c != '*'));
        let mut kept = Vec::new();
        for (index, part) in segment.split(';').enumerate() {
            let is_parameter = index > 0 && part.contains('=');
            if !(is_parameter && matches_any(patterns.clone(), part)) {
                kept.push(part);
            }
        }
        let kept = kept.join(";");

        // What is left of `..;sid=1` would step up to another folder.
        if matches!(&*kept, "." | "..") {
            return segment.into();
        }
        kept
    }

    /// What is left of the text between two `&`. Some sites separate parameters with `;` too, so
    /// what follows a dropped parameter's `;` may name the page.
    fn query_pair<'a>(&self, pair: &'a str) -> Option<Cow<'a, str>> {
        let is_dropped = |part: &str| matches_any(self.drop_params.iter(), part);
        if !(self.drops_at_semicolons() && pair.contains(';')) {
            if is_dropped(pair) {
                return None;
            }
            return Some(pair.into());
        }

        // After a part that stays, one with no `=` may be an item of its list, as in `cols=id;ref`.
        let parts = pair.split(';').skip_while(|part| is_dropped(part));
        let kept = parts.filter(|part| !part.contains('=') || !is_dropped(part));
        let kept = Vec::from_iter(kept).join(";");
        if kept.is_empty() {
            return None;
        }
        Some(kept.into())
    }

    /// Drops and sorts the parameters of a query whose escapes are normalised.
    fn push_query(&self, out: &mut String, query: &str) {
        let mut pairs = Vec::from_iter(query.split('&').filter_map(|pair| self.query_pair(pair)));
        if self.sort_query {
            // Stable, because the order of a repeated parameter's values can matter.
            pairs.sort_by(|a, b| name_of(a).cmp(name_of(b)));
        }
        for (index, pair) in pairs.iter().enumerate() {
            out.push(if index == 0 { '?' } else { '&' });
            out.push_str(pair);
        }
    }
}

fn name_of(parameter: &str) -> &str {
    parameter
        .split_once('=')
        .map_or(parameter, |(name, _)| name)
}

/// Whether a pattern matches the parameter's name, which it may spell with its escapes or without.
fn matches_any<'a>(patterns: impl Iterator<Item = &'a String> + Clone, parameter: &str) -> bool {
    let name = name_of(parameter);
    let matches = |name: &str| patterns.clone().any(|pattern| glob(pattern, name));
    if matches(name) {
        return true;
    }
    name.contains('%')
        && form_urlencoded::parse(name.as_bytes()).any(|(decoded, _)| matches(&decoded))
}

/// Upper-cases escapes and decodes those of unreserved characters, except for a hex digit that
/// could join a stray `%` in a new escape.
fn push_normalised(out: &mut String, part: &str) {
    let mut pieces = part.split('%');
    out.push_str(pieces.next().unwrap_or_default());
    for piece in pieces {
        let Some(byte) = escaped_byte(piece.as_bytes()) else {
            out.push('%');
            out.push_str(piece);
            continue;
        };
        let after_stray = match *out.as_bytes() {
            [.., b'%'] => true,
            [.., b'%', digit] => digit.is_ascii_hexdigit(),
            _ => false,
        };
        if is_unreserved(byte) && !(after_stray && byte.is_ascii_hexdigit()) {
            out.push(byte.into());
        } else {
            out.push('%');
            out.extend(piece[..2].chars().map(|digit| digit.to_ascii_uppercase()));
        }
        out.push_str(&piece[2..]);
    }
}

/// The byte that the two hex digits after a `%` stand for.
fn escaped_byte(after_percent: &[u8]) -> Option<u8> {
    let digit = |at: usize| char::from(*after_percent.get(at)?).to_digit(16);
    Some((digit(0)? * 16 + digit(1)?) as u8)
}

const fn is_unreserved(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'.' | b'_' | b'~')
}

/// Whether `name` matches a pattern in which `*` stands for any run of characters.
fn glob(pattern: &str, name: &str) -> bool {
    let Some((head, tail)) = pattern.split_once('*') else {
        return pattern == name;
    };
    let (middle, last) = tail.rsplit_once('*').unwrap_or(("", tail));
    let Some(mut rest) = name
        .strip_prefix(head)
        .and_then(|rest| rest.strip_suffix(last))
    else {
        return false;
    };
    // The pieces between the stars must appear in order in what is left.
    for piece in middle.split('*') {
        match rest.split_once(piece) {
            Some((_, after)) => rest = after,
            None => return false,
        }
    }
    true
}
