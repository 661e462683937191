//! One column of a CSV file: finds the delimiter and the header, then checks each row against them.

use super::collector::{Collector, too_long};
use super::row_summary::{
    DELIMITERS, KeyCell, RUNAWAY, RowSummary, declared_delimiter, holds_other_delimiter,
};
use super::rows::{Quoting, RowReader};
use super::source::Source;
use super::trim::trim;
use crate::model::{KeyKind, MAX_KEY_BYTES};

/// How many rows may hold a title or notes above the header.
const MAX_TITLE_ROWS: u64 = 100;

/// How many title rows may be as wide as the header before they are taken for data.
const MAX_FULL_TITLE_ROWS: usize = 10;

/// In how many rows a column that is given by number is checked for another delimiter.
const DOUBTED_ROWS: u64 = 10;

#[derive(Debug, Clone)]
pub struct CsvOptions {
    /// A name from the header, or a number from 1.
    pub column: String,
    /// The default is the one that a `sep=` line names, or else the one that finds the column's
    /// name, or else a comma.
    pub delimiter: Option<u8>,
    /// Whether there is a header although the column is given by number.
    pub header: bool,
}

pub(super) fn read(source: &mut Source, options: &CsvOptions, kind: KeyKind) -> Result<(), String> {
    let mut reader = ColumnReader::new(options, kind);
    reader.skip_to_header(source)?;
    let rows = &mut RowReader::new(source, reader.delimiter_or_comma());
    while let Some(row) = reader.read_row(rows)? {
        rows.consume();
        if !row.is_blank() {
            reader.take(row, rows.keys())?;
        }
    }
    Ok(())
}

struct ColumnReader<'a> {
    options: &'a CsvOptions,
    kind: KeyKind,
    /// `None` until a flag, a `sep=` line or the header settles the delimiter.
    delimiter: Option<u8>,
    /// The column's name in lower case, or `None` if the column is given by number.
    name: Option<String>,
    /// The column's index from 0. For a named column it is `None` until the header is found.
    column: Option<usize>,
    /// The header, or else the first row with a key's cell. Later rows must have its shape.
    template: Option<RowSummary>,
    /// The rows above the header, as each delimiter splits them.
    title_rows: Vec<TitleRow>,
    /// The rows so far that are not blank, titles and header included.
    rows_seen: u64,
}

struct TitleRow {
    delimiter: u8,
    row: RowSummary,
}

impl<'a> ColumnReader<'a> {
    fn new(options: &'a CsvOptions, kind: KeyKind) -> Self {
        let number = options.column.parse::<usize>().ok();
        let column = number.and_then(|number| number.checked_sub(1));
        let name = match column {
            Some(_) => None,
            None => Some(options.column.trim().to_lowercase()),
        };
        Self {
            options,
            kind,
            delimiter: options.delimiter,
            name,
            column,
            template: None,
            title_rows: Vec::new(),
            rows_seen: 0,
        }
    }

    fn delimiter_or_comma(&self) -> u8 {
        self.delimiter.unwrap_or(b',')
    }

    fn has_header(&self) -> bool {
        self.options.header || self.name.is_some()
    }

    /// Whether the comma is still only a guess. Finding a column's name proves the delimiter, but a
    /// column's number proves nothing.
    fn doubts_delimiter(&self) -> bool {
        self.rows_seen <= DOUBTED_ROWS && self.name.is_none() && self.delimiter.is_none()
    }

    fn is_name(&self, text: &[u8]) -> bool {
        Some(String::from_utf8_lossy(trim(text)).to_lowercase()) == self.name
    }

    fn read_row(&self, rows: &mut RowReader) -> Result<Option<RowSummary>, String> {
        let doubts_delimiter = self.doubts_delimiter();
        let mut row = RowSummary::default();
        let span = rows.read(|cell| {
            if row.cells == 0 {
                row.declares = declared_delimiter(&cell, self.delimiter_or_comma());
            }
            if doubts_delimiter && row.key.is_none() {
                let is_whole_row = row.cells == 0 && cell.is_last;
                row.other_delimiter |= holds_other_delimiter(&cell, is_whole_row);
            }
            let is_key = match self.column {
                Some(column) => column == row.cells,
                None => self.is_name(cell.text),
            };
            row.add(&cell, is_key);
        })?;
        let Some(span) = span else {
            return Ok(None);
        };

        row.span = span;
        // Lines are counted by LF, so rows that end with CR alone are counted here.
        row.span.line = row.span.line.max(self.rows_seen + 1);
        Ok(Some(row))
    }

    /// Settles the delimiter, and leaves the source at the first row that `take` must see. A named
    /// column's header is the first row that has the name under any delimiter.
    fn skip_to_header(&mut self, source: &mut Source) -> Result<(), String> {
        loop {
            if let Some(delimiter) = self.delimiter_that_finds_name(source)? {
                self.delimiter = Some(delimiter);
                return Ok(());
            }
            let rows = &mut RowReader::new(source, self.delimiter_or_comma());
            match self.read_row(rows)? {
                None if self.rows_seen == 0 => return Ok(()),
                Some(row) if row.is_blank() => self.delimiter = self.delimiter.or(row.declares),
                Some(_) if self.name.is_none() => return Ok(()),
                Some(row) if self.rows_seen < MAX_TITLE_ROWS => {
                    row.check_whole(true)?;
                    self.rows_seen += 1;
                    rows.keys().skip_title_row();
                }
                _ => return Err(self.no_header()),
            }
            rows.consume();
        }
    }

    /// The delimiter under which the next row has the column's name. Of several, it is the one that
    /// gives the most cells, or else the first. The row is noted as a title under the others.
    fn delimiter_that_finds_name(&mut self, source: &mut Source) -> Result<Option<u8>, String> {
        if self.name.is_none() {
            return Ok(None);
        }
        let candidates = match self.delimiter {
            Some(delimiter) => &[delimiter],
            None => DELIMITERS,
        };

        let mut best = None;
        let mut most_cells = 0;
        for &delimiter in candidates {
            let rows = &mut RowReader::new(source, delimiter);
            let row = match self.read_row(rows)? {
                Some(row) if !row.is_blank() => row,
                _ => continue,
            };
            if row.key.is_none() {
                self.title_rows.push(TitleRow { delimiter, row });
                continue;
            }
            // `URL | weekly report` is a title if the next row has no bar.
            let is_guess = self.delimiter.is_none() && delimiter != b',' && row.cells > 1;
            let is_title = is_guess && self.read_row(rows)?.is_some_and(|next| next.cells == 1);
            if !is_title && row.cells > most_cells {
                best = Some(delimiter);
                most_cells = row.cells;
            }
        }
        Ok(best)
    }

    /// Takes a row that is not blank, as the header or as data. An error ends the file.
    fn take(&mut self, row: RowSummary, keys: &mut Collector) -> Result<(), String> {
        self.rows_seen += 1;
        self.check_delimiter(&row)?;
        let is_header = self.template.is_none() && self.has_header();
        row.check_whole(is_header)?;
        if is_header {
            self.take_header(row, keys)
        } else {
            self.take_data(row, keys)
        }
    }

    /// Fails if a row seems to hold another delimiter, unless commas give it the template's shape.
    fn check_delimiter(&self, row: &RowSummary) -> Result<(), String> {
        let fits_commas = match &self.template {
            Some(template) => template.cells == row.cells && row.cells > 1,
            None => false,
        };
        if row.other_delimiter && !fits_commas {
            let line = row.span.line;
            return Err(format!(
                "line {line} may be separated by `;`, `|` or tabs, and not by commas: say which, as in \
                 --delimiter tab"
            ));
        }
        Ok(())
    }

    fn take_header(&mut self, header: RowSummary, keys: &mut Collector) -> Result<(), String> {
        if header.named_twice {
            return Err(format!(
                "it has two columns named {:?}: give --column a number, with --header",
                self.options.column
            ));
        }
        if self.column.is_none() {
            self.column = header.key.as_ref().map(|key| key.column);
        }
        self.doubt_title_rows(&header, keys);
        self.template = Some(header);
        Ok(())
    }

    /// Reports the rows above the header that look like data, as in files joined in the wrong
    /// order.
    fn doubt_title_rows(&mut self, header: &RowSummary, keys: &mut Collector) {
        let mut as_wide = std::mem::take(&mut self.title_rows);
        as_wide.retain(|title| {
            Some(title.delimiter) == self.delimiter && title.row.cells == header.cells
        });
        let are_too_many = header.cells > 1 && as_wide.len() > MAX_FULL_TITLE_ROWS;
        for TitleRow { row, .. } in &as_wide {
            if are_too_many || row.first_url == self.column {
                keys.bad(
                    row.span.line,
                    "the row stands above the header, but looks like data",
                );
            }
        }
    }

    fn take_data(&mut self, row: RowSummary, keys: &mut Collector) -> Result<(), String> {
        let line = row.span.line;
        if self.is_another_header(&row) {
            return Err(format!(
                "line {line} is a header with another delimiter: give the files one by one, not joined"
            ));
        }
        if row.runaway {
            keys.bad(line, row.with_range(RUNAWAY));
            return Ok(());
        }
        if self.repeats_header(&row)? {
            // A list of words under the heading `word` may well hold that word.
            if row.filled == 1 && self.kind == KeyKind::Bytes {
                keys.bad(line, "the row repeats the header, and may not be a key");
            }
            return Ok(());
        }

        match self.key_of(&row) {
            Ok(key) => keys.text(line, key),
            Err(why) => keys.bad(line, row.with_range(&why)),
        }
        if self.template.is_none() && row.key.is_some() {
            self.template = Some(row);
        }
        Ok(())
    }

    /// Whether a row is one cell that has the column's name between other delimiters.
    fn is_another_header(&self, row: &RowSummary) -> bool {
        let Some(header) = &self.template else {
            return false;
        };
        if row.cells != 1 || header.cells <= 1 || self.name.is_none() {
            return false;
        }
        let text = row.key_text().unwrap_or_default();
        let is_separator = |byte: &u8| DELIMITERS.contains(byte) || *byte == b'"';
        text.iter().any(is_separator) && text.split(is_separator).any(|part| self.is_name(part))
    }

    /// Whether a row is the header again, as in files that were joined. Fails if it is the header
    /// with the key's column in another place.
    fn repeats_header(&self, row: &RowSummary) -> Result<bool, String> {
        let Some(header) = &self.template else {
            return Ok(false);
        };
        if !self.has_header() || header.digest != row.digest {
            return Ok(false);
        }
        if header.key_text() != row.key_text() {
            return Err(format!(
                "line {} repeats the header with its columns in another order: give the \
                 files one by one, not joined",
                row.span.line
            ));
        }
        Ok(true)
    }

    /// A data row's key, or the reason why the row is a bad line.
    fn key_of<'r>(&self, row: &'r RowSummary) -> Result<&'r [u8], String> {
        let template = self.template.as_ref().unwrap_or(row);
        // An unquoted delimiter would cut the key short, or shift another cell into its place.
        if self.has_header() && row.filled > template.cells {
            return Err(
                "the row has more cells than the header: quote those that hold the delimiter"
                    .into(),
            );
        }
        let Some(key) = &row.key else {
            return Err("the row ends before the key's column".into());
        };
        // With no header, either of the two rows may be the one at fault.
        if !self.has_header() && (row.filled > template.cells || row.cells < template.filled) {
            return Err(format!(
                "the row's width is {} and the first row's is {}: check --delimiter, and quote \
                 the cells that hold it",
                row.cells, template.cells
            ));
        }
        check_key_cell(key)?;

        // Under a header such as `id, url`, the space belongs to the delimiter.
        let is_spaced =
            self.has_header() && template.key.as_ref().is_some_and(|name| name.after_space);
        if is_spaced && key.quoting == Quoting::None {
            Ok(key.text.trim_ascii_start())
        } else {
            Ok(&key.text)
        }
    }

    fn no_header(&self) -> String {
        format!(
            "none of its first rows has a column named {:?}: check the name, --delimiter and \
             --encoding, or give --column a number from 1",
            self.options.column
        )
    }
}

fn check_key_cell(key: &KeyCell) -> Result<(), String> {
    if key.text.len() > MAX_KEY_BYTES {
        Err(too_long())
    } else if trim(&key.text).is_empty() {
        Err("the key's cell is empty".into())
    } else if memchr::memchr2(b'\n', b'\r', &key.text).is_some() {
        Err("the key's cell holds a line break: look for a stray quote".into())
    } else if key.quoting == Quoting::Stray {
        Err(
            "the key's cell has text after its closing quote: quote all of it, and double the \
             quotes inside"
                .into(),
        )
    } else {
        Ok(())
    }
}
