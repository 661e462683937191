//! The rows of a CSV file, as the `csv` crate parses them.
//!
//! The crate takes any quoting without complaint, so a stray quote would swallow rows in silence.
//! Each row is therefore laid beside its own text, which shows how its cells were quoted.

use std::io::SeekFrom;

use csv::{ByteRecord, Position, Reader, ReaderBuilder};
use memchr::{memchr, memchr_iter, memchr2};

use super::collector::Collector;
use super::source::Source;
use super::trim::trim;
use super::window::{TOO_LONG, Window};

/// Each quote that has spaces before it costs a second reading of the rest of its row.
const MAX_INDENTED_QUOTES: usize = 1000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Quoting {
    /// Any quote in it is text, as in `27" monitor`.
    None,
    Quoted,
    /// Text follows the closing quote.
    Stray,
}

pub struct Cell<'a> {
    pub text: &'a [u8],
    pub quoting: Quoting,
    /// Whether a space stood before it, or before its opening quote.
    pub after_space: bool,
    pub is_last: bool,
}

impl Cell<'_> {
    pub fn spans_lines(&self) -> bool {
        memchr2(b'\n', b'\r', self.text).is_some()
    }
}

/// Where a row lies in its file.
#[derive(Default)]
pub struct RowSpan {
    pub line: u64,
    /// How many more lines it takes up.
    pub line_feeds: u64,
    /// Why its end cannot be found, if it cannot.
    pub endless: Option<&'static str>,
}

pub struct RowReader<'s, 'a> {
    reader: Reader<Window<'s, 'a>>,
    record: ByteRecord,
    /// How much of the source's unread text the rows that were read take up.
    length: usize,
}

impl<'s, 'a> RowReader<'s, 'a> {
    pub fn new(source: &'s mut Source<'a>, delimiter: u8) -> Self {
        let window = Window {
            source,
            given: 0,
            delimiter,
            delimiters: 0,
            is_fresh: true,
            is_past_limit: false,
        };
        let mut builder = ReaderBuilder::new();
        builder.delimiter(delimiter).flexible(true);
        let mut reader = builder.from_reader(window);
        // Given a header, it neither skips the first row nor keeps copies of it.
        reader.set_byte_headers(ByteRecord::new());
        Self {
            reader,
            record: ByteRecord::new(),
            length: 0,
        }
    }

    pub fn keys(&mut self) -> &mut Collector {
        &mut self.reader.get_mut().source.keys
    }

    /// Gives the cells of the next row. It stays in the source until `consume`, so that another
    /// delimiter can be tried on it.
    pub fn read(&mut self, mut each: impl FnMut(Cell)) -> Result<Option<RowSpan>, String> {
        let (mut at, mut start, mut after_space, mut endless) = (self.length, None, false, None);
        'parse: for _ in 0..MAX_INDENTED_QUOTES {
            let before = self.reader.position().byte();
            let found = (self.reader.read_byte_record(&mut self.record)).map_err(cause)?;
            self.length = at + (self.reader.position().byte() - before) as usize;
            let window = self.reader.get_ref();
            if !found && !window.is_past_limit {
                return Ok(None);
            }
            let row = &window.source.unread()[..self.length];
            at += row[at..]
                .iter()
                .take_while(|byte| b"\r\n".contains(byte))
                .count();
            start.get_or_insert(at);
            endless = window.is_past_limit.then_some(TOO_LONG);
            for (index, text) in self.record.iter().enumerate() {
                let mut cell = Cell {
                    text,
                    quoting: Quoting::None,
                    after_space: std::mem::take(&mut after_space),
                    is_last: index + 1 == self.record.len(),
                };
                if row.get(at) == Some(&b'"') {
                    let Some(length) = unquote(&row[at..], &mut cell) else {
                        endless.get_or_insert("opens a quote that is never closed");
                        break;
                    };
                    at += length + 1;
                } else if let Some(indent) = indent_of_quote(text) {
                    // The crate opens a quote only at a cell's first byte, so it starts again there.
                    (at, after_space) = (at + indent, text.starts_with(b" "));
                    let quote = SeekFrom::Start(at as u64);
                    self.reader
                        .seek_raw(quote, Position::new())
                        .map_err(cause)?;
                    endless = Some("has too many quoted cells with spaces before them");
                    continue 'parse;
                } else {
                    (at, cell.after_space) = (at + text.len() + 1, text.starts_with(b" "));
                }
                each(cell);
            }
            break;
        }
        let source = &self.reader.get_ref().source;
        let (skipped, row) = source.unread()[..self.length].split_at(start.unwrap_or(0));
        Ok(Some(RowSpan {
            line: source.line + line_feeds(skipped),
            line_feeds: line_feeds(row.trim_ascii_end()),
            endless,
        }))
    }

    pub fn consume(&mut self) {
        let (window, length) = (self.reader.get_mut(), std::mem::take(&mut self.length));
        window.source.line += line_feeds(&window.source.unread()[..length]);
        window.source.consume(length);
        (window.given, window.delimiters) = (window.given.saturating_sub(length), 0);
    }
}

fn cause(error: csv::Error) -> String {
    error.to_string()
}

fn line_feeds(text: &[u8]) -> u64 {
    memchr_iter(b'\n', text).count() as u64
}

/// The number of blank bytes before a quote at the start of a cell that was not parsed as quoted.
fn indent_of_quote(text: &[u8]) -> Option<usize> {
    text.first().filter(|byte| !byte.is_ascii_graphic())?;
    memchr(b'"', text).filter(|&quote| trim(&text[..quote]).is_empty())
}

/// Notes what follows a quoted cell's closing quote, and returns the cell's length in `row`, which
/// starts with it. `None` if the quote is not closed.
fn unquote(row: &[u8], cell: &mut Cell) -> Option<usize> {
    let (mut quotes, mut doubled) = (memchr_iter(b'"', row).skip(1), 0);
    let closing = loop {
        let quote = quotes.next()?;
        if row.get(quote + 1) != Some(&b'"') {
            break quote;
        }
        quotes.next();
        doubled += 1;
    };
    let (inside, after) = cell.text.split_at_checked(closing - 1 - doubled)?;
    (cell.text, cell.quoting) = match after.trim_ascii() {
        [] => (inside, Quoting::Quoted),
        _ => (cell.text, Quoting::Stray),
    };
    Some(closing + 1 + after.len())
}
