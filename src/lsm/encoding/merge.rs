//! Merges sorted sources into one, keeping the newest source's entry for each key.

use super::block::shared_len;
use crate::Result;

/// Walks entries in ascending order of key, without copying them. It starts before the first.
pub trait Cursor: Send {
    /// False at the end. After that, or after an error, nothing more may be asked.
    fn advance(&mut self) -> Result<bool>;

    fn key(&self) -> &[u8];

    /// Exactly how many bytes the key shares with the one before, if it has given one and knows.
    fn shared(&self) -> Option<usize> {
        None
    }

    /// `None` if the key was deleted.
    fn value(&self) -> Option<&[u8]>;

    fn entry_bytes(&self) -> u64 {
        (self.key().len() + self.value().map_or(0, <[u8]>::len)) as u64
    }
}

/// The sources' type is known where speed matters most, in merges of runs.
pub struct MergingCursor<C: ?Sized = dyn Cursor> {
    /// Newest first.
    sources: Vec<Box<C>>,
    /// The sources that are not exhausted, by ascending current key. No two are on the same key.
    order: Vec<Ranked>,
    started: bool,
    hidden_bytes: u64,
}

#[derive(Clone, Copy)]
struct Ranked {
    source: usize,
    /// What its key shares with the one before it in `order`.
    shared: usize,
}

impl<C: Cursor + ?Sized> MergingCursor<C> {
    pub fn new(sources: Vec<Box<C>>) -> Self {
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

    /// Advances the source that is at the front of `order`, and moves it back to its place.
    ///
    /// Of two keys that follow a third, the one that shares more with it comes first. So most steps
    /// compare two lengths, and the others start where the keys may differ.
    #[inline]
    fn advance_front(&mut self) -> Result<()> {
        let (mut source, mut at) = (self.order[0].source, 0);
        'advance: while self.sources[source].advance()? {
            let key = self.sources[source].key();
            let mut shared = match self.sources[source].shared() {
                _ if at > 0 => shared_len(key, self.sources[self.order[at - 1].source].key()),
                Some(shared) => shared,
                None => {
                    // Both follow the empty key.
                    if let Some(next) = self.order.get_mut(1) {
                        next.shared = 0;
                    }
                    0
                }
            };
            while let Some(next) = self.order.get_mut(at + 1).filter(|it| it.shared >= shared) {
                let mut passed = *next;
                if next.shared == shared {
                    let other = self.sources[next.source].key();
                    let both = shared + shared_len(&key[shared..], &other[shared..]);
                    if key.get(both) < other.get(both) {
                        next.shared = both;
                        break;
                    }
                    shared = both;
                    if both == key.len() {
                        // The older of the two advances again, from behind the newer.
                        (passed.source, source) =
                            (source.min(next.source), source.max(next.source));
                        self.hidden_bytes += self.sources[source].entry_bytes();
                        (self.order[at], at) = (passed, at + 1);
                        continue 'advance;
                    }
                }
                (self.order[at], at) = (passed, at + 1);
            }
            self.order[at] = Ranked { source, shared };
            return Ok(());
        }
        self.order.remove(at);
        Ok(())
    }

    #[inline]
    fn front(&self) -> &C {
        &self.sources[self.order[0].source]
    }
}

impl<C: Cursor + ?Sized> Cursor for MergingCursor<C> {
    #[inline]
    fn advance(&mut self) -> Result<bool> {
        if !std::mem::replace(&mut self.started, true) {
            for source in 0..self.sources.len() {
                self.order.insert(0, Ranked { source, shared: 0 });
                self.advance_front()?;
            }
        } else if !self.order.is_empty() {
            self.advance_front()?;
        }
        Ok(!self.order.is_empty())
    }

    #[inline]
    fn key(&self) -> &[u8] {
        self.front().key()
    }

    #[inline]
    fn value(&self) -> Option<&[u8]> {
        self.front().value()
    }
}
