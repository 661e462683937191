//! Merges sorted sources into one, keeping the newest source's entry for each key.

use crate::Result;

/// Walks entries in ascending order of key, without copying them. It starts before the first.
pub trait Cursor: Send {
    /// False at the end. After that, or after an error, nothing more may be asked.
    fn advance(&mut self) -> Result<bool>;

    fn key(&self) -> &[u8];

    /// `None` if the key was deleted.
    fn value(&self) -> Option<&[u8]>;

    fn entry_bytes(&self) -> u64 {
        (self.key().len() + self.value().map_or(0, <[u8]>::len)) as u64
    }
}

pub struct MergingCursor {
    /// Newest first.
    sources: Vec<Box<dyn Cursor>>,
    /// The sources that are not exhausted, by descending current key. No two are on the same key.
    order: Vec<usize>,
    started: bool,
    hidden_bytes: u64,
}

impl MergingCursor {
    pub fn new(sources: Vec<Box<dyn Cursor>>) -> Self {
        Self {
            sources,
            order: Vec::new(),
            started: false,
            hidden_bytes: 0,
        }
    }

    /// The size of the entries that it has passed over because a newer source has their key.
    pub fn hidden_bytes(&self) -> u64 {
        self.hidden_bytes
    }

    /// Advances a source and inserts it in `order`. Of two on one key, the older advances again.
    fn advance_source(&mut self, mut place: usize) -> Result<()> {
        while self.sources[place].advance()? {
            let key = self.sources[place].key();
            // Keys come in stretches from one source, so the front is the likeliest spot.
            let is_ahead = |&other: &usize| self.sources[other].key() >= key;
            let ahead = self.order.iter().rposition(is_ahead);
            match ahead {
                Some(at) if self.sources[self.order[at]].key() == key => {
                    let other = self.order[at];
                    (self.order[at], place) = (place.min(other), place.max(other));
                    self.hidden_bytes += self.sources[place].entry_bytes();
                }
                _ => {
                    self.order.insert(ahead.map_or(0, |at| at + 1), place);
                    break;
                }
            }
        }
        Ok(())
    }

    fn front(&self) -> &dyn Cursor {
        &*self.sources[self.order[self.order.len() - 1]]
    }
}

impl Cursor for MergingCursor {
    fn advance(&mut self) -> Result<bool> {
        if !std::mem::replace(&mut self.started, true) {
            (0..self.sources.len()).try_for_each(|place| self.advance_source(place))?;
        } else if let Some(front) = self.order.pop() {
            self.advance_source(front)?;
        }
        Ok(!self.order.is_empty())
    }

    fn key(&self) -> &[u8] {
        self.front().key()
    }

    fn value(&self) -> Option<&[u8]> {
        self.front().value()
    }
}
