//! Reads the logs back, and tells a torn last write from damage.
//!
//! A frame is written only once the one before it is synced. So a bad frame is damage if a sound
//! one follows it, or if the mark or the next log's name shows that its commit was made.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use super::wal::{FRAME_HEADER, LaterFrame, decode_frame, find_later_frame, stated_len};
use crate::Result;
use crate::lsm::WriteBatch;
use crate::lsm::files::damage::{Damage, Loss, mend_one_bit};
use crate::lsm::files::folder::{Folder, LOG, cannot};

/// What one log file holds.
pub struct Log {
    pub first_commit: u64,
    /// The last commit that is known to have been made by the end of this log, even if its frame
    /// is lost.
    pub last_commit: u64,
    /// The batches of the sound frames.
    pub batches: Vec<WriteBatch>,
    /// Where the last sound frame ends.
    pub end: u64,
}

/// Brings a log's bytes to the current format.
pub type Transcode = fn(bytes: Vec<u8>, salt: u64, first_commit: u64) -> Vec<u8>;

pub struct Replay<'a> {
    pub folder: &'a Folder,
    pub salt: u64,
    /// `None` if the logs have the current format.
    pub transcode: Option<Transcode>,
    /// Whether to try to mend damaged frames, which is slow.
    pub mend: bool,
    /// Receives the damage that is found.
    pub damage: &'a mut Vec<Damage>,
}

impl Replay<'_> {
    /// The logs after commit `flushed`, oldest first and at least one. `marked` is the commit that
    /// the mark names.
    pub fn read(mut self, flushed: u64, marked: u64) -> Result<Vec<Log>> {
        // The first log must be there, so it is read even if the folder does not list it.
        let mut firsts = self.folder.list(LOG)?;
        firsts.retain(|&first| first > flushed + 1);
        firsts.insert(0, flushed + 1);

        let mut logs = Vec::new();
        for (nth, &first) in firsts.iter().enumerate() {
            logs.push(match firsts.get(nth + 1) {
                Some(&next_log) => self.read_log(first, next_log - 1, next_log)?,
                None => self.read_log(first, marked, u64::MAX)?,
            });
        }
        Ok(logs)
    }

    /// Reads the log that starts at commit `first`. Commits up to `made` are known to have been
    /// made. A frame numbered `next_log` or above is a failed commit, whose number was used again.
    fn read_log(&mut self, first: u64, made: u64, next_log: u64) -> Result<Log> {
        let path = self.folder.numbered(first, LOG);
        let mut bytes = match fs::read(&path) {
            Ok(bytes) => bytes,
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                return Err(cannot("read", &path)(error));
            }
            Err(error) => {
                self.note(&path, format!("it cannot be read: {error}"), Loss::Commits);
                return Ok(Log {
                    first_commit: first,
                    last_commit: made.max(first - 1),
                    batches: Vec::new(),
                    end: 0,
                });
            }
        };
        if let Some(transcode) = self.transcode {
            bytes = transcode(bytes, self.salt, first);
        }

        let mut batches = Vec::new();
        let mut commit = first;
        let mut at = 0;
        while commit < next_log {
            let mut rest = &bytes[at..];
            if let Some(batch) = decode_frame(&mut rest, self.salt, commit) {
                batches.push(batch);
                commit += 1;
                at = bytes.len() - rest.len();
                continue;
            }

            let later =
                find_later_frame(rest, self.salt, commit).filter(|frame| frame.commit < next_log);
            if later.is_none() && commit > made {
                // The log ends here, perhaps with a torn write.
                break;
            }

            if self.mend && mend_frame(&mut bytes[at..], self.salt, commit) {
                // The next round decodes the mended frame.
                let detail = format!("one bit of commit {commit} is wrong");
                self.note(&path, detail, Loss::Nothing);
            } else if let Some(LaterFrame {
                skipped,
                commit: later,
            }) = later
            {
                let detail =
                    format!("commit {commit} at byte {at} is damaged, and {later} follows");
                self.note(&path, detail, Loss::Commits);
                commit = later;
                at += skipped;
            } else {
                let mut detail =
                    format!("it ends before commit {commit}, but commits up to {made} were made");
                if commit > first {
                    let next = self.folder.numbered(commit, LOG);
                    detail += &format!("; or {} is missing", next.display());
                }
                self.note(&path, detail, Loss::Commits);
                commit = made + 1;
                break;
            }
        }
        Ok(Log {
            first_commit: first,
            last_commit: commit - 1,
            batches,
            end: at as u64,
        })
    }

    fn note(&mut self, log: &Path, detail: String, loss: Loss) {
        self.damage.push(Damage::new(log, detail, loss));
    }
}

/// Mends the frame that `bytes` start with, if one bit is all that is wrong with it. The header is
/// tried first by itself, since the wrong bit may be in the length that it states.
fn mend_frame(bytes: &mut [u8], salt: u64, commit: u64) -> bool {
    let len = bytes.first_chunk().map_or(0, stated_len);
    let is_sound = |mut frame: &[u8]| decode_frame(&mut frame, salt, commit).is_some();
    mend_one_bit(bytes, FRAME_HEADER, is_sound) || mend_one_bit(bytes, FRAME_HEADER + len, is_sound)
}
