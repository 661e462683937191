//! A file's text, read as far as it is needed. The keys found so far are passed on before each
//! read, since a read may wait.

use std::io::{ErrorKind, Read};

use super::READ_BYTES;
use super::collector::Collector;
use super::lines::Lines;
use super::trim::trim;

/// Enough of a line to tell what kind of file it starts.
const START_BYTES: usize = 1024;

pub(super) struct Source<'a> {
    text: Box<dyn Read + 'a>,
    buffer: Vec<u8>,
    /// The part of `buffer` that has been filled and not yet consumed.
    unread: std::ops::Range<usize>,
    has_ended: bool,
    pub keys: Collector,
    /// The number of the line that the unread text starts in. Only the CSV reader keeps it.
    pub line: u64,
    sink: &'a mut dyn FnMut(Lines) -> bool,
    /// Whether the sink wants no more, which every later read reports as an error.
    pub is_abandoned: bool,
}

impl<'a> Source<'a> {
    pub fn new(
        text: Box<dyn Read + 'a>,
        keys: Collector,
        sink: &'a mut dyn FnMut(Lines) -> bool,
    ) -> Self {
        Self {
            text,
            buffer: Vec::new(),
            unread: 0..0,
            has_ended: false,
            keys,
            line: 1,
            sink,
            is_abandoned: false,
        }
    }

    pub fn unread(&self) -> &[u8] {
        &self.buffer[self.unread.clone()]
    }

    pub fn unread_and_keys(&mut self) -> (&[u8], &mut Collector) {
        (&self.buffer[self.unread.clone()], &mut self.keys)
    }

    pub fn consume(&mut self, bytes: usize) {
        debug_assert!(
            bytes <= self.unread.len(),
            "only text that has been read is consumed"
        );
        self.unread.start += bytes;
    }

    /// The text's start, with its first line that is not blank, or enough of that line.
    pub fn start(&mut self) -> Result<&[u8], String> {
        while !shows_a_first_line(self.unread()) {
            if !self.fill()? {
                break;
            }
        }
        Ok(self.unread())
    }

    /// Adds to the unread text. Returns false at the end of the file.
    pub fn fill(&mut self) -> Result<bool, String> {
        self.pass_on()?;

        if self.unread.start > 0 {
            self.buffer.copy_within(self.unread.clone(), 0);
            self.unread = 0..self.unread.len();
        }
        let end = self.unread.end + READ_BYTES;
        self.buffer.resize(end.max(self.buffer.len()), 0);

        while !self.has_ended {
            match self.text.read(&mut self.buffer[self.unread.end..end]) {
                Ok(0) => self.has_ended = true,
                Ok(length) => {
                    self.unread.end += length;
                    return Ok(true);
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error.to_string()),
            }
        }
        Ok(false)
    }

    /// Gives the sink the keys found so far. Fails once the sink wants no more.
    pub fn pass_on(&mut self) -> Result<(), String> {
        if !self.is_abandoned
            && let Some(batch) = self.keys.take()
        {
            let wants_more = (self.sink)(batch);
            self.is_abandoned = !wants_more;
        }
        if self.is_abandoned {
            return Err("nobody takes its keys".into());
        }
        Ok(())
    }
}

fn shows_a_first_line(text: &[u8]) -> bool {
    let mut lines = text.split_inclusive(|&byte| byte == b'\n');
    text.len() >= START_BYTES || lines.any(|line| line.ends_with(b"\n") && !trim(line).is_empty())
}
