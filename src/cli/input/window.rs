//! The reader through which the `csv` crate sees a file, and the limits on one row.

use std::io::{self, Read, Seek, SeekFrom};

use memchr::memchr_iter;

use super::MAX_RECORD_BYTES;
use super::source::Source;

/// The `csv` crate keeps eight bytes for each cell of a row, so cells are limited as well as bytes.
const MAX_DELIMITERS: usize = 1_000_000;

pub const TOO_LONG: &str =
    "is longer than 32 MiB or a million delimiters, perhaps because of a stray quote";
const _: () = assert!(MAX_RECORD_BYTES == 32 << 20);

/// Lets the `csv` crate read the source's unread text without consuming it. Offsets count from the
/// start of that text.
pub struct Window<'s, 'a> {
    pub source: &'s mut Source<'a>,
    /// The offset of the next byte that the crate will be given.
    given: usize,
    delimiter: u8,
    /// An estimate of the delimiters in the present row. It is inexact, as the crate reads ahead.
    delimiters: usize,
    is_first_read: bool,
    is_past_limit: bool,
}

impl<'s, 'a> Window<'s, 'a> {
    pub fn new(source: &'s mut Source<'a>, delimiter: u8) -> Self {
        Self {
            source,
            given: 0,
            delimiter,
            delimiters: 0,
            is_first_read: true,
            is_past_limit: false,
        }
    }

    /// Whether the window has told the crate that the text ends, because a row is [`TOO_LONG`].
    pub fn is_past_limit(&self) -> bool {
        self.is_past_limit
    }

    /// Drops rows of `length` bytes from the start of the unread text.
    pub fn consume(&mut self, length: usize) {
        self.source.consume(length);
        // `given` is less than `length` if a row was given up just after a seek back into it.
        self.given = self.given.saturating_sub(length);
        self.delimiters = 0;
    }
}

impl Read for Window<'_, '_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.given == self.source.unread().len() {
            self.is_past_limit = self.given > MAX_RECORD_BYTES || self.delimiters > MAX_DELIMITERS;
            if self.is_past_limit {
                return Ok(0);
            }
            let has_more = self.source.fill().map_err(io::Error::other)?;
            if !has_more {
                return Ok(0);
            }
        }

        let mut text = &self.source.unread()[self.given..];
        // The crate drops a byte-order mark that comes whole in its first read, and the row would
        // then not match its text.
        if self.is_first_read {
            self.is_first_read = false;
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
        self.given = offset as usize;
        self.delimiters = 0;
        self.is_past_limit = false;
        Ok(offset)
    }
}
