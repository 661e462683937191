//! The write-ahead log: one frame for each commit, in a file named after its first commit.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::Result;
use crate::lsm::WriteBatch;
use crate::lsm::files::folder::{Folder, LOG, cannot};

/// A frame starts with its batch's length (`u32`), the low half of the commit's number, and the
/// checksum (`u64`).
pub const FRAME_HEADER: usize = 16;

/// A sync that does not grow the file skips the file system's journal, and takes a third to a half
/// less time. So a small frame that grows the log brings zeros for the next ones to overwrite.
pub const MAX_PADDING: u64 = 1 << 20;
/// A batch of this size gets no padding, and is written apart from its header to save a copy.
const LARGE_BATCH: usize = 128 << 10;

/// The header for an encoded batch. Its checksum also covers the commit's whole number.
pub fn frame_header(salt: u64, commit: u64, batch: &[u8]) -> [u8; FRAME_HEADER] {
    let numbers = commit << 32 | batch.len() as u64;
    let checksum = xxh3_64_with_seed(batch, salt ^ commit);
    bytemuck::cast([numbers.to_le_bytes(), checksum.to_le_bytes()])
}

/// The batch's length, according to a header that has not been checked.
pub fn stated_len(header: &[u8; FRAME_HEADER]) -> usize {
    u32::from_le_bytes(bytemuck::pod_read_unaligned(&header[..4])) as usize
}

/// The low half of the commit's number, according to a header that has not been checked.
fn stated_commit(header: &[u8; FRAME_HEADER]) -> u32 {
    u32::from_le_bytes(bytemuck::pod_read_unaligned(&header[4..8]))
}

/// Takes this commit's frame off the front of `bytes`, if it is there and whole.
pub fn decode_frame(bytes: &mut &[u8], salt: u64, commit: u64) -> Option<WriteBatch> {
    let (header, rest) = bytes.split_first_chunk()?;
    let (encoded, rest) = rest.split_at_checked(stated_len(header))?;
    if frame_header(salt, commit, encoded) != *header {
        return None;
    }
    let batch = WriteBatch::decode(encoded)?;
    *bytes = rest;
    Some(batch)
}

/// A sound frame that was found behind bytes that are not one.
#[derive(Debug, PartialEq, Eq)]
pub struct LaterFrame {
    /// How many bytes come before the frame.
    pub skipped: usize,
    pub commit: u64,
}

/// Finds the first sound frame whose commit comes after `commit`.
pub fn find_later_frame(bytes: &[u8], salt: u64, commit: u64) -> Option<LaterFrame> {
    let most_frames = (bytes.len() / FRAME_HEADER) as u64;
    for (skipped, header) in bytes.array_windows().enumerate() {
        let ahead = u64::from(stated_commit(header).wrapping_sub(commit as u32));
        if (1..=most_frames).contains(&ahead)
            && decode_frame(&mut &bytes[skipped..], salt, commit + ahead).is_some()
        {
            return Some(LaterFrame {
                skipped,
                commit: commit + ahead,
            });
        }
    }
    None
}

/// The log that commits are appended to.
pub(in crate::lsm) struct Wal {
    file: File,
    pub path: PathBuf,
    salt: u64,
    /// Where the last good frame ends.
    end: u64,
    /// The file's length, with any padding.
    file_len: u64,
    /// The number that the next frame must have. In a log that was opened with frames in it, that
    /// is unknown until the first append.
    next_commit: Option<u64>,
}

impl Wal {
    /// Opens or makes a log to append to, and cuts off whatever follows `end`. What stays is
    /// synced, since a crash may have left its last frame in the page cache only.
    pub fn open(folder: &Folder, first_commit: u64, end: u64, salt: u64) -> Result<Self> {
        let path = folder.numbered(first_commit, LOG);
        let file = File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .open(&path)
            .map_err(cannot("write", &path))?;
        file.set_len(end).map_err(cannot("write", &path))?;
        file.sync_all().map_err(cannot("write", &path))?;
        folder.sync()?;
        Ok(Self {
            file,
            path,
            salt,
            end,
            file_len: end,
            next_commit: if end == 0 { Some(first_commit) } else { None },
        })
    }

    /// Writes and syncs a commit's frame. If a small frame grows the file, `padding` zeros follow.
    /// After a failure, the next frame has the same number.
    pub fn append(&mut self, commit: u64, batch: &WriteBatch, padding: u64) -> io::Result<()> {
        if let Some(next) = self.next_commit {
            assert_eq!(
                commit, next,
                "a log's frames are numbered in order from its name"
            );
        }
        let encoded = batch.encode();
        assert!(
            u32::try_from(encoded.len()).is_ok(),
            "a batch's length fits its frame's header"
        );

        if let Err(error) = self.write_frame(commit, &encoded, padding) {
            self.trim();
            return Err(error);
        }
        self.next_commit = Some(commit + 1);
        Ok(())
    }

    fn write_frame(&mut self, commit: u64, batch: &[u8], padding: u64) -> io::Result<()> {
        let start = self.end;
        let end = start + (FRAME_HEADER + batch.len()) as u64;
        let mut frame = frame_header(self.salt, commit, batch).to_vec();
        if batch.len() < LARGE_BATCH {
            frame.extend_from_slice(batch);
            if end > self.file_len {
                frame.resize(frame.len() + padding as usize, 0);
            }
        } else {
            self.file.write_all_at(batch, start + FRAME_HEADER as u64)?;
        }
        self.file.write_all_at(&frame, start)?;
        self.file.sync_data()?;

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
