//! The checks that every key passes on its way into a batch.

use std::borrow::Cow;
use std::sync::Arc;

use encoding_rs::{Encoding, UTF_8};

use super::lines::{BadLine, Lines};
use super::trim::{trim, without_marks};
use super::url_shape::may_be_url;
use super::{InputOptions, Syntax, field};
use crate::model::{KeyKind, MAX_KEY_BYTES};
use crate::wire::key::read_key;

/// Checks the keys of one file, and gathers the good ones and the bad lines into batches.
pub(super) struct Collector {
    file: Arc<str>,
    kind: KeyKind,
    is_json: bool,
    is_vouched_for: bool,
    expects_text: bool,
    utf8_only: bool,
    decoded_from: Option<&'static Encoding>,
    batch: Lines,
}

impl Collector {
    pub fn new(
        file: &str,
        options: &InputOptions,
        decoded_from: Option<&'static Encoding>,
    ) -> Self {
        Self {
            file: file.into(),
            kind: options.kind,
            is_json: matches!(options.syntax, Syntax::Jsonl) && options.kind != KeyKind::Integer,
            is_vouched_for: options.is_vouched_for,
            expects_text: options.expects_text(),
            utf8_only: options.utf8_only || options.encoding == Some(UTF_8),
            decoded_from,
            batch: Lines::default(),
        }
    }

    /// Takes a key as typed, and skips an empty one.
    #[inline]
    pub fn text(&mut self, line: u64, text: &[u8]) {
        let key = match self.kind {
            KeyKind::Bytes => without_marks(text),
            KeyKind::Url | KeyKind::Integer => trim(text),
        };
        if self.expects_text && memchr::memchr2(0, b'\r', key).is_some() {
            return self.not_text(line, key);
        }
        if key.is_empty() || !self.check_encoding(line, key) {
            return;
        }
        match self.kind {
            // The URL parser drops tabs, which would join two columns into one key.
            KeyKind::Url if memchr::memchr(b'\t', key).is_some() => self.bad(
                line,
                "the URL holds a tab: if the file is a table, give --column and --delimiter tab",
            ),
            KeyKind::Url if !self.is_vouched_for && !may_be_url(key) => self.bad(
                line,
                "the key is not a URL: skip a table's header with --header, or take any text \
                 with --format lines",
            ),
            _ => self.push(line, key),
        }
    }

    /// Takes a key as a JSON value, and skips a blank line. The value is the key exactly.
    pub fn json(&mut self, line: u64, text: &[u8]) {
        let value = trim(text);
        if value.is_empty() || !self.check_encoding(line, value) {
            return;
        }
        match read_key(value) {
            Ok(key) => self.push(line, &key),
            Err(_) if value.starts_with(b"{") => self.bad(
                line,
                r#"the object is not {"hex": "..."}: name the key's field with --field"#,
            ),
            Err(why) => self.bad(line, why),
        }
    }

    /// Takes a key from a field of a JSON object, as from a cell of a table.
    pub fn field(&mut self, line: u64, text: &[u8], name: &str) {
        let object = trim(text);
        if object.is_empty() {
            return;
        }
        let value = match field::find(object, name) {
            Ok(value) => value,
            Err(why) => return self.bad(line, why),
        };
        match read_key(value) {
            Ok(key) if trim(&key).is_empty() => self.bad(line, "the field is blank"),
            Ok(key) if memchr::memchr2(b'\n', b'\r', &key).is_some() => {
                self.bad(line, "the field holds a line break")
            }
            Ok(key) => self.text(line, &key),
            Err(_) => self.bad(
                line,
                "the field is empty, or is neither a string nor a whole number",
            ),
        }
    }

    pub fn skip_title_row(&mut self) {
        self.batch.title_rows += 1;
    }

    #[cold]
    pub fn bad(&mut self, line: u64, why: impl Into<Cow<'static, str>>) {
        let why = why.into();
        self.batch.bad.push(BadLine { line, why });
    }

    #[cold]
    fn not_text(&mut self, line: u64, key: &[u8]) {
        let why = if key.contains(&0) {
            "the line holds a NUL byte: unpack an archive, or give UTF-16 its --encoding"
        } else {
            r"the line holds a CR: if lines end with CR alone, use tr '\r' '\n'"
        };
        self.bad(line, why);
    }

    /// Takes the batch that has been gathered since the last call, unless it has nothing to report.
    pub fn take(&mut self) -> Option<Lines> {
        if self.batch.is_empty() && self.batch.bad.is_empty() && self.batch.title_rows == 0 {
            return None;
        }
        self.batch.file = self.file.clone();
        self.batch.is_json = self.is_json;
        let next = self.batch.sized_for_next();
        Some(std::mem::replace(&mut self.batch, next))
    }

    #[inline]
    fn push(&mut self, line: u64, key: &[u8]) {
        if key.len() > MAX_KEY_BYTES {
            return self.bad(line, too_long());
        }
        self.batch.push(line, key);
    }

    /// Whether `text` is well encoded. If it is not, its line is noted as bad.
    #[inline]
    fn check_encoding(&mut self, line: u64, text: &[u8]) -> bool {
        let why = match self.decoded_from {
            // The decoder turns every fault into this one character, which would merge keys.
            Some(encoding) if memchr::memmem::find(text, "\u{fffd}".as_bytes()).is_some() => {
                let name = encoding.name();
                format!("the line is not valid {name}, or holds U+FFFD, the mark of a lost letter")
            }
            None if self.utf8_only && str::from_utf8(text).is_err() => {
                "the line is not UTF-8: name the file's encoding, as in --encoding windows-1252"
                    .to_owned()
            }
            _ => return true,
        };
        self.bad(line, why);
        false
    }
}

pub(super) fn too_long() -> String {
    format!("the key is too long: the limit is {MAX_KEY_BYTES} bytes")
}
