//! What is kept of one row of a table: its key's cell, its shape, and the signs of a misreading.

use xxhash_rust::xxh3::xxh3_64;

use super::rows::{Cell, Quoting, RowSpan};
use super::trim::{trim, without_marks};
use crate::model::MAX_KEY_BYTES;

pub const DELIMITERS: &[u8] = b",;\t|";

#[derive(Default)]
pub struct RowSummary {
    pub span: RowSpan,
    pub cells: usize,
    /// The number of cells up to the last one that is not blank.
    pub filled: usize,
    /// Of the cells' texts, in any order.
    pub digest: u64,
    pub key: Option<KeyCell>,
    /// The first cell that starts like a URL.
    pub first_url: Option<usize>,
    /// Whether more than one cell holds the column's name.
    pub named_twice: bool,
    /// The delimiter that its first cell names, if that reads like Excel's `sep=;`.
    pub declares: Option<u8>,
    /// Whether a cell up to the key's seems to hold another delimiter.
    pub other_delimiter: bool,
    /// Whether a stray quote has run on to a quote on a later line.
    pub runaway: bool,
}

pub struct KeyCell {
    pub column: usize,
    /// Up to one byte past the longest key.
    pub text: Vec<u8>,
    pub quoting: Quoting,
    pub after_space: bool,
}

pub const RUNAWAY: &str =
    "a quoted cell spans lines and has text after its closing quote: look for a stray quote";

impl RowSummary {
    pub fn add(&mut self, cell: &Cell, is_key: bool) {
        let text = trim(cell.text);
        if !text.is_empty() {
            self.filled = self.cells + 1;
            self.digest = self.digest.wrapping_add(xxh3_64(text));
        }
        if text.starts_with(b"http://") || text.starts_with(b"https://") {
            self.first_url.get_or_insert(self.cells);
        }
        if is_key {
            self.named_twice |= self.key.is_some();
            self.key = Some(KeyCell {
                column: self.cells,
                text: cell.text[..cell.text.len().min(MAX_KEY_BYTES + 1)].to_vec(),
                quoting: cell.quoting,
                after_space: cell.after_space,
            });
        }
        self.runaway |= cell.quoting == Quoting::Stray && cell.spans_lines();
        self.cells += 1;
    }

    pub fn is_blank(&self) -> bool {
        let says_nothing = self.filled == 0 || self.filled == 1 && self.declares.is_some();
        says_nothing && self.span.endless.is_none()
    }

    pub fn key_text(&self) -> Option<&[u8]> {
        self.key.as_ref().map(|key| trim(&key.text))
    }

    pub fn with_range(&self, why: &str) -> String {
        let RowSpan {
            line, line_feeds, ..
        } = self.span;
        match line_feeds {
            0 => why.to_owned(),
            _ => format!(
                "{why} (the row takes up lines {line} to {})",
                line + line_feeds
            ),
        }
    }

    /// Fails if it is not known where the next row starts. That matters more `before_keys`, where
    /// the header may have been swallowed.
    pub fn check_whole(&self, before_keys: bool) -> Result<(), String> {
        let line = self.span.line;
        match self.span.endless {
            Some(why) => Err(format!(
                "the row at line {line} {why}, so no key from there on was read"
            )),
            None if self.runaway && before_keys => {
                Err(format!("at line {line}, {}", self.with_range(RUNAWAY)))
            }
            None => Ok(()),
        }
    }
}

/// A `;` is no delimiter where it starts a URL's `name=value`. Beside commas, a `;` or `|` with a
/// space after it is taken for prose.
pub fn holds_other_delimiter(cell: &Cell, is_whole_row: bool) -> bool {
    let starts_a_parameter = |rest: &[u8]| {
        let in_name = |byte: &&u8| byte.is_ascii_alphanumeric() || b"_-.".contains(byte);
        rest.get(rest.iter().take_while(in_name).count()) == Some(&b'=')
    };
    let parts = |(at, byte): (usize, &u8)| match byte {
        b';' if starts_a_parameter(&cell.text[at + 1..]) => false,
        b';' | b'|' => is_whole_row || cell.text.get(at + 1) != Some(&b' '),
        byte => *byte == b'\t',
    };
    cell.quoting != Quoting::Quoted && cell.text.iter().enumerate().any(parts)
}

pub fn declared_delimiter(cell: &Cell, present: u8) -> Option<u8> {
    match without_marks(cell.text).strip_prefix(b"sep=")? {
        [] if !cell.is_last => Some(present),
        &[byte] if DELIMITERS.contains(&byte) => Some(byte),
        _ => None,
    }
}
