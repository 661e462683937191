//! Merges sorted sources into one, keeping the newest source's entry for each key.

use super::block::shared_len;
use crate::Result;

/// Walks entries in ascending order of key, without copying them. It starts before the first.
pub trait Cursor: Send {
    /// Moves to the next entry, and returns false at the end. After that, or after an error, the
    /// cursor must not be used.
    fn advance(&mut self) -> Result<bool>;

    fn key(&self) -> &[u8];

    /// Exactly how many bytes the key shares with the cursor's previous key. `None` if there was
    /// none, or the cursor does not know.
    fn shared(&self) -> Option<usize> {
        None
    }

    /// `None` if the key was deleted.
    fn value(&self) -> Option<&[u8]>;

    /// The size of the present key and value.
    fn entry_bytes(&self) -> u64 {
        (self.key().len() + self.value().map_or(0, <[u8]>::len)) as u64
    }
}

/// A cursor over several sources. Merges of runs, where speed matters most, name the sources' type
/// as `C` and so avoid dynamic calls.
pub struct MergingCursor<C: ?Sized = dyn Cursor> {
    /// Newest first.
    sources: Vec<Box<C>>,
    /// The sources that are not exhausted, by ascending current key. No two are on the same key.
    order: Vec<Ranked>,
    started: bool,
    hidden_bytes: u64,
}

/// A source's place in the order of current keys.
#[derive(Clone, Copy)]
struct Ranked {
    source: usize,
    /// How many bytes the source's key shares with the key before it in `order`.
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

    /// The size of the entries that were passed over because a newer source has their key.
    pub fn hidden_bytes(&self) -> u64 {
        self.hidden_bytes
    }

    /// Advances the source that is at the front of `order`, and moves it back to its place.
    ///
    /// Of two keys that follow a third, the one that shares more with it comes first. So most steps
    /// compare two lengths, and the others start where the keys may differ.
    #[inline]
    fn advance_front(&mut self) -> Result<()> {
        let mut source = self.order[0].source;
        // The place in `order` that is kept free for `source`. It moves back as others pass it.
        let mut at = 0;
        'advance: while self.sources[source].advance()? {
            let key = self.sources[source].key();
            // What `key` shares with the key before `at`. At the front, that is its own last key.
            let mut shared = if at > 0 {
                shared_len(key, self.sources[self.order[at - 1].source].key())
            } else if let Some(shared) = self.sources[source].shared() {
                shared
            } else {
                // Treat both this key and the next in `order` as following the empty key.
                if let Some(next) = self.order.get_mut(1) {
                    next.shared = 0;
                }
                0
            };

            while let Some(next) = self.order.get_mut(at + 1)
                && next.shared >= shared
            {
                if next.shared == shared {
                    let other = self.sources[next.source].key();
                    let common = shared + shared_len(&key[shared..], &other[shared..]);
                    if key.get(common) < other.get(common) {
                        next.shared = common;
                        break;
                    }
                    if common == key.len() {
                        // Equal keys: the older source advances again, from behind the newer.
                        let newer = source.min(next.source);
                        let older = source.max(next.source);
                        self.hidden_bytes += self.sources[older].entry_bytes();
                        self.order[at] = Ranked {
                            source: newer,
                            shared,
                        };
                        at += 1;
                        source = older;
                        continue 'advance;
                    }
                    shared = common;
                }
                self.order[at] = *next;
                at += 1;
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
        if !self.started {
            self.started = true;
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
