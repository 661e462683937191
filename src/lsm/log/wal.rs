//! The write-ahead log: one frame for each commit, in a file named after its first.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::Result;
use crate::lsm::WriteBatch;
use crate::lsm::files::folder::{Folder, LOG, cannot};

/// The batch's length (`u32`), the low half of the commit's number, and the checksum (`u64`).
pub const FRAME_HEADER: usize = 16;

/// A sync that does not grow the file skips the file system's journal, and takes a third to a half
/// less. So a small frame that grows the log brings zeros for the next ones to overwrite.
pub const MAX_PADDING: u64 = 1 << 20;
const SMALL_FRAME: usize = 128 << 10;

/// The checksum also covers the commit's number.
pub fn frame_header(salt: u64, commit: u64, batch: &[u8]) -> [u8; FRAME_HEADER] {
    let numbers = commit << 32 | batch.len() as u64;
    bytemuck::cast([numbers, xxh3_64_with_seed(batch, salt ^ commit)].map(u64::to_le_bytes))
}

/// Takes this commit's frame off the front of `bytes`, if it is there and whole.
pub fn decode_frame(bytes: &mut &[u8], salt: u64, commit: u64) -> Option<WriteBatch> {
    let (header, rest) = bytes.split_first_chunk()?;
    let (batch, rest) = rest.split_at_checked(claimed(header).0)?;
    if frame_header(salt, commit, batch) != *header {
        return None;
    }
    WriteBatch::decode(batch).inspect(|_| *bytes = rest)
}

/// The length of the batch and the low half of the commit's number, as a header gives them.
pub fn claimed(header: &[u8; FRAME_HEADER]) -> (usize, u32) {
    let numbers = u64::from_le_bytes(bytemuck::pod_read_unaligned(&header[..8]));
    (numbers as u32 as usize, (numbers >> 32) as u32)
}

/// The offset and the number of the first sound frame whose commit comes after `commit`.
pub fn find_later_frame(bytes: &[u8], salt: u64, commit: u64) -> Option<(usize, u64)> {
    let most = (bytes.len() / FRAME_HEADER) as u64;
    bytes.array_windows().enumerate().find_map(|(at, header)| {
        let ahead = u64::from(claimed(header).1.wrapping_sub(commit as u32));
        let later = (1..=most).contains(&ahead).then_some(commit + ahead)?;
        decode_frame(&mut &bytes[at..], salt, later).map(|_| (at, later))
    })
}

pub(in crate::lsm) struct Wal {
    file: File,
    pub path: PathBuf,
    salt: u64,
    /// Where the last good frame ends.
    end: u64,
    file_len: u64,
}

impl Wal {
    /// Opens or makes a log to append to, and cuts off whatever follows `end`. What stays is
    /// synced, since a crash may have left its last frame in the page cache only.
    pub fn open(folder: &Folder, first_commit: u64, end: u64, salt: u64) -> Result<Self> {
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
        })
    }

    pub fn append(&mut self, commit: u64, batch: &WriteBatch, padding: u64) -> io::Result<()> {
        let (batch, start) = (&batch.encode()[..], self.end);
        let mut frame = frame_header(self.salt, commit, batch).to_vec();
        let end = start + (FRAME_HEADER + batch.len()) as u64;
        let written = if batch.len() < SMALL_FRAME {
            frame.extend_from_slice(batch);
            if end > self.file_len {
                frame.resize(frame.len() + padding as usize, 0);
            }
            Ok(())
        } else {
            self.file.write_all_at(batch, start + FRAME_HEADER as u64)
        };
        let written = written.and_then(|()| self.file.write_all_at(&frame, start));
        let synced = written.and_then(|()| self.file.sync_data());
        synced.inspect_err(|_| self.trim())?;
        self.file_len = self.file_len.max(end).max(start + frame.len() as u64);
        self.end = end;
        Ok(())
    }

    /// Cuts off padding or a failed frame. If that fails, the next frame overwrites them.
    pub fn trim(&mut self) {
        let _ = self.file.set_len(self.end);
        self.file_len = self.end;
    }
}
