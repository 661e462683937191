//! Merges sorted sources into one, in which the newest source's entry stands for each key.

use crate::Result;

/// Walks entries in ascending order of key, lending each. It starts before the first.
pub trait Cursor: Send {
    /// False at the end. After that, or after an error, nothing more may be asked.
    fn advance(&mut self) -> Result<bool>;

    fn key(&self) -> &[u8];

    /// `None` if the key was deleted.
    fn value(&self) -> Option<&[u8]>;
}

pub struct MergingCursor {
    /// Newest first.
    sources: Vec<Box<dyn Cursor>>,
    /// The places of the sources that stand on an entry: each on another key, the lowest last.
    order: Vec<usize>,
    started: bool,
}

impl MergingCursor {
    pub fn new(sources: Vec<Box<dyn Cursor>>) -> Self {
        Self {
            sources,
            order: Vec::new(),
            started: false,
        }
    }

    /// Moves a source on and files it. If it meets another on the same key, the older one moves on.
    fn refile(&mut self, mut place: usize) -> Result<()> {
        while self.sources[place].advance()? {
            let key = self.sources[place].key();
            // Keys come in stretches from one source, so the front is the likeliest spot.
            let ahead = self
                .order
                .iter()
                .rposition(|&other| self.sources[other].key() >= key);
            match ahead {
                Some(at) if self.sources[self.order[at]].key() == key => {
                    let other = self.order[at];
                    (self.order[at], place) = (place.min(other), place.max(other));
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
            (0..self.sources.len()).try_for_each(|place| self.refile(place))?;
        } else if let Some(front) = self.order.pop() {
            self.refile(front)?;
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
