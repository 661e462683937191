//! One column of a CSV file. Only that column's cell is kept, so a row may be of any length.

use xxhash_rust::xxh3::xxh3_64;

use super::Splitter;
use super::cells::{Cell, Cells, Quoting, runs};
use super::lines::{Collector, too_long, trim, without_marks};
use crate::model::{KeyKind, MAX_KEY_BYTES};

/// How many rows may hold a title or notes above the header.
const MAX_TITLE_ROWS: u64 = 10;

#[derive(Debug, Clone)]
pub struct CsvOptions {
    /// A name from the header, or a number from 1.
    pub column: String,
    /// If none is given, what a `sep=` line says, or else a comma.
    pub delimiter: Option<u8>,
    /// Whether there is a header although the column is given by number.
    pub header: bool,
}

pub(super) struct CsvSplitter {
    options: CsvOptions,
    kind: KeyKind,
    cells: Cells,
    /// In lower case, unless the column is given by number.
    name: Option<String>,
    /// Known from the start if given by number, and otherwise once the header is found.
    column: Option<usize>,
    /// The header, or else the first row with a key's cell. Later rows must have its shape.
    model: Option<CsvRow>,
    rows: u64,
    row: CsvRow,
}

#[derive(Default)]
struct CsvRow {
    cells: usize,
    /// The number of cells up to the last one that is not blank.
    filled: usize,
    line_feeds: u64,
    /// Of the cells' texts, in any order.
    digest: u64,
    key: Option<KeyCell>,
    /// Whether more than one cell holds the column's name.
    named_twice: bool,
    /// The delimiter that its first cell names, if that reads like Excel's `sep=;`.
    declares: Option<u8>,
    /// Whether a cell up to the key's seems to hold another delimiter.
    other_delimiter: bool,
    /// Whether a stray quote has run on to a quote on a later line.
    runaway: bool,
}

struct KeyCell {
    column: usize,
    text: Vec<u8>,
    quoting: Quoting,
    after_space: bool,
}

impl CsvRow {
    fn add(&mut self, cell: &Cell, is_key: bool) {
        let text = trim(&cell.text);
        if !text.is_empty() {
            self.filled = self.cells + 1;
            self.digest = self.digest.wrapping_add(xxh3_64(text));
        }
        if is_key {
            self.named_twice |= self.key.is_some();
            self.key = Some(KeyCell {
                column: self.cells,
                text: cell.text.clone(),
                quoting: cell.quoting,
                after_space: cell.indented || cell.text.starts_with(b" "),
            });
        }
        self.runaway |= cell.spans_lines && cell.quoting == Quoting::Stray;
        self.line_feeds += cell.line_feeds;
        self.cells += 1;
    }

    fn key_text(&self) -> Option<&[u8]> {
        self.key.as_ref().map(|key| trim(&key.text))
    }
}

/// Beside commas, a `;` or `|` with a space after it is taken for prose.
fn holds_other_delimiter(cell: &Cell, is_whole_row: bool) -> bool {
    let parts = |(at, byte): (usize, &u8)| match byte {
        b';' | b'|' => is_whole_row || cell.text.get(at + 1) != Some(&b' '),
        byte => *byte == b'\t',
    };
    !cell.is_well_quoted() && cell.text.iter().enumerate().any(parts)
}

fn declared_delimiter(cell: &Cell, present: u8) -> Option<u8> {
    match without_marks(&cell.text).strip_prefix(b"sep=")? {
        [] if cell.ends_row_at.is_none() => Some(present),
        &[byte] if b",;|\t".contains(&byte) => Some(byte),
        _ => None,
    }
}

impl CsvSplitter {
    pub fn new(options: CsvOptions, kind: KeyKind) -> Self {
        let number = options.column.parse::<usize>().ok();
        let column = number.and_then(|number| number.checked_sub(1));
        Self {
            cells: Cells::new(options.delimiter.unwrap_or(b','), 1),
            name: column
                .is_none()
                .then(|| options.column.trim().to_lowercase()),
            column,
            model: None,
            rows: 0,
            row: CsvRow::default(),
            options,
            kind,
        }
    }

    fn has_header(&self) -> bool {
        self.options.header || self.name.is_some()
    }

    /// A name that is found proves the delimiter. A number proves nothing.
    fn doubts_delimiter(&self) -> bool {
        self.rows <= MAX_TITLE_ROWS && self.name.is_none() && self.options.delimiter.is_none()
    }

    /// Reads a cell into the row, if one ends in `run`.
    fn read_cell(&mut self, run: &mut &[u8], keys: &mut Collector) -> Result<(), String> {
        let doubts_delimiter = self.doubts_delimiter();
        let Some(cell) = self.cells.next(run) else {
            return Ok(());
        };
        let row = &mut self.row;
        if row.cells == 0 {
            row.declares = declared_delimiter(cell, self.options.delimiter.unwrap_or(b','));
        }
        if doubts_delimiter && row.key.is_none() {
            let is_whole_row = row.cells == 0 && cell.ends_row_at.is_some();
            row.other_delimiter |= holds_other_delimiter(cell, is_whole_row);
        }
        let is_key = match self.column {
            Some(column) => column == row.cells,
            None => Some(String::from_utf8_lossy(trim(&cell.text)).to_lowercase()) == self.name,
        };
        row.add(cell, is_key);
        match cell.ends_row_at {
            Some(last_line) => self.end_row(last_line, keys),
            None => Ok(()),
        }
    }

    fn end_row(&mut self, last_line: u64, keys: &mut Collector) -> Result<(), String> {
        let row = std::mem::take(&mut self.row);
        if row.filled == 0 {
            return Ok(());
        }
        if let (Some(declared), 1) = (row.declares, row.filled) {
            if self.rows == 0 && self.options.delimiter.is_none() {
                self.options.delimiter = Some(declared);
                self.cells = Cells::new(declared, self.cells.line());
            }
            return Ok(());
        }
        self.rows += 1;
        // The parser counts only LF, so rows that end with CR alone are counted here.
        let line = (last_line - row.line_feeds).max(self.rows);
        let with_range = |why: &str| match row.line_feeds {
            0 => why.to_owned(),
            more => format!("{why} (the row takes up lines {line} to {})", line + more),
        };
        let fits_commas =
            (self.model.as_ref()).is_some_and(|model| model.cells == row.cells && row.cells > 1);
        if row.other_delimiter && !fits_commas {
            return Err(format!(
                "line {line} may be parted by `;`, `|` or tabs, and not by commas: say which with \
                 --delimiter"
            ));
        }
        if row.runaway {
            let why = "a quoted cell spans lines and has text after its closing quote: look for a \
                       stray quote";
            if self.model.is_none() && self.has_header() {
                return Err(format!("at line {line}, {}", with_range(why)));
            }
            keys.bad(line, with_range(why));
            return Ok(());
        }
        if self.model.is_none() && self.has_header() {
            return self.seek_header(row);
        }
        if self.repeats_header(&row, line)? {
            // A list of words under the heading `word` may well hold that word.
            if row.filled == 1 && self.kind == KeyKind::Bytes {
                keys.bad(line, "the row repeats the header, and may not be a key");
            }
            return Ok(());
        }
        match self.key_of(&row) {
            Ok(key) => keys.text(line, key),
            Err(why) => keys.bad(line, with_range(&why)),
        }
        if self.model.is_none() && row.key.is_some() {
            self.model = Some(row);
        }
        Ok(())
    }

    fn key_of<'a>(&self, row: &'a CsvRow) -> Result<&'a [u8], String> {
        let model = self.model.as_ref().unwrap_or(row);
        // An unquoted delimiter would cut the key short, or shift another cell into its place.
        if self.has_header() && row.filled > model.cells {
            return Err(
                "the row has more cells than the header: quote those that hold the delimiter"
                    .into(),
            );
        }
        let key = (row.key.as_ref()).ok_or("the row ends before the key's column")?;
        // With no header, either of the two rows may be the one at fault.
        if !self.has_header() && (row.filled > model.cells || row.cells < model.filled) {
            return Err(format!(
                "the row's width is {} and the first row's is {}: check --delimiter, and quote \
                 the cells that hold it",
                row.cells, model.cells
            ));
        }
        let why = if key.text.len() > MAX_KEY_BYTES {
            return Err(too_long());
        } else if trim(&key.text).is_empty() {
            "the key's cell is empty"
        } else if memchr::memchr2(b'\n', b'\r', &key.text).is_some() {
            "the key's cell holds a line break: look for a stray quote"
        } else if key.quoting == Quoting::Stray {
            "the key's cell has text after its closing quote: quote all of it, and double the \
             quotes inside"
        } else {
            // Under a header such as `id, url`, the space belongs to the delimiter.
            let spaced = self.has_header() && model.key.as_ref().is_some_and(|k| k.after_space);
            return Ok(match key.quoting {
                Quoting::None | Quoting::Literal if spaced => key.text.trim_ascii_start(),
                _ => &key.text,
            });
        };
        Err(why.into())
    }

    /// Whether a row is the header again, as in files that were joined.
    fn repeats_header(&self, row: &CsvRow, line: u64) -> Result<bool, String> {
        match &self.model {
            Some(header) if self.has_header() && header.digest == row.digest => {
                if header.key_text() == row.key_text() {
                    Ok(true)
                } else {
                    Err(format!(
                        "line {line} repeats the header with its columns in another order: give \
                         the files one by one, not joined"
                    ))
                }
            }
            _ => Ok(false),
        }
    }

    fn seek_header(&mut self, row: CsvRow) -> Result<(), String> {
        if row.named_twice {
            return Err(format!(
                "it has two columns named {:?}: give --column a number, with --header",
                self.options.column
            ));
        }
        self.column = self.column.or(row.key.as_ref().map(|key| key.column));
        match self.column {
            Some(_) => self.model = Some(row),
            None if self.rows > MAX_TITLE_ROWS => return Err(self.no_header()),
            None => {}
        }
        Ok(())
    }

    fn no_header(&self) -> String {
        format!(
            "it has no column named {:?} when split at {:?}: check the name, --delimiter and \
             --encoding, or give --column a number from 1",
            self.options.column,
            char::from(self.options.delimiter.unwrap_or(b','))
        )
    }
}

impl Splitter for CsvSplitter {
    fn feed(&mut self, piece: &[u8], keys: &mut Collector) -> Result<(), String> {
        for mut run in runs(piece) {
            while !run.is_empty() {
                self.read_cell(&mut run, keys)?;
            }
        }
        Ok(())
    }

    fn finish(&mut self, keys: &mut Collector) -> Result<(), String> {
        // A line break ends the last row, unless it falls inside quotes.
        self.feed(b"\n", keys)?;
        if let Some(cell) = self.cells.unclosed() {
            let line = self.cells.line() - self.row.line_feeds - cell.line_feeds;
            return Err(format!(
                "the row at line {} opens a quote that is never closed, so no key from there on \
                 was read",
                line.max(self.rows + 1)
            ));
        }
        match self.column {
            None if self.rows > 0 => Err(self.no_header()),
            _ => Ok(()),
        }
    }
}
