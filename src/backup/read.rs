//! Reads a backup from untrusted bytes.

use std::io::Read;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::check::Checker;
use super::codec::{self, Defect};
use super::{FRAME_BYTES, MAGIC, MAX_FRAME_BYTES, VERSION, header_checksum};
use crate::model::Record;
use crate::{Error, Result};

/// Yields a backup's records a frame at a time, each checked. The reader ends after its first
/// error, and the backup is whole only if it ends without one.
///
/// A fault in the bytes is `Error::Invalid`, and a failure to get them is `Error::Unavailable`.
pub struct BackupReader<R> {
    input: R,
    /// How many bytes have been read.
    offset: u64,
    /// The last checksum, which seeds the next.
    checksum: u64,
    checker: Checker,
    ended: bool,
}

impl<R: Read> BackupReader<R> {
    /// Reads the header.
    pub fn new(input: R) -> Result<Self> {
        let mut reader = Self {
            input,
            offset: 0,
            checksum: 0,
            checker: Checker::default(),
            ended: false,
        };
        // A file that stops inside the magic bytes is reported as cut short, by the next read.
        if !MAGIC.starts_with(&reader.read_up_to(MAGIC.len())?) {
            return Err(Error::Invalid(
                "this is not a firstseen backup: give a file that `firstseen backup` wrote, \
                 unpacked if it was compressed"
                    .into(),
            ));
        }
        let version = u32::from_le_bytes(reader.read_array()?);
        reader.checksum = u64::from_le_bytes(reader.read_array()?);
        if reader.checksum != header_checksum(version) || version == 0 {
            return Err(damaged(0, Defect("a wrong checksum")));
        }
        if version > VERSION {
            return Err(Error::Invalid(format!(
                "the backup has format {version}, and this release reads up to format {VERSION}: \
                 use a newer firstseen"
            )));
        }
        Ok(reader)
    }

    /// The next frame's records, or `None` at the end marker.
    fn read_frame(&mut self) -> Result<Option<Vec<Record>>> {
        let start = self.offset;
        let length = u32::from_le_bytes(self.read_array()?) as usize;
        if length > MAX_FRAME_BYTES {
            return Err(damaged(start, Defect("an impossible length")));
        }
        // If the body is cut short, the read of the checksum reports that.
        let body = self.read_up_to(length)?;
        self.checksum = xxh3_64_with_seed(&body, self.checksum);
        if u64::from_le_bytes(self.read_array()?) != self.checksum {
            return Err(damaged(start, Defect("a wrong checksum")));
        }

        if length > 0 {
            let records = self
                .decode_records(&body)
                .map_err(|defect| damaged(start, defect))?;
            return Ok(Some(records));
        }
        if self.read_up_to(1)?.is_empty() {
            Ok(None)
        } else {
            Err(damaged(start, Defect("more bytes after its end")))
        }
    }

    fn decode_records(&mut self, body: &[u8]) -> Result<Vec<Record>, Defect> {
        let mut records = Vec::new();
        let mut rest = body;
        while !rest.is_empty() {
            if body.len() - rest.len() >= FRAME_BYTES {
                return Err(Defect("an overfull frame"));
            }
            let record = codec::take(&mut rest)?;
            self.checker.check(&record)?;
            records.push(record);
        }
        Ok(records)
    }

    fn read_array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.read_up_to(N)?.try_into().map_err(|_| {
            Error::Invalid(format!(
                "the backup is cut short: it stops after {} bytes, with no end marker. Use a whole \
                 copy, or take another backup",
                self.offset
            ))
        })
    }

    /// Reads `length` bytes, or fewer at the end of the input. Memory grows with the bytes that
    /// really come, not with the length that the file states.
    fn read_up_to(&mut self, length: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let read = self
            .input
            .by_ref()
            .take(length as u64)
            .read_to_end(&mut bytes);
        read.map_err(|e| Error::Unavailable(format!("the backup could not be read: {e}")))?;
        self.offset += bytes.len() as u64;
        Ok(bytes)
    }
}

impl<R: Read> Iterator for BackupReader<R> {
    type Item = Result<Vec<Record>>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.ended {
            return None;
        }
        let frame = self.read_frame().transpose();
        self.ended = !matches!(frame, Some(Ok(_)));
        frame
    }
}

fn damaged(offset: u64, Defect(defect): Defect) -> Error {
    Error::Invalid(format!(
        "the backup is damaged: from byte {offset} on it holds {defect}. Use a good copy, or take \
         another backup"
    ))
}
