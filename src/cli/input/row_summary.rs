//! What is kept of one row of a table: its key's cell, its shape, and the signs of a misreading.

use xxhash_rust::xxh3::xxh3_64;

use super::rows::{Cell, Quoting, RowSpan};
use super::trim::{trim, without_marks};
use crate::model::MAX_KEY_BYTES;

/// The delimiters that are recognised without `--delimiter`.
pub const DELIMITERS: &[u8] = b",;\t|";

#[derive(Default)]
pub struct RowSummary {
    pub span: RowSpan,
    pub cells: usize,
    /// The number of cells up to the last one that is not blank.
    pub filled: usize,
    /// A hash of the cells' texts that does not depend on their order.
    pub digest: u64,
    pub key: Option<KeyCell>,
    /// The first cell that starts like a URL.
    pub first_url: Option<usize>,
    /// Whether more than one cell holds the column's name.
    pub named_twice: bool,
    /// The delimiter that the first cell names, if that cell reads like Excel's `sep=;`.
    pub declares: Option<u8>,
    /// Whether a cell up to the key's seems to hold another delimiter.
    pub other_delimiter: bool,
    /// Whether a stray quote has run on to a quote on a later line.
    pub runaway: bool,
}

pub struct KeyCell {
    pub column: usize,
    /// The cell's text, cut off one byte past the longest key.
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

    /// Whether the row can be skipped: it has only blank cells, or is a `sep=` line.
    pub fn is_blank(&self) -> bool {
        let says_nothing = self.filled == 0 || (self.filled == 1 && self.declares.is_some());
        says_nothing && self.span.endless.is_none()
    }

    pub fn key_text(&self) -> Option<&[u8]> {
        self.key.as_ref().map(|key| trim(&key.text))
    }

    /// Adds the row's lines to a reason, if the row has more than one.
    pub fn with_range(&self, why: &str) -> String {
        if self.span.line_feeds == 0 {
            return why.to_owned();
        }
        let first = self.span.line;
        let last = first + self.span.line_feeds;
        format!("{why} (the row takes up lines {first} to {last})")
    }

    /// Fails if it is not known where the next row starts. With `before_keys`, a runaway quote
    /// fails too, because it may have swallowed the header.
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

/// Whether a cell of a row that was split at commas seems to hold another delimiter.
///
/// A `;` is no delimiter where it starts a URL's `name=value`. In a row that also has commas, a `;`
/// or `|` with a space after it is taken for prose.
pub fn holds_other_delimiter(cell: &Cell, is_whole_row: bool) -> bool {
    if cell.quoting == Quoting::Quoted {
        return false;
    }
    cell.text.iter().enumerate().any(|(at, byte)| {
        let rest = &cell.text[at + 1..];
        match byte {
            b';' if starts_with_parameter(rest) => false,
            b';' | b'|' => is_whole_row || !rest.starts_with(b" "),
            b'\t' => true,
            _ => false,
        }
    })
}

/// Whether `text` starts like `name=`.
fn starts_with_parameter(text: &[u8]) -> bool {
    let fits_a_name = |byte: &&u8| byte.is_ascii_alphanumeric() || b"_-.".contains(byte);
    let name_length = text.iter().take_while(fits_a_name).count();
    text.get(name_length) == Some(&b'=')
}

/// The delimiter that a first cell such as `sep=;` names. `present` is the delimiter that the row
/// was split at: a line that names that one has lost it, and reads `sep=` with a cell after it.
pub fn declared_delimiter(cell: &Cell, present: u8) -> Option<u8> {
    match without_marks(cell.text).strip_prefix(b"sep=")? {
        [] if !cell.is_last => Some(present),
        &[byte] if DELIMITERS.contains(&byte) => Some(byte),
        _ => None,
    }
}
