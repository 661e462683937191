//! The rows of a CSV file, as the `csv` crate parses them.
//!
//! The crate takes any quoting without complaint, so a stray quote would swallow rows in silence.
//! Each parsed cell is therefore compared with the file's text, which shows how it was quoted.

use std::io::SeekFrom;

use csv::{ByteRecord, Position, Reader, ReaderBuilder};
use memchr::{memchr, memchr_iter, memchr2};

use super::collector::Collector;
use super::source::Source;
use super::trim::trim;
use super::window::{TOO_LONG, Window};

/// Each indented quote has the rest of its row parsed again, so this bounds a quadratic cost. See
/// [`RowReader::rewind_to_quote`].
const MAX_INDENTED_QUOTES: usize = 1000;

const TOO_MANY_INDENTED_QUOTES: &str = "has too many quoted cells with spaces before them";
const UNCLOSED_QUOTE: &str = "opens a quote that is never closed";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Quoting {
    /// Any quote in the cell is text, as in `27" monitor`.
    None,
    Quoted,
    /// Text follows the closing quote.
    Stray,
}

pub struct Cell<'a> {
    pub text: &'a [u8],
    pub quoting: Quoting,
    /// Whether a space stood before the cell's text, or before its opening quote.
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
    /// How many more lines the row takes up.
    pub line_feeds: u64,
    /// Why the row's end cannot be found, if it cannot. The reason follows "the row at line N".
    pub endless: Option<&'static str>,
}

/// Where a cell starts in the source's unread text.
#[derive(Clone, Copy)]
struct CellStart {
    offset: usize,
    /// Whether the cell opens with a quote, and a space before that quote was skipped.
    after_space: bool,
}

/// Why [`RowReader::give_cells`] stopped.
enum Stop {
    RowEnd,
    UnclosedQuote,
    /// The next cell has blanks before its opening quote, so it was not parsed as quoted.
    IndentedQuote(CellStart),
}

pub struct RowReader<'s, 'a> {
    parser: Reader<Window<'s, 'a>>,
    record: ByteRecord,
    /// The offset in the source's unread text at which the last parsed record ends.
    end: usize,
}

impl<'s, 'a> RowReader<'s, 'a> {
    pub fn new(source: &'s mut Source<'a>, delimiter: u8) -> Self {
        let mut parser = ReaderBuilder::new()
            .delimiter(delimiter)
            .flexible(true)
            .from_reader(Window::new(source, delimiter));
        // Given a header, the crate neither skips the first row nor keeps copies of it.
        parser.set_byte_headers(ByteRecord::new());
        Self {
            parser,
            record: ByteRecord::new(),
            end: 0,
        }
    }

    pub fn keys(&mut self) -> &mut Collector {
        &mut self.parser.get_mut().source.keys
    }

    /// Gives `each` the cells of the next row, or returns `None` at the end of the file. The row
    /// stays in the source until `consume`, so that another delimiter can be tried on it.
    pub fn read(&mut self, mut each: impl FnMut(Cell)) -> Result<Option<RowSpan>, String> {
        let previous_end = self.end;
        let found = self.parse_record(previous_end)?;
        if !found && !self.is_past_limit() {
            return Ok(None);
        }
        let start = previous_end + leading_line_breaks(&self.parsed_text()[previous_end..]);

        let mut from = CellStart {
            offset: start,
            after_space: false,
        };
        let mut indented_quotes = 0;
        let endless = loop {
            match self.give_cells(from, &mut each) {
                Stop::IndentedQuote(quote) => {
                    indented_quotes += 1;
                    if indented_quotes == MAX_INDENTED_QUOTES {
                        break Some(TOO_MANY_INDENTED_QUOTES);
                    }
                    self.rewind_to_quote(quote)?;
                    self.parse_record(quote.offset)?;
                    from = quote;
                }
                _ if self.is_past_limit() => break Some(TOO_LONG),
                Stop::UnclosedQuote => break Some(UNCLOSED_QUOTE),
                Stop::RowEnd => break None,
            }
        };

        let (before, row) = self.parsed_text().split_at(start);
        Ok(Some(RowSpan {
            line: self.parser.get_ref().source.line + line_feeds(before),
            line_feeds: line_feeds(row.trim_ascii_end()),
            endless,
        }))
    }

    /// Drops the rows that have been read from the source.
    pub fn consume(&mut self) {
        let lines = line_feeds(self.parsed_text());
        let window = self.parser.get_mut();
        window.source.line += lines;
        window.consume(self.end);
        self.end = 0;
    }

    /// Parses from `offset`, where the parser must stand, to the end of a row. Returns false if
    /// only line breaks are left.
    fn parse_record(&mut self, offset: usize) -> Result<bool, String> {
        let before = self.parser.position().byte();
        let found = self
            .parser
            .read_byte_record(&mut self.record)
            .map_err(|error| error.to_string())?;
        self.end = offset + (self.parser.position().byte() - before) as usize;
        Ok(found)
    }

    /// Gives `each` the cells of the parsed record, whose first cell is at `from`.
    fn give_cells(&self, from: CellStart, each: &mut impl FnMut(Cell)) -> Stop {
        let file_text = self.parsed_text();
        let mut offset = from.offset;
        for (index, text) in self.record.iter().enumerate() {
            let mut cell = Cell {
                text,
                quoting: Quoting::None,
                after_space: text.starts_with(b" "),
                is_last: index + 1 == self.record.len(),
            };
            let mut length_in_file = text.len();
            if file_text.get(offset) == Some(&b'"') {
                cell.after_space = index == 0 && from.after_space;
                match unquote(&file_text[offset..], &mut cell) {
                    Some(length) => length_in_file = length,
                    None => return Stop::UnclosedQuote,
                }
            } else if let Some(indent) = indent_of_quote(text) {
                return Stop::IndentedQuote(CellStart {
                    offset: offset + indent,
                    after_space: cell.after_space,
                });
            }
            each(cell);
            // The delimiter is one byte.
            offset += length_in_file + 1;
        }
        Stop::RowEnd
    }

    /// Moves the parser back to an indented quote, so that the rest of the row is parsed again.
    ///
    /// People write `1, "Shoes, red"` and mean two cells. The crate opens a quote only at a cell's
    /// first byte, and has no option to skip blanks, so it finds three. It would also end the row
    /// at a line break inside the quotes. Its cells from there on are therefore of no use. Started
    /// at the quote itself, it parses them correctly.
    ///
    /// The blanks cannot be removed before parsing, because only a parser can tell whether they
    /// start a cell or lie inside a quoted one.
    fn rewind_to_quote(&mut self, quote: CellStart) -> Result<(), String> {
        self.parser
            .seek_raw(SeekFrom::Start(quote.offset as u64), Position::new())
            .map_err(|error| error.to_string())
    }

    /// The source's unread text, up to the end of the last parsed record.
    fn parsed_text(&self) -> &[u8] {
        &self.parser.get_ref().source.unread()[..self.end]
    }

    fn is_past_limit(&self) -> bool {
        self.parser.get_ref().is_past_limit()
    }
}

fn line_feeds(text: &[u8]) -> u64 {
    memchr_iter(b'\n', text).count() as u64
}

fn leading_line_breaks(text: &[u8]) -> usize {
    text.iter()
        .take_while(|byte| b"\r\n".contains(byte))
        .count()
}

/// The number of blank bytes before a quote at the start of a cell that was not parsed as quoted.
fn indent_of_quote(text: &[u8]) -> Option<usize> {
    if text.first()?.is_ascii_graphic() {
        return None;
    }
    let quote = memchr(b'"', text)?;
    if trim(&text[..quote]).is_empty() {
        Some(quote)
    } else {
        None
    }
}

/// Sets the `quoting` of a cell that opens with a quote, and drops any blanks after its closing
/// quote. Returns the cell's length in `file_text`, which starts with the cell, or `None` if the
/// quote is not closed.
fn unquote(file_text: &[u8], cell: &mut Cell) -> Option<usize> {
    let mut quotes = memchr_iter(b'"', file_text).skip(1);
    let mut doubled_quotes = 0;
    let closing = loop {
        let quote = quotes.next()?;
        if file_text.get(quote + 1) != Some(&b'"') {
            break quote;
        }
        quotes.next();
        doubled_quotes += 1;
    };

    // The crate has dropped the opening quote and half of each doubled one, and has appended
    // whatever follows the closing quote.
    let (inside, after) = cell.text.split_at_checked(closing - 1 - doubled_quotes)?;
    if after.trim_ascii().is_empty() {
        cell.text = inside;
        cell.quoting = Quoting::Quoted;
    } else {
        cell.quoting = Quoting::Stray;
    }
    Some(closing + 1 + after.len())
}
