//! Keys that are set aside: how they are listed, and the line that logs them.

use super::MAX_WORK_BYTES;
use crate::model::UnfinishedKey;

/// One page of a set's list. A key that stays set aside while the pages are read is on exactly one
/// page.
#[derive(Debug, Default)]
pub struct SetAsidePage {
    pub keys: Vec<UnfinishedKey>,
    /// Where the next page starts, if there is one.
    pub next: Option<Vec<u8>>,
    last_position: Vec<u8>,
    bytes: usize,
}

impl SetAsidePage {
    /// Adds a key, or returns false if the page is full. Positions should ascend, but they are read
    /// from the store, so that is not asserted.
    pub(super) fn push(&mut self, position: &[u8], key: UnfinishedKey, limit: usize) -> bool {
        if self.keys.len() >= limit || self.bytes >= MAX_WORK_BYTES {
            // `next` travels in a URL, so cut it to the shortest prefix that is past the last key.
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

/// Logs that keys were set aside. Their reasons stay out of the log, as a worker may have put a key
/// in one.
pub fn log(set: &str, keys: u64, cause: Cause) {
    if keys == 0 {
        return;
    }
    match cause {
        Cause::Failure => tracing::warn!(set, keys, "keys failed and were set aside"),
        Cause::Lapse => tracing::warn!(set, keys, "keys were set aside, as workers died on them"),
    }
}

/// Why keys were set aside.
pub enum Cause {
    Failure,
    Lapse,
}
