//! One column of a CSV file. Only that column's cell is kept, so a row may be of any length.

use csv_core::{ReadFieldResult, ReaderBuilder};

use super::Splitter;
use super::batch::{Collector, trim};
use crate::key::MAX_KEY_BYTES;

/// How many rows may hold a title or notes above the header.
const MAX_TITLE_ROWS: u64 = 10;

#[derive(Debug, Clone)]
pub struct Table {
    /// A name from the header, or a number from 1.
    pub column: String,
    /// A comma if none is given.
    pub delimiter: Option<u8>,
    /// Whether there is a header although the column is given by number.
    pub header: bool,
}

pub(super) struct Rows {
    table: Table,
    parser: csv_core::Reader,
    /// Known from the start if given by number, and otherwise once the header is found.
    column: Option<usize>,
    header_cells: Option<usize>,
    rows: u64,
    /// The present cell, up to one byte past the longest key.
    cell: Vec<u8>,
    row: Row,
}

#[derive(Default)]
struct Row {
    cells: usize,
    /// The number of cells up to the last one that is not blank.
    filled: usize,
    line_breaks: u64,
    key: Option<Vec<u8>>,
    /// The first two cells that hold the column's name.
    named: Vec<usize>,
    /// Whether a cell holds another common delimiter.
    other_delimiter: bool,
}

impl Rows {
    pub fn new(table: Table) -> Self {
        let delimiter = table.delimiter.unwrap_or(b',');
        let number = table.column.parse::<usize>().ok();
        Self {
            parser: ReaderBuilder::new().delimiter(delimiter).build(),
            column: number.and_then(|number| number.checked_sub(1)),
            header_cells: None,
            rows: 0,
            cell: Vec::new(),
            row: Row::default(),
            table,
        }
    }

    fn end_cell(&mut self) {
        let (row, text) = (&mut self.row, trim(&self.cell));
        let is_name = || text.eq_ignore_ascii_case(self.table.column.trim().as_bytes());
        if self.column.is_none() && row.named.len() < 2 && is_name() {
            row.named.push(row.cells);
        }
        if self.rows == 0 {
            row.other_delimiter |= text.iter().any(|byte| b";\t|".contains(byte));
        }
        if !text.is_empty() {
            row.filled = row.cells + 1;
        }
        if self.column == Some(row.cells) {
            row.key = Some(self.cell.clone());
        }
        row.cells += 1;
        self.cell.clear();
    }

    fn end_row(&mut self, last_line: u64, keys: &mut Collector) -> Result<(), String> {
        let row = std::mem::take(&mut self.row);
        if row.filled == 0 {
            return Ok(());
        }
        self.rows += 1;
        if self.column.is_none() {
            return self.seek_header(&row);
        }
        if self.rows == 1 {
            if row.cells == 1 && row.other_delimiter && self.table.delimiter.is_none() {
                return Err(
                    "its first row has no comma, but a `;`, `|` or tab: say which \
                            parts the columns with --delimiter"
                        .into(),
                );
            }
            if self.table.header {
                self.header_cells = Some(row.cells);
                return Ok(());
            }
        }
        // The parser counts only LF, so rows that end with CR alone are counted here.
        let line = (last_line - row.line_breaks).max(self.rows);
        match row.key {
            // An unquoted delimiter would cut the key short, or shift another cell into its place.
            _ if self.header_cells.is_some_and(|cells| row.filled > cells) => keys.bad(
                line,
                "the row has more cells than the header: quote those that hold the delimiter",
            ),
            None => keys.bad(line, "the row ends before the key's column"),
            Some(key) if key.len() > MAX_KEY_BYTES => keys.too_long(line),
            Some(key) if trim(&key).is_empty() => keys.bad(line, "the key's cell is empty"),
            Some(key) if memchr::memchr2(b'\n', b'\r', &key).is_some() => keys.bad(
                line,
                "the key's cell holds a line break: look for a stray quote",
            ),
            Some(key) => keys.text(line, &key),
        }
        Ok(())
    }

    fn seek_header(&mut self, row: &Row) -> Result<(), String> {
        match row.named[..] {
            [] if self.rows > MAX_TITLE_ROWS => Err(self.no_header()),
            [] => Ok(()),
            [column] => {
                (self.column, self.header_cells) = (Some(column), Some(row.cells));
                Ok(())
            }
            _ => Err(format!(
                "it has two columns named {:?}: give --column a number, with --header",
                self.table.column
            )),
        }
    }

    fn no_header(&self) -> String {
        format!(
            "it has no column named {:?} when split at {:?}: check the name, --delimiter and \
             --encoding, or give --column a number from 1",
            self.table.column,
            char::from(self.table.delimiter.unwrap_or(b','))
        )
    }
}

impl Splitter for Rows {
    fn feed(&mut self, mut piece: &[u8], keys: &mut Collector) -> Result<(), String> {
        let mut output = [0; 4096];
        while !piece.is_empty() {
            let (result, read, written) = self.parser.read_field(piece, &mut output);
            let at_line_start = piece[..read].ends_with(b"\n");
            piece = &piece[read..];
            let text = &output[..written];
            self.row.line_breaks += memchr::memchr_iter(b'\n', text).count() as u64;
            let room = MAX_KEY_BYTES + 1 - self.cell.len();
            self.cell.extend(&text[..written.min(room)]);
            if let ReadFieldResult::Field { record_end } = result {
                self.end_cell();
                if record_end {
                    self.end_row(self.parser.line() - u64::from(at_line_start), keys)?;
                }
            }
        }
        Ok(())
    }

    fn finish(&mut self, keys: &mut Collector) -> Result<(), String> {
        // A line break ends the last row, unless it falls inside quotes.
        self.feed(b"\n", keys)?;
        if self.row.line_breaks > 0 {
            let line = self.parser.line() - self.row.line_breaks;
            return Err(format!(
                "the row at line {line} opens a quote that is never closed, so no key from there \
                 on was read"
            ));
        }
        match self.column {
            None if self.rows > 0 => Err(self.no_header()),
            _ => Ok(()),
        }
    }
}
