//! Keys that are set aside: how they are listed, and the line that logs them.

use super::MAX_WORK_BYTES;
use crate::model::UnfinishedKey;

/// Part of a set's list. A key that stays set aside while the pages are read is on exactly one.
#[derive(Debug, Default)]
pub struct SetAsidePage {
    pub keys: Vec<UnfinishedKey>,
    /// Where the next page starts, if there is one.
    pub next: Option<Vec<u8>>,
    last_position: Vec<u8>,
    bytes: usize,
}

impl SetAsidePage {
    /// Adds a key, or returns false if the page is full. Positions must ascend.
    pub(super) fn push(&mut self, position: &[u8], key: UnfinishedKey, limit: usize) -> bool {
        if self.keys.len() >= limit || self.bytes >= MAX_WORK_BYTES {
            // It travels in a URL, so it is no longer than it takes to pass the last key.
            let pairs = position.iter().zip(&self.last_position);
            let shared = pairs.take_while(|(a, b)| a == b).count();
            self.next = Some(position.iter().take(shared + 1).copied().collect());
            return false;
        }
        position.clone_into(&mut self.last_position);
        self.bytes += key.bytes();
        self.keys.push(key);
        true
    }
}

/// Reasons stay out of the log, as a worker may have put a key in one.
pub fn log(set: &str, keys: u64, cause: Cause) {
    match cause {
        _ if keys == 0 => {}
        Cause::Failure => tracing::warn!(set, keys, "keys failed and were set aside"),
        Cause::Lapse => tracing::warn!(set, keys, "keys were set aside, as workers died on them"),
    }
}

pub enum Cause {
    Failure,
    Lapse,
}
