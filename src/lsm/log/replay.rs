//! Reads the logs back, and tells a torn last write from damage.
//!
//! A frame is written only once the one before it is synced. So a bad frame is damage if a sound
//! one follows it, or if the mark or the next log's name shows that its commit was made.

use std::fs;
use std::io::ErrorKind;

use super::wal::{FRAME_HEADER, claimed, decode_frame, find_later_frame};
use crate::Result;
use crate::lsm::WriteBatch;
use crate::lsm::files::damage::{Damage, Loss, mend_one_bit};
use crate::lsm::files::folder::{Folder, LOG, cannot};

pub struct Log {
    pub first_commit: u64,
    /// Those of the sound frames.
    pub batches: Vec<WriteBatch>,
    /// Where the last of them ends.
    pub end: u64,
}

pub struct Replay<'a> {
    pub folder: &'a Folder,
    pub salt: u64,
    /// Brings a log's bytes to today's format, given the salt and its first commit.
    pub transcode: fn(Vec<u8>, u64, u64) -> Vec<u8>,
    /// Whether to try to mend damaged frames, which is slow.
    pub mend: bool,
    pub damage: &'a mut Vec<Damage>,
}

impl Replay<'_> {
    /// The logs after commit `flushed`, oldest first and at least one, and the number of the last
    /// commit that is known to have been made.
    pub fn read(mut self, flushed: u64, marked: u64) -> Result<(Vec<Log>, u64)> {
        let mut firsts = self.folder.list(LOG)?;
        firsts.retain(|&first| first > flushed + 1);
        firsts.insert(0, flushed + 1);
        let (mut logs, mut last_commit) = (Vec::new(), 0);
        for (nth, &first) in firsts.iter().enumerate() {
            let next_log = firsts.get(nth + 1).copied();
            let made = next_log.map_or(marked, |next| next - 1);
            let log;
            (log, last_commit) = self.read_log(first, made, next_log.unwrap_or(u64::MAX))?;
            logs.push(log);
        }
        Ok((logs, last_commit))
    }

    /// Commits up to `made` were made. A frame whose number the next log has taken is a failed one.
    fn read_log(&mut self, first: u64, made: u64, next_log: u64) -> Result<(Log, u64)> {
        let path = self.folder.numbered(first, LOG);
        let mut log = Log {
            first_commit: first,
            batches: Vec::new(),
            end: 0,
        };
        let mut note = |detail: String, loss| self.damage.push(Damage::new(&path, detail, loss));
        let mut bytes = match fs::read(&path) {
            Ok(bytes) => (self.transcode)(bytes, self.salt, first),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                return Err(cannot("read", &path)(error));
            }
            Err(error) => {
                note(format!("it cannot be read: {error}"), Loss::Commits);
                return Ok((log, made.max(first - 1)));
            }
        };
        let (mut commit, mut at) = (first, 0);
        while commit < next_log {
            let mut rest = &bytes[at..];
            if let Some(batch) = decode_frame(&mut rest, self.salt, commit) {
                log.batches.push(batch);
                (commit, at) = (commit + 1, bytes.len() - rest.len());
                continue;
            }
            let later = find_later_frame(rest, self.salt, commit).filter(|it| it.1 < next_log);
            if later.is_none() && commit > made {
                break;
            }
            if self.mend && mend_frame(&mut bytes[at..], self.salt, commit) {
                note(
                    format!("one bit of commit {commit} is wrong"),
                    Loss::Nothing,
                );
            } else if let Some((skipped, later)) = later {
                let detail =
                    format!("commit {commit} at byte {at} is damaged, and {later} follows");
                note(detail, Loss::Commits);
                (commit, at) = (later, at + skipped);
            } else {
                let mut detail =
                    format!("it ends before commit {commit}, but commits up to {made} were made");
                if commit > first {
                    let next = self.folder.numbered(commit, LOG);
                    detail += &format!("; or {} is missing", next.display());
                }
                note(detail, Loss::Commits);
                commit = made + 1;
                break;
            }
        }
        log.end = at as u64;
        Ok((log, commit - 1))
    }
}

fn mend_frame(bytes: &mut [u8], salt: u64, commit: u64) -> bool {
    let len = bytes.first_chunk().map_or(0, |header| claimed(header).0);
    let is_sound = |mut frame: &[u8]| decode_frame(&mut frame, salt, commit).is_some();
    mend_one_bit(bytes, FRAME_HEADER, is_sound) || mend_one_bit(bytes, FRAME_HEADER + len, is_sound)
}
