//! Merges sorted sources into one, in which the newest source's item stands for each key.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;

use super::Slice;
use crate::Result;

/// A key with its value, or with `None` if it was deleted.
pub type Item = (Slice, Option<Slice>);

pub type Source = Box<dyn Iterator<Item = Result<Item>> + Send>;

/// Ends at its first error, so that no caller can read on past a gap.
pub struct Merge {
    /// Newest first.
    sources: Vec<Source>,
    /// Each source's next key, with the source's place and the value.
    heads: BinaryHeap<Reverse<(Slice, usize, Option<Slice>)>>,
    started: bool,
}

impl Merge {
    pub fn new(sources: Vec<Source>) -> Self {
        Self {
            sources,
            heads: BinaryHeap::new(),
            started: false,
        }
    }

    fn step(&mut self) -> Result<Option<Item>> {
        if !std::mem::replace(&mut self.started, true) {
            for (place, source) in self.sources.iter_mut().enumerate() {
                let head = source.next().transpose()?;
                self.heads
                    .extend(head.map(|(key, value)| Reverse((key, place, value))));
            }
        }
        let Some(newest) = self.pop()? else {
            return Ok(None);
        };
        while self.heads.peek().is_some_and(|head| head.0.0 == newest.0) {
            self.pop()?;
        }
        Ok(Some(newest))
    }

    fn pop(&mut self) -> Result<Option<Item>> {
        let Some(mut head) = self.heads.peek_mut() else {
            return Ok(None);
        };
        let place = head.0.1;
        let Reverse((key, _, value)) = match self.sources[place].next().transpose()? {
            Some((key, value)) => std::mem::replace(&mut *head, Reverse((key, place, value))),
            None => PeekMut::pop(head),
        };
        Ok(Some((key, value)))
    }
}

impl Iterator for Merge {
    type Item = Result<Item>;

    fn next(&mut self) -> Option<Self::Item> {
        self.step().inspect_err(|_| self.heads.clear()).transpose()
    }
}
