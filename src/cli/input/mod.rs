//! Reads keys from files as people save them, in bounded memory.
//!
//! A file is unpacked and decoded (`open`), refused if it would be misread (`guard`), and cut into
//! lines (`line_splitter`) or rows (`rows`, `table`). Each key is checked (`collector`) and added
//! to a [`Lines`] batch. One read makes one batch (`source`), so input that trickles in is passed
//! on at once.

mod collector;
mod field;
mod guard;
mod line_splitter;
mod lines;
mod open;
mod row_summary;
mod rows;
mod source;
mod table;
#[cfg(test)]
mod tests;
mod trim;
mod url_shape;
mod window;

use std::io::Read;

use encoding_rs::Encoding;

pub use line_splitter::unfit_for_a_line;
pub use lines::Lines;
pub use table::CsvOptions;

use crate::model::KeyKind;
use crate::wire::key::MAX_LINE_BYTES;
use crate::{Error, Result};
use collector::Collector;
use line_splitter::split;
use source::Source;

const READ_BYTES: usize = 256 << 10;

/// The limit on a row of a table, and on a JSON object. Either may hold a whole page beside its
/// key.
const MAX_RECORD_BYTES: usize = 32 << 20;

#[derive(Debug, Clone, Default)]
pub enum Syntax {
    /// One key per line.
    #[default]
    Lines,
    /// One JSON value per line.
    Jsonl,
    /// One JSON object per line, with the key in this field.
    Field(String),
    Csv(CsvOptions),
}

#[derive(Debug, Clone, Default)]
pub struct InputOptions {
    pub syntax: Syntax,
    pub kind: KeyKind,
    /// The encoding of a file with no byte-order mark. If there is neither, lines are not decoded.
    pub encoding: Option<&'static Encoding>,
    /// Whether a line that is not UTF-8 is a bad line.
    pub utf8_only: bool,
    /// Whether the user has said that the text is keys, whatever it looks like.
    pub is_vouched_for: bool,
}

impl InputOptions {
    /// Whether keys must be text. Otherwise any bytes make a key.
    fn expects_text(&self) -> bool {
        self.utf8_only || self.kind != KeyKind::Bytes
    }
}

/// Gives a file's batches to `sink`, until `sink` returns false. `name` is what messages call the
/// file. The line that an error cuts short is never passed on as a key.
pub fn read(
    name: &str,
    file: impl Read,
    options: &InputOptions,
    mut sink: impl FnMut(Lines) -> bool,
) -> Result<()> {
    let decoded = open::decode(file, options.encoding).map_err(|why| unreadable(name, why))?;
    let keys = Collector::new(name, options, decoded.from);
    let source = &mut Source::new(decoded.text, keys, &mut sink);
    match read_keys(name, source, options) {
        Ok(()) => Ok(()),
        Err(_) if source.is_abandoned => Ok(()),
        Err(why) => Err(unreadable(name, why)),
    }
}

fn read_keys(name: &str, source: &mut Source, options: &InputOptions) -> Result<(), String> {
    guard::check(name, source.start()?, options)?;
    match &options.syntax {
        Syntax::Lines => split(source, MAX_LINE_BYTES, Collector::text)?,
        Syntax::Jsonl => split(source, MAX_LINE_BYTES, Collector::json)?,
        Syntax::Field(field) => split(source, MAX_RECORD_BYTES, |keys, line, text| {
            keys.field(line, text, field)
        })?,
        Syntax::Csv(table) => table::read(source, table, options.kind)?,
    }
    source.pass_on()
}

pub fn unreadable(name: &str, why: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("cannot read {name}: {why}"))
}
