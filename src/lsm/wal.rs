//! The write-ahead log: one frame for each commit, in a file named after its first.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::WriteBatch;
use super::folder::{Folder, LOG, cannot};
use crate::Result;

/// The batch's length (`u32`) and its checksum (`u64`).
const FRAME_HEADER: usize = 12;

/// A sync that does not grow the file skips the file system's journal, and takes a third to a half
/// less. So a small frame that grows the log brings zeros for the next ones to overwrite.
const PADDING: usize = 1 << 20;
const SMALL_FRAME: usize = 128 << 10;

/// Appends the frame of a commit. The checksum also covers the commit's number.
pub fn encode_frame(out: &mut Vec<u8>, salt: u64, commit: u64, batch: &[u8]) {
    out.extend_from_slice(&(batch.len() as u32).to_le_bytes());
    out.extend_from_slice(&xxh3_64_with_seed(batch, salt ^ commit).to_le_bytes());
    out.extend_from_slice(batch);
}

/// Takes this commit's frame off the front of `bytes`, if it is there and whole.
pub fn decode_frame(bytes: &mut &[u8], salt: u64, commit: u64) -> Option<WriteBatch> {
    let (len, rest) = bytes.split_first_chunk()?;
    let (checksum, rest) = rest.split_first_chunk()?;
    let (batch, rest) = rest.split_at_checked(u32::from_le_bytes(*len) as usize)?;
    if xxh3_64_with_seed(batch, salt ^ commit) != u64::from_le_bytes(*checksum) {
        return None;
    }
    WriteBatch::decode(batch).inspect(|_| *bytes = rest)
}

pub(super) struct Wal {
    file: File,
    path: PathBuf,
    salt: u64,
    /// Where the last good frame ends.
    end: u64,
    file_len: u64,
    padding: usize,
}

impl Wal {
    /// Opens or makes a log to append to, and cuts off whatever follows `end`. What stays is
    /// synced, since a crash may have left its last frame in the page cache only.
    pub fn open(
        folder: &Folder,
        first_commit: u64,
        end: u64,
        salt: u64,
        limit: usize,
    ) -> Result<Self> {
        let path = folder.numbered(first_commit, LOG);
        let open = || {
            let file = File::options()
                .write(true)
                .create(true)
                .truncate(false)
                .open(&path)?;
            file.set_len(end)?;
            file.sync_all().map(|()| file)
        };
        let file = open().map_err(cannot("write", &path))?;
        folder.sync()?;
        Ok(Self {
            file,
            path,
            salt,
            end,
            file_len: end,
            padding: PADDING.min(limit / 16),
        })
    }

    pub fn append(&mut self, commit: u64, batch: &WriteBatch) -> Result<()> {
        let mut bytes = Vec::with_capacity(FRAME_HEADER + batch.as_bytes().len());
        encode_frame(&mut bytes, self.salt, commit, batch.as_bytes());
        let end = self.end + bytes.len() as u64;
        if end > self.file_len && bytes.len() < SMALL_FRAME {
            bytes.resize(bytes.len() + self.padding, 0);
        }
        if let Err(error) = self.write(&bytes) {
            // If this fails too, the next frame overwrites the failed one. Without the padding, no
            // commit succeeds until the disk really has room again.
            let _ = self.file.set_len(self.end);
            self.file_len = self.end;
            return Err(cannot("commit to", &self.path)(error));
        }
        self.file_len = self.file_len.max(self.end + bytes.len() as u64);
        self.end = end;
        Ok(())
    }

    fn write(&self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, self.end)?;
        self.file.sync_data()
    }
}
