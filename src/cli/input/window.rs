//! The reader through which the `csv` crate sees a file, and the limits on one row.

use std::io::{self, Read, Seek, SeekFrom};

use memchr::memchr_iter;

use super::MAX_RECORD_BYTES;
use super::source::Source;

/// The crate keeps eight bytes for each cell of a row.
const MAX_DELIMITERS: usize = 1_000_000;

pub const TOO_LONG: &str =
    "is longer than 32 MiB or a million delimiters, perhaps because of a stray quote";
const _: () = assert!(MAX_RECORD_BYTES == 32 << 20);

/// Lets the crate read the source's unread text without consuming it.
pub struct Window<'s, 'a> {
    pub source: &'s mut Source<'a>,
    pub given: usize,
    pub delimiter: u8,
    /// About how many the present row has.
    pub delimiters: usize,
    pub is_fresh: bool,
    /// Whether it has ended the text early.
    pub is_past_limit: bool,
}

impl Read for Window<'_, '_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.given == self.source.unread().len() {
            self.is_past_limit = self.given > MAX_RECORD_BYTES || self.delimiters > MAX_DELIMITERS;
            if self.is_past_limit || !self.source.fill().map_err(io::Error::other)? {
                return Ok(0);
            }
        }
        let mut text = &self.source.unread()[self.given..];
        // The crate drops a byte-order mark that comes whole in its first read, and the row would
        // then not match its text.
        if std::mem::take(&mut self.is_fresh) {
            text = &text[..1];
        }
        let length = text.read(buffer)?;
        self.given += length;
        self.delimiters += memchr_iter(self.delimiter, &buffer[..length]).count();
        Ok(length)
    }
}

impl Seek for Window<'_, '_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let SeekFrom::Start(offset) = to else {
            return Err(io::ErrorKind::Unsupported.into());
        };
        (self.given, self.delimiters, self.is_past_limit) = (offset as usize, 0, false);
        Ok(offset)
    }
}
