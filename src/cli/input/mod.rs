//! Reads keys from files as people save them, in bounded memory.
//!
//! A file is unpacked and decoded (`open`), cut into lines or rows (`line_splitter`, `cells`,
//! `csv`), and each key is checked and added to a [`Lines`] batch. One read makes one batch, so
//! input that trickles in is passed on at once.

mod cells;
mod csv;
mod line_splitter;
mod lines;
mod open;
#[cfg(test)]
mod tests;

use std::io::{ErrorKind, Read};
use std::sync::Arc;

use encoding_rs::Encoding;

pub use csv::CsvOptions;
pub use line_splitter::unfit_for_a_line;
pub use lines::Lines;

use crate::model::KeyKind;
use crate::{Error, Result};
use lines::Collector;

const READ_BYTES: usize = 256 << 10;

#[derive(Debug, Clone, Default)]
pub enum Syntax {
    /// One key per line.
    #[default]
    Lines,
    /// One JSON value per line.
    Jsonl,
    Csv(CsvOptions),
}

#[derive(Debug, Clone, Default)]
pub struct InputOptions {
    pub syntax: Syntax,
    pub kind: KeyKind,
    /// For a file with no byte-order mark. Without either, lines are bytes.
    pub encoding: Option<&'static Encoding>,
    /// Whether a line that is not UTF-8 is a bad line.
    pub utf8_only: bool,
}

impl InputOptions {
    /// Whether keys must be text. Otherwise any bytes make a key.
    fn expects_text(&self) -> bool {
        self.utf8_only || self.kind != KeyKind::Bytes
    }
}

/// Cuts text that comes in arbitrary pieces into keys.
trait Splitter {
    /// An error means that the file as a whole cannot be read this way.
    fn feed(&mut self, piece: &[u8], keys: &mut Collector) -> Result<(), String>;

    fn finish(&mut self, keys: &mut Collector) -> Result<(), String>;
}

/// The batches of one file. It ends after its first error, and the line that an error cut short is
/// never passed on as a key.
pub struct InputReader<'a> {
    name: Arc<str>,
    text: Box<dyn Read + 'a>,
    buffer: Vec<u8>,
    /// The text's first bytes, or `None` where any bytes will do.
    start: Option<Vec<u8>>,
    splitter: Box<dyn Splitter>,
    keys: Collector,
    ended: bool,
}

impl<'a> InputReader<'a> {
    /// `name` is what messages call the file.
    pub fn new(name: &str, file: impl Read + 'a, options: &InputOptions) -> Result<Self> {
        let (text, decoded_from) =
            open::text(file, options.encoding).map_err(|e| unreadable(name, e))?;
        Ok(Self {
            name: name.into(),
            text,
            buffer: vec![0; READ_BYTES],
            start: options.expects_text().then(Vec::new),
            splitter: match &options.syntax {
                Syntax::Lines => Box::new(line_splitter::LineSplitter::new(Collector::text)),
                Syntax::Jsonl => Box::new(line_splitter::LineSplitter::new(Collector::json)),
                Syntax::Csv(table) => Box::new(csv::CsvSplitter::new(table.clone(), options.kind)),
            },
            keys: Collector::new(options, decoded_from),
            ended: false,
        })
    }

    fn read(&mut self) -> Result<(), String> {
        let piece = match self.text.read(&mut self.buffer) {
            Ok(length) => &self.buffer[..length],
            Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(()),
            Err(error) => return Err(error.to_string()),
        };
        if piece.is_empty() {
            self.ended = true;
            return self.splitter.finish(&mut self.keys);
        }
        if let Some(start) = &mut self.start {
            start.extend(piece.iter().take(open::START_BYTES - start.len()));
            if let Some(format) = open::archive_format(start) {
                return Err(format!("it is an archive ({format}): unpack it first"));
            }
            if open::looks_wide(start) {
                return Err(
                    "every other byte is zero, as in UTF-16 with no byte-order mark: give \
                            --encoding utf-16le or utf-16be, or save it as UTF-8"
                        .into(),
                );
            }
        }
        self.splitter.feed(piece, &mut self.keys)
    }
}

impl Iterator for InputReader<'_> {
    type Item = Result<Lines>;

    fn next(&mut self) -> Option<Self::Item> {
        while !self.ended {
            if let Err(why) = self.read() {
                self.ended = true;
                return Some(Err(unreadable(&self.name, why)));
            }
            if let Some(batch) = self.keys.take(&self.name) {
                return Some(Ok(batch));
            }
        }
        None
    }
}

pub fn unreadable(name: &str, why: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("cannot read {name}: {why}"))
}
