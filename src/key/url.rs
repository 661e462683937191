//! The rules that make two spellings of a URL one key. Merging two different pages loses one, so
//! only what cannot change the page is normalised by default.

use serde::{Deserialize, Serialize};
use url::{Position, Url};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct UrlRules {
    /// Stored with the set, so that later rules never change which of its keys are equal.
    pub version: u32,
    pub keep_fragment: bool,
    pub sort_query: bool,
    /// Names of query parameters to drop; `*` stands for any run of characters.
    pub drop_params: Vec<String>,
}

impl Default for UrlRules {
    fn default() -> Self {
        Self {
            version: 1,
            keep_fragment: false,
            sort_query: false,
            drop_params: Vec::new(),
        }
    }
}

impl UrlRules {
    /// The stored form of a URL, or `None` if it does not parse and is compared as sent.
    pub fn canonical(&self, text: &str) -> Option<String> {
        let url = Url::parse(text).ok()?;
        let mut out = String::with_capacity(text.len() + 1);
        out.push_str(&url[..Position::BeforePath]);
        push_normalised(&mut out, url.path());
        if let Some(query) = url.query() {
            self.push_query(&mut out, query);
        }
        // A fragment that starts with `/` or `!` is a route of a single-page application.
        let kept = |fragment: &&str| self.keep_fragment || fragment.starts_with(['/', '!']);
        if let Some(fragment) = url.fragment().filter(kept) {
            out.push('#');
            push_normalised(&mut out, fragment);
        }
        Some(out)
    }

    /// The stored form of a prefix.
    pub fn canonical_prefix(&self, prefix: &str) -> String {
        self.canonical(prefix).unwrap_or_else(|| prefix.to_owned())
    }

    fn push_query(&self, out: &mut String, query: &str) {
        if !self.sort_query && self.drop_params.is_empty() {
            out.push('?');
            return push_normalised(out, query);
        }
        let mut normalised = String::new();
        push_normalised(&mut normalised, query);
        fn name(pair: &str) -> &str {
            pair.split_once('=').map_or(pair, |(name, _)| name)
        }
        let mut pairs: Vec<&str> = normalised.split('&').collect();
        pairs.retain(|pair| !self.drop_params.iter().any(|p| glob(p, name(pair))));
        if self.sort_query {
            // Stable, because the order of a repeated parameter's values can matter.
            pairs.sort_by_key(|pair| name(pair));
        }
        if !pairs.is_empty() {
            out.push('?');
            out.push_str(&pairs.join("&"));
        }
    }
}

/// Upper-cases escapes and decodes those of unreserved characters. Nothing is decoded in a part
/// with a stray `%`, where a decoded digit could build a new escape.
fn push_normalised(out: &mut String, part: &str) {
    let escaped = |piece: &str| {
        let hex = piece.get(..2)?;
        u8::from_str_radix(hex, 16)
            .ok()
            .filter(|_| !hex.starts_with('+'))
    };
    let mut pieces = part.split('%');
    out.push_str(pieces.next().unwrap_or_default());
    let may_decode = pieces.clone().all(|piece| escaped(piece).is_some());
    for piece in pieces {
        match escaped(piece) {
            Some(byte)
                if may_decode && (byte.is_ascii_alphanumeric() || b"-._~".contains(&byte)) =>
            {
                out.push(byte.into());
                out.push_str(&piece[2..]);
            }
            Some(_) => {
                out.push('%');
                out.push_str(&piece[..2].to_ascii_uppercase());
                out.push_str(&piece[2..]);
            }
            None => {
                out.push('%');
                out.push_str(piece);
            }
        }
    }
}

fn glob(pattern: &str, name: &str) -> bool {
    let Some((head, tail)) = pattern.split_once('*') else {
        return pattern == name;
    };
    let (middle, last) = tail.rsplit_once('*').unwrap_or(("", tail));
    let inner = name.strip_prefix(head).and_then(|n| n.strip_suffix(last));
    inner
        .and_then(|inner| {
            (middle.split('*')).try_fold(inner, |rest, part| Some(rest.split_once(part)?.1))
        })
        .is_some()
}
