//! One column of a CSV file.

use super::collector::{Collector, too_long};
use super::row_summary::{
    DELIMITERS, RUNAWAY, RowSummary, declared_delimiter, holds_other_delimiter,
};
use super::rows::{Quoting, RowReader, RowSpan};
use super::source::Source;
use super::trim::trim;
use crate::model::{KeyKind, MAX_KEY_BYTES};

/// How many rows may hold a title or notes above the header.
const MAX_TITLE_ROWS: u64 = 100;

/// How many of them may be as wide as the header before they are taken for data.
const MAX_FULL_TITLE_ROWS: usize = 10;

/// In how many rows a column that is given by number is checked for another delimiter.
const DOUBTED_ROWS: u64 = 10;

#[derive(Debug, Clone)]
pub struct CsvOptions {
    /// A name from the header, or a number from 1.
    pub column: String,
    /// If none is given: what a `sep=` line says, or what finds the column's name, or a comma.
    pub delimiter: Option<u8>,
    /// Whether there is a header although the column is given by number.
    pub header: bool,
}

pub(super) fn read(source: &mut Source, options: &CsvOptions, kind: KeyKind) -> Result<(), String> {
    let mut reader = ColumnReader::new(options, kind);
    reader.skip_to_header(source)?;
    let rows = &mut RowReader::new(source, reader.delimiter.unwrap_or(b','));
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
    delimiter: Option<u8>,
    /// In lower case, unless the column is given by number.
    name: Option<String>,
    /// Known from the start if given by number, and otherwise once the header is found.
    column: Option<usize>,
    /// The header, or else the first row with a key's cell. Later rows must have its shape.
    template: Option<RowSummary>,
    /// The rows above the header, as each delimiter splits them.
    title_rows: Vec<(u8, RowSummary)>,
    rows_seen: u64,
}

impl<'a> ColumnReader<'a> {
    fn new(options: &'a CsvOptions, kind: KeyKind) -> Self {
        let number = options.column.parse::<usize>().ok();
        let column = number.and_then(|number| number.checked_sub(1));
        Self {
            options,
            kind,
            delimiter: options.delimiter,
            name: (column.is_none()).then(|| options.column.trim().to_lowercase()),
            column,
            template: None,
            title_rows: Vec::new(),
            rows_seen: 0,
        }
    }

    fn has_header(&self) -> bool {
        self.options.header || self.name.is_some()
    }

    /// A name that is found proves the delimiter. A number proves nothing.
    fn doubts_delimiter(&self) -> bool {
        self.rows_seen <= DOUBTED_ROWS && self.name.is_none() && self.delimiter.is_none()
    }

    fn is_name(&self, text: &[u8]) -> bool {
        Some(String::from_utf8_lossy(trim(text)).to_lowercase()) == self.name
    }

    fn read_row(&self, rows: &mut RowReader) -> Result<Option<RowSummary>, String> {
        let (mut row, doubts_delimiter) = (RowSummary::default(), self.doubts_delimiter());
        let span = rows.read(|cell| {
            if row.cells == 0 {
                row.declares = declared_delimiter(&cell, self.delimiter.unwrap_or(b','));
            }
            if doubts_delimiter && row.key.is_none() {
                row.other_delimiter |= holds_other_delimiter(&cell, row.cells == 0 && cell.is_last);
            }
            let is_key = match self.column {
                Some(column) => column == row.cells,
                None => self.is_name(cell.text),
            };
            row.add(&cell, is_key);
        })?;
        Ok(span.map(|span| {
            // Lines are counted by LF, so rows that end with CR alone are counted here.
            let line = span.line.max(self.rows_seen + 1);
            let span = RowSpan { line, ..span };
            RowSummary { span, ..row }
        }))
    }

    /// Settles the delimiter, and leaves the source at the first row that `take` must see. A named
    /// column's header is the first row that has the name under any delimiter.
    fn skip_to_header(&mut self, source: &mut Source) -> Result<(), String> {
        loop {
            if let Some(delimiter) = self.delimiter_that_finds_name(source)? {
                self.delimiter = Some(delimiter);
                return Ok(());
            }
            let rows = &mut RowReader::new(source, self.delimiter.unwrap_or(b','));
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

    /// Of several, the one that gives the most cells, or else the first.
    fn delimiter_that_finds_name(&mut self, source: &mut Source) -> Result<Option<u8>, String> {
        let candidates = match self.delimiter {
            _ if self.name.is_none() => Vec::new(),
            Some(delimiter) => vec![delimiter],
            None => DELIMITERS.to_vec(),
        };
        let (mut best, mut most_cells) = (None, 0);
        for delimiter in candidates {
            let rows = &mut RowReader::new(source, delimiter);
            let Some(row) = self.read_row(rows)?.filter(|row| !row.is_blank()) else {
                continue;
            };
            if row.key.is_none() {
                self.title_rows.push((delimiter, row));
                continue;
            }
            // `URL | weekly report` is a title if the next row has no bar.
            let is_guess = self.delimiter.is_none() && delimiter != b',' && row.cells > 1;
            let is_title = is_guess && self.read_row(rows)?.is_some_and(|next| next.cells == 1);
            if !is_title && row.cells > most_cells {
                (best, most_cells) = (Some(delimiter), row.cells);
            }
        }
        Ok(best)
    }

    /// Reports the rows above the header that look like data, as in files joined in the wrong order.
    fn doubt_title_rows(&mut self, header: &RowSummary, keys: &mut Collector) {
        let mut alike = std::mem::take(&mut self.title_rows);
        alike.retain(|(by, row)| Some(*by) == self.delimiter && row.cells == header.cells);
        for (_, row) in &alike {
            if row.first_url == self.column || header.cells > 1 && alike.len() > MAX_FULL_TITLE_ROWS
            {
                keys.bad(
                    row.span.line,
                    "the row stands above the header, but looks like data",
                );
            }
        }
    }

    /// Whether a row is one cell that has the column's name between other delimiters.
    fn is_another_header(&self, row: &RowSummary) -> bool {
        let parts = || {
            row.key_text()
                .unwrap_or_default()
                .split(|byte| b",;\t|\"".contains(byte))
        };
        row.cells == 1
            && self.name.is_some()
            && self
                .template
                .as_ref()
                .is_some_and(|header| header.cells > 1)
            && parts().count() > 1
            && parts().any(|part| self.is_name(part))
    }

    fn take(&mut self, row: RowSummary, keys: &mut Collector) -> Result<(), String> {
        self.rows_seen += 1;
        let (line, is_header) = (row.span.line, self.template.is_none() && self.has_header());
        let fits_commas = (self.template.as_ref())
            .is_some_and(|template| template.cells == row.cells && row.cells > 1);
        if row.other_delimiter && !fits_commas {
            return Err(format!(
                "line {line} may be separated by `;`, `|` or tabs, and not by commas: say which, as in \
                 --delimiter tab"
            ));
        }
        row.check_whole(is_header)?;
        if is_header && row.named_twice {
            return Err(format!(
                "it has two columns named {:?}: give --column a number, with --header",
                self.options.column
            ));
        }
        if is_header {
            self.column = self.column.or(row.key.as_ref().map(|key| key.column));
            self.doubt_title_rows(&row, keys);
            self.template = Some(row);
        } else if self.is_another_header(&row) {
            return Err(format!(
                "line {line} is a header with another delimiter: give the files one by one, not joined"
            ));
        } else if row.runaway {
            keys.bad(line, row.with_range(RUNAWAY));
        } else if self.repeats_header(&row)? {
            // A list of words under the heading `word` may well hold that word.
            if row.filled == 1 && self.kind == KeyKind::Bytes {
                keys.bad(line, "the row repeats the header, and may not be a key");
            }
        } else {
            match self.key_of(&row) {
                Ok(key) => keys.text(line, key),
                Err(why) => keys.bad(line, row.with_range(&why)),
            }
            if self.template.is_none() && row.key.is_some() {
                self.template = Some(row);
            }
        }
        Ok(())
    }

    fn key_of<'r>(&self, row: &'r RowSummary) -> Result<&'r [u8], String> {
        let template = self.template.as_ref().unwrap_or(row);
        // An unquoted delimiter would cut the key short, or shift another cell into its place.
        if self.has_header() && row.filled > template.cells {
            return Err(
                "the row has more cells than the header: quote those that hold the delimiter"
                    .into(),
            );
        }
        let key = (row.key.as_ref()).ok_or("the row ends before the key's column")?;
        // With no header, either of the two rows may be the one at fault.
        if !self.has_header() && (row.filled > template.cells || row.cells < template.filled) {
            return Err(format!(
                "the row's width is {} and the first row's is {}: check --delimiter, and quote \
                 the cells that hold it",
                row.cells, template.cells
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
            let spaced = self.has_header() && template.key.as_ref().is_some_and(|k| k.after_space);
            return Ok(match key.quoting {
                Quoting::None if spaced => key.text.trim_ascii_start(),
                _ => &key.text,
            });
        };
        Err(why.into())
    }

    /// Whether a row is the header again, as in files that were joined.
    fn repeats_header(&self, row: &RowSummary) -> Result<bool, String> {
        match &self.template {
            Some(header) if self.has_header() && header.digest == row.digest => {
                if header.key_text() == row.key_text() {
                    Ok(true)
                } else {
                    Err(format!(
                        "line {} repeats the header with its columns in another order: give the \
                         files one by one, not joined",
                        row.span.line
                    ))
                }
            }
            _ => Ok(false),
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
