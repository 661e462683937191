//! Finds a key's place among sorted keys, the *fences*, by comparing numbers.
//!
//! Keys share long prefixes, so a binary search would spend its time on bytes that cannot differ.
//! This is a trie whose nodes skip what all their keys share, and branch on the next [`digit`].

use std::ops::Range;

use super::block::shared_len;
use super::keys::{DIGIT_BYTES, digit, goes_on};
use crate::util::prefetch;

/// Up to this many keys with the same digit are compared whole.
const MAX_TIES: usize = 2;

/// A node's branches are sampled in stretches of this many. A search picks one stretch by the
/// samples, and fetches all of it at once.
const STRETCH: usize = 8;
const BRANCHES_PER_CACHE_LINE: usize = 4;

/// The root is no branch's child, so its number can mean none.
const NO_CHILD: u32 = 0;

// No key has a digit as high as these two, since a digit ends in 8 at most.
/// The digit of the extra branch that ends each node.
const END_DIGIT: u64 = u64::MAX;
/// Stands for a key that is above all of a node's keys, and leads to the extra branch.
const ABOVE_ALL: u64 = END_DIGIT - 1;

/// The trie. It does not hold the fences themselves, so each search is given them again.
#[derive(Default)]
pub struct Fences {
    /// The root comes first.
    nodes: Vec<Node>,
    /// For each node, the bytes that all its fences share.
    prefixes: Vec<u8>,
    /// For each node, the last digit of each whole stretch.
    samples: Vec<u64>,
    /// For each node, its branches in order, and then an extra one that is above them all.
    branches: Vec<Branch>,
}

/// A node's parts of the vectors in [`Fences`].
struct Node {
    prefix: Range<u32>,
    samples: Range<u32>,
    /// Without the extra branch.
    branches: Range<u32>,
}

/// A node that is still to be built.
#[derive(Clone)]
struct NodePlan {
    fences: Range<usize>,
    /// How many bytes of those fences the node's ancestors cover.
    depth: usize,
}

/// The fences of a node that have one digit.
#[derive(Clone, Copy)]
struct Branch {
    digit: u64,
    /// The first of those fences. They end where the next branch's start.
    first: u32,
    /// The node that tells them apart, or `NO_CHILD`.
    child: u32,
}

/// A search that has come to a stretch of branches.
#[derive(Clone, Copy, Default)]
pub struct Search {
    /// The key's digit, or one that leads to the node's first or last branch.
    digit: u64,
    /// Where the digit starts in the key.
    depth: u32,
    /// The stretch's first branch.
    stretch: u32,
}

/// The fences that digits cannot tell from a key. Those before them are below the key, and those
/// after them are above it.
#[derive(Clone, Default)]
pub struct Ties(Range<u32>);

impl Ties {
    pub fn range(&self) -> Range<usize> {
        widen(&self.0)
    }

    /// How many fences are at most the key.
    #[inline]
    pub fn count_up_to<'a>(&self, key: &[u8], fence: impl Fn(usize) -> &'a [u8]) -> usize {
        self.range().start + self.range().take_while(|&nth| fence(nth) <= key).count()
    }
}

impl Fences {
    /// `fence` gives each of `count` keys, which strictly ascend. That is not asserted, since they
    /// come from files.
    pub fn new<'a>(count: usize, fence: impl Fn(usize) -> &'a [u8]) -> Self {
        let mut trie = Self::default();
        // Nodes are built in the order in which they are planned, so the two share their numbers.
        let mut plans = Vec::new();
        if count > 0 {
            plans.push(NodePlan {
                fences: 0..count,
                depth: 0,
            });
        }
        while let Some(plan) = plans.get(trie.nodes.len()).cloned() {
            trie.build_node(plan, &fence, &mut plans);
        }
        trie.branches.shrink_to_fit();
        trie
    }

    /// Adds one node with its branches, and adds its children to `plans`.
    fn build_node<'a>(
        &mut self,
        plan: NodePlan,
        fence: impl Fn(usize) -> &'a [u8],
        plans: &mut Vec<NodePlan>,
    ) {
        let NodePlan { fences, depth } = plan;
        let rest = |nth| fence(nth).get(depth..).unwrap_or_default();
        let shared = shared_len(rest(fences.start), rest(fences.end - 1));
        let first_prefix_byte = self.prefixes.len();
        self.prefixes.extend(&rest(fences.start)[..shared]);

        let digit_of = |nth| digit(rest(nth).get(shared..).unwrap_or_default());
        let first_branch = self.branches.len();
        let mut first = fences.start;
        while first < fences.end {
            let digit = digit_of(first);
            let next_digit_at = (first..fences.end).find(|&nth| digit_of(nth) != digit);
            let end = next_digit_at.unwrap_or(fences.end);
            let mut child = NO_CHILD;
            if end - first > MAX_TIES && goes_on(digit) {
                child = plans.len() as u32;
                plans.push(NodePlan {
                    fences: first..end,
                    depth: depth + shared + DIGIT_BYTES,
                });
            }
            self.branches.push(Branch {
                digit,
                first: first as u32,
                child,
            });
            first = end;
        }

        let first_sample = self.samples.len();
        let stretches = self.branches[first_branch..].chunks_exact(STRETCH);
        self.samples
            .extend(stretches.map(|stretch| stretch[STRETCH - 1].digit));

        self.nodes.push(Node {
            prefix: first_prefix_byte as u32..self.prefixes.len() as u32,
            samples: first_sample as u32..self.samples.len() as u32,
            branches: first_branch as u32..self.branches.len() as u32,
        });
        self.branches.push(Branch {
            digit: END_DIGIT,
            first: fences.end as u32,
            child: NO_CHILD,
        });
    }

    /// Starts a search, and prefetches what `ties` will read first.
    #[inline]
    pub fn begin(&self, key: &[u8]) -> Search {
        let search = match self.nodes.first() {
            Some(root) => self.enter(root, key, 0),
            None => Search::default(),
        };
        for nth in (0..STRETCH + 1).step_by(BRANCHES_PER_CACHE_LINE) {
            prefetch(&self.branches, search.stretch as usize + nth);
        }
        search
    }

    /// Finishes a search, and returns the few fences that must be compared whole.
    #[inline]
    pub fn ties(&self, mut search: Search, key: &[u8]) -> Ties {
        // Only a trie without fences has no branches.
        while let stretch @ [_, ..] = &self.branches[search.stretch as usize..] {
            // Count the leading branches that are below the digit. The count stops at the node's
            // extra branch at the latest. It is arithmetic, as a jump would be mispredicted.
            let mut at = 0;
            let mut is_below = true;
            for branch in stretch.iter().take(STRETCH - 1) {
                is_below &= branch.digit < search.digit;
                at += usize::from(is_below);
            }

            let branch = stretch[at];
            if branch.digit != search.digit {
                return Ties(branch.first..branch.first);
            }
            if branch.child == NO_CHILD {
                return Ties(branch.first..stretch[at + 1].first);
            }
            let depth = search.depth as usize + DIGIT_BYTES;
            search = self.enter(&self.nodes[branch.child as usize], key, depth);
        }
        Ties::default()
    }

    /// Picks the stretch of `node` for a key, of which the node's ancestors cover `depth` bytes.
    #[inline]
    fn enter(&self, node: &Node, key: &[u8], depth: usize) -> Search {
        let rest = &key[depth..];
        let prefix = &self.prefixes[widen(&node.prefix)];
        let shared = shared_len(rest, prefix);
        let digit = if shared >= prefix.len() {
            digit(&rest[shared..])
        } else if rest.get(shared) > prefix.get(shared) {
            return Search {
                digit: ABOVE_ALL,
                depth: 0,
                stretch: node.branches.end,
            };
        } else {
            // The key is below all of the node's fences.
            0
        };

        let passed = self.samples[widen(&node.samples)].partition_point(|&last| last < digit);
        Search {
            digit,
            depth: (depth + shared) as u32,
            stretch: node.branches.start + (passed * STRETCH) as u32,
        }
    }
}

#[inline]
fn widen(range: &Range<u32>) -> Range<usize> {
    range.start as usize..range.end as usize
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
                let ties = fences.ties(fences.begin(&key), &key);
                assert_eq!(
                    ties.count_up_to(&key, |nth| &keys[nth]),
                    keys.partition_point(|other| *other <= key)
                );
            }
        }
    }
}
