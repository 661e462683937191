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

/// Fills a batch.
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
        let key = if self.kind != KeyKind::Bytes {
            trim(text)
        } else {
            without_marks(text)
        };
        if self.expects_text && memchr::memchr2(0, b'\r', key).is_some() {
            return self.not_text(line, key);
        }
        if key.is_empty() || !self.is_well_encoded(line, key) {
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
        if !value.is_empty() && self.is_well_encoded(line, value) {
            match read_key(value) {
                Ok(key) => self.push(line, &key),
                Err(_) if value.starts_with(b"{") => self.bad(
                    line,
                    r#"the object is not {"hex": "..."}: name the key's field with --field"#,
                ),
                Err(why) => self.bad(line, why),
            }
        }
    }

    /// Takes a key from a field of a JSON object, as from a cell of a table.
    pub fn field(&mut self, line: u64, text: &[u8], name: &str) {
        let object = trim(text);
        if object.is_empty() {
            return;
        }
        let no_key = |_| "the field is empty, or is neither a string nor a whole number";
        match field::find(object, name).and_then(|value| read_key(value).map_err(no_key)) {
            Ok(key) if trim(&key).is_empty() => self.bad(line, "the field is blank"),
            Ok(key) if memchr::memchr2(b'\n', b'\r', &key).is_some() => {
                self.bad(line, "the field holds a line break")
            }
            Ok(key) => self.text(line, &key),
            Err(why) => self.bad(line, why),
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

    /// What has come since the last call, if anything has.
    pub fn take(&mut self) -> Option<Lines> {
        if self.batch.is_empty() && self.batch.bad.is_empty() && self.batch.title_rows == 0 {
            return None;
        }
        // The next batch is likely to be much like this one.
        let room = |used: usize| used + used / 8;
        let next = Lines {
            bytes: Vec::with_capacity(room(self.batch.bytes.len())),
            ends: Vec::with_capacity(room(self.batch.len())),
            lines: Vec::with_capacity(room(self.batch.len())),
            ..Lines::default()
        };
        (self.batch.file, self.batch.is_json) = (self.file.clone(), self.is_json);
        Some(std::mem::replace(&mut self.batch, next))
    }

    #[inline]
    fn push(&mut self, line: u64, key: &[u8]) {
        if key.len() > MAX_KEY_BYTES {
            return self.bad(line, too_long());
        }
        self.batch.bytes.extend_from_slice(key);
        self.batch.ends.push(self.batch.bytes.len() as u32);
        self.batch.lines.push(line);
    }

    #[inline]
    fn is_well_encoded(&mut self, line: u64, text: &[u8]) -> bool {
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
