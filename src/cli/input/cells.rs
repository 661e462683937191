//! The cells of a CSV file, and how each was quoted. The parser takes any quoting without
//! complaint, so it is given each quote on its own and the quotes are followed here.

use csv_core::{ReadFieldResult, ReaderBuilder};

use super::lines::trim;
use crate::model::MAX_KEY_BYTES;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Quoting {
    /// No quote so far.
    #[default]
    None,
    /// The first quote came after text, so all are text, as in `27" monitor`.
    Literal,
    Open,
    /// Or halfway through a doubled quote.
    Closed,
    /// Closed, with only spaces since.
    Padded,
    /// Text follows the closing quote.
    Stray,
}

#[derive(Default)]
pub struct Cell {
    /// Up to one byte past the longest key.
    pub text: Vec<u8>,
    pub quoting: Quoting,
    /// Whether spaces stood before its opening quote.
    pub indented: bool,
    pub line_feeds: u64,
    /// By LF or by CR.
    pub spans_lines: bool,
    /// If it is the last of its row, the line that it ends on.
    pub ends_row_at: Option<u64>,
}

impl Cell {
    pub fn is_well_quoted(&self) -> bool {
        matches!(self.quoting, Quoting::Closed | Quoting::Padded)
    }

    fn extend(&mut self, text: &[u8]) {
        if self.is_well_quoted() && !text.is_empty() {
            if text.trim_ascii().is_empty() {
                self.quoting = Quoting::Padded;
                return;
            }
            self.quoting = Quoting::Stray;
        }
        if self.quoting == Quoting::Open && memchr::memchr2(b'\n', b'\r', text).is_some() {
            self.spans_lines = true;
            self.line_feeds += memchr::memchr_iter(b'\n', text).count() as u64;
        }
        let room = MAX_KEY_BYTES + 1 - self.text.len();
        self.text.extend(&text[..text.len().min(room)]);
    }
}

pub struct Cells {
    parser: csv_core::Reader,
    output: Vec<u8>,
    cell: Cell,
    /// Whether `cell` has been handed out.
    whole: bool,
}

impl Cells {
    /// `line` is the number of the first line that it will be given.
    pub fn new(delimiter: u8, line: u64) -> Self {
        let (mut parser, mut output) = (
            ReaderBuilder::new().delimiter(delimiter).build(),
            vec![0; 4096],
        );
        // A first read of a byte-order mark alone would pass for the end of the file.
        parser.read_field(b"\n", &mut output);
        parser.set_line(line);
        Self {
            parser,
            output,
            cell: Cell::default(),
            whole: false,
        }
    }

    pub fn line(&self) -> u64 {
        self.parser.line()
    }

    /// The cell that is being read, if it is still inside its quotes.
    pub fn unclosed(&self) -> Option<&Cell> {
        (self.cell.quoting == Quoting::Open).then_some(&self.cell)
    }

    /// Takes bytes from `run` until a cell ends. `run` is one quote, or holds none: see [`runs`].
    pub fn next(&mut self, run: &mut &[u8]) -> Option<&Cell> {
        if std::mem::take(&mut self.whole) {
            let mut text = std::mem::take(&mut self.cell.text);
            text.clear();
            self.cell = Cell {
                text,
                ..Cell::default()
            };
        }
        if *run == b"\"" {
            self.meet_quote();
        }
        while !run.is_empty() {
            let (result, read, written) = self.parser.read_field(run, &mut self.output);
            let at_line_start = run[..read].ends_with(b"\n");
            *run = &run[read..];
            self.cell.extend(&self.output[..written]);
            if let ReadFieldResult::Field { record_end } = result {
                self.cell.ends_row_at = record_end.then(|| self.line() - u64::from(at_line_start));
                self.whole = true;
                return Some(&self.cell);
            }
        }
        None
    }

    fn meet_quote(&mut self) {
        self.cell.quoting = match self.cell.quoting {
            Quoting::None if self.cell.text.is_empty() => Quoting::Open,
            // The parser opens a quote only at a cell's first byte, so the cell starts again here.
            Quoting::None if trim(&self.cell.text).is_empty() => {
                let line = self.line();
                self.parser.reset();
                self.parser.set_line(line);
                self.cell.indented = self.cell.text.starts_with(b" ");
                self.cell.text.clear();
                Quoting::Open
            }
            Quoting::None | Quoting::Literal => Quoting::Literal,
            Quoting::Open => Quoting::Closed,
            Quoting::Closed => Quoting::Open,
            Quoting::Padded | Quoting::Stray => Quoting::Stray,
        };
    }
}

/// Cuts text into its quotes and the stretches between them.
pub fn runs(mut text: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let length = memchr::memchr(b'"', text).unwrap_or(text.len());
        text.split_off(..length.max(1))
    })
}
