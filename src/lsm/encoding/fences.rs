//! Finds a key's place among sorted keys by comparing numbers.
//!
//! Keys share long prefixes, so a binary search would spend its time on bytes that cannot differ.
//! This is a trie whose nodes skip what all their keys share, and branch on the next [`digit`].

use std::ops::Range;

use super::block::shared_len;
use super::keys::{DIGIT_BYTES, digit};
use crate::util::prefetch;

/// Up to this many keys with the same digit are compared whole.
const MAX_TIES: usize = 2;

/// A search picks this many branches by their samples, and fetches them together.
const STRETCH: usize = 8;

/// It does not hold the keys, so each search is given them again.
#[derive(Default)]
pub struct Fences {
    nodes: Vec<Node>,
    prefixes: Vec<u8>,
    /// For each node, the digit of every `STRETCH`th branch.
    samples: Vec<u64>,
    /// Each node's in order, and then one that is above them all.
    branches: Vec<Branch>,
}

struct Node {
    prefix: Range<u32>,
    samples: Range<u32>,
    branches: Range<u32>,
}

/// The keys that have one digit.
#[derive(Clone, Copy)]
struct Branch {
    digit: u64,
    first: u32,
    /// The node that tells them apart, or 0.
    child: u32,
}

/// A search that has come to a stretch of branches.
#[derive(Clone, Copy, Default)]
pub struct Search {
    /// The key's, or one that leads to the node's first or last branch.
    digit: u64,
    /// Where in the key it starts.
    depth: u32,
    stretch: u32,
}

/// The fences before these are below a key, and those after them are above it.
#[derive(Clone, Default)]
pub struct Ties(Range<u32>);

impl Ties {
    pub fn range(&self) -> Range<usize> {
        self.0.start as usize..self.0.end as usize
    }

    /// How many fences are at most the key.
    #[inline]
    pub fn count_up_to<'a>(&self, key: &[u8], fence: impl Fn(usize) -> &'a [u8]) -> usize {
        self.range().start + self.range().take_while(|&nth| fence(nth) <= key).count()
    }
}

impl Fences {
    /// `fence` gives each of `count` keys, which strictly ascend.
    pub fn new<'a>(count: usize, fence: impl Fn(usize) -> &'a [u8]) -> Self {
        let mut this = Self::default();
        // Each node's keys, and how many bytes of them its ancestors cover.
        let mut nodes = Vec::from_iter((count > 0).then_some((0..count, 0)));
        while let Some((keys, depth)) = nodes.get(this.nodes.len()).cloned() {
            let rest = |nth| fence(nth).get(depth..).unwrap_or_default();
            let shared = shared_len(rest(keys.start), rest(keys.end - 1));
            let digit_of = |nth| digit(rest(nth).get(shared..).unwrap_or_default());
            let starts = [this.prefixes.len(), this.samples.len(), this.branches.len()]
                .map(|len| len as u32);
            this.prefixes.extend(&rest(keys.start)[..shared]);
            let mut first = keys.start;
            while first < keys.end {
                let digit = digit_of(first);
                let end = (first..keys.end).find(|&nth| digit_of(nth) != digit);
                let ties = first..end.unwrap_or(keys.end);
                let has_child = ties.len() > MAX_TIES && usize::from(digit as u8) > DIGIT_BYTES;
                this.push(digit, first, if has_child { nodes.len() } else { 0 });
                first = ties.end;
                nodes.extend(has_child.then_some((ties, depth + shared + DIGIT_BYTES)));
            }
            let branches = this.branches[starts[2] as usize..].chunks_exact(STRETCH);
            this.samples
                .extend(branches.map(|stretch| stretch[STRETCH - 1].digit));
            this.nodes.push(Node {
                prefix: starts[0]..this.prefixes.len() as u32,
                samples: starts[1]..this.samples.len() as u32,
                branches: starts[2]..this.branches.len() as u32,
            });
            this.push(u64::MAX, keys.end, 0);
        }
        this.branches.shrink_to_fit();
        this
    }

    fn push(&mut self, digit: u64, first: usize, child: usize) {
        let (first, child) = (first as u32, child as u32);
        self.branches.push(Branch {
            digit,
            first,
            child,
        });
    }

    /// Prefetches what `ties` will read first.
    #[inline]
    pub fn begin(&self, key: &[u8]) -> Search {
        let root = self.nodes.first();
        let search = root.map_or_else(Search::default, |root| self.enter(root, key, 0));
        (0..STRETCH + 1)
            .step_by(4)
            .for_each(|nth| prefetch(&self.branches, search.stretch as usize + nth));
        search
    }

    /// The few fences that must be compared whole.
    #[inline]
    pub fn ties(&self, mut search: Search, key: &[u8]) -> Ties {
        while let stretch @ [_, ..] = &self.branches[search.stretch as usize..] {
            // This stops at the node's last branch at the latest, and takes no branch on the data.
            let count_below = |(count, goes_on), branch: &Branch| {
                let goes_on = goes_on & (branch.digit < search.digit);
                (count + usize::from(goes_on), goes_on)
            };
            let (at, _) = stretch
                .iter()
                .take(STRETCH - 1)
                .fold((0, true), count_below);
            let Branch {
                digit,
                first,
                child,
            } = stretch[at];
            if digit != search.digit {
                return Ties(first..first);
            }
            if child == 0 {
                return Ties(first..stretch[at + 1].first);
            }
            let depth = search.depth as usize + DIGIT_BYTES;
            search = self.enter(&self.nodes[child as usize], key, depth);
        }
        Ties::default()
    }

    #[inline]
    fn enter(&self, node: &Node, key: &[u8], depth: usize) -> Search {
        let wide = |range: &Range<u32>| range.start as usize..range.end as usize;
        let (rest, prefix) = (&key[depth..], &self.prefixes[wide(&node.prefix)]);
        let shared = shared_len(rest, prefix);
        // No key has a digit that ends in 9 or more.
        if shared < prefix.len() && rest.get(shared) > prefix.get(shared) {
            let (digit, depth, stretch) = (u64::MAX - 1, 0, node.branches.end);
            return Search {
                digit,
                depth,
                stretch,
            };
        }
        let digit = if shared < prefix.len() {
            0
        } else {
            digit(&rest[shared..])
        };
        let passed = self.samples[wide(&node.samples)].partition_point(|&last| last < digit);
        Search {
            digit,
            depth: (depth + shared) as u32,
            stretch: node.branches.start + (passed * STRETCH) as u32,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn it_agrees_with_a_binary_search() {
        let mut rng = fastrand::Rng::with_seed(9);
        let mut some_key = || {
            let parts = [&[0][..], &[255], b"seven b", b"a longer shared part/"];
            let key = (0..rng.usize(..7)).flat_map(|_| rng.choice(parts).unwrap());
            Vec::from_iter(key.copied())
        };
        for count in (0..20).chain([100, 3000]) {
            let keys = Vec::from_iter(BTreeSet::from_iter((0..count).map(|_| some_key())));
            let fences = Fences::new(keys.len(), |nth| &keys[nth]);
            for key in (0..2000).map(|_| some_key()).chain(keys.clone()) {
                assert_eq!(
                    (fences.ties(fences.begin(&key), &key)).count_up_to(&key, |nth| &keys[nth]),
                    keys.partition_point(|other| *other <= key)
                );
            }
        }
    }
}
