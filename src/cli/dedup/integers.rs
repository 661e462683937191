//! An exact set of 64-bit numbers within a memory budget.
//!
//! A bitmap takes one bit for each number in its range, present or not, and its memory costs time
//! to fault in. So numbers start in a hash table. Whenever the table fills, each crowded stretch of
//! the number line gets a page of bitmap, and its numbers leave the table for good.

use std::ops::{Deref, DerefMut};

use hashbrown::HashTable;
use memmap2::MmapMut;

use super::InMemory;
use crate::cli::Outcome;
use crate::model::integer::mix;
use crate::util::{prefetch, zeroed};

/// A page covers 2^24 numbers in 2 MiB, the size of a huge page.
const PAGE_SHIFT: u32 = 24;
const PAGE_WORDS: usize = 1 << (PAGE_SHIFT - 6);

/// With this many numbers a page takes no more memory than their slots do.
const CROWDED: usize = PAGE_WORDS / 2;

/// In a long input, a stretch with this many numbers is likely to become crowded.
const PROMISING: usize = CROWDED / 16;

/// An input is long once the table holds this many, in 64 MiB. Together with the 512 MiB of pages
/// for all numbers below 2^32, that stays under 600 MiB.
const LONG_INPUT: usize = 6 << 20;

const FIRST_CAPACITY: usize = 12 << 10;

/// How many numbers ahead memory is fetched, since nearly every probe misses the cache.
const LOOKAHEAD: usize = 16;

/// A new table has at least this many slots beyond twice its numbers, so it is never too small to
/// probe.
const SPARE_SLOTS: usize = 64;

/// Marks a free slot. Page 0 always exists, so the number 0 is never in the table.
const EMPTY: u64 = 0;

/// The bitmap of one stretch of the number line.
struct Page {
    /// `number >> PAGE_SHIFT` of each of its numbers.
    id: u64,
    bits: Words,
}

impl Page {
    #[inline]
    fn insert(&mut self, number: u64) -> InMemory {
        let word = &mut self.bits[word_of(number)];
        let bit = 1 << (number % 64);
        let was_clear = *word & bit == 0;
        *word |= bit;
        if was_clear {
            InMemory::New
        } else {
            InMemory::Duplicate
        }
    }
}

pub struct Integers {
    pages: HashTable<Page>,
    /// The table: open addressing with linear probing, at most three quarters full.
    slots: Words,
    /// How many numbers are in the table.
    len: usize,
    seed: u64,
    budget_words: usize,
    /// Once set, neither the table nor the list of pages changes again.
    full: bool,
}

impl Integers {
    pub fn new(budget: usize, seed: u64) -> Outcome<Self> {
        let mut set = Self {
            pages: HashTable::new(),
            slots: Words::new(slots_for(FIRST_CAPACITY))?,
            len: 0,
            seed,
            budget_words: budget / size_of::<u64>(),
            full: false,
        };
        set.add_page(0)?;
        Ok(set)
    }

    pub fn insert_all(&mut self, numbers: &[u64]) -> Outcome<Vec<InMemory>> {
        let mut answers = Vec::with_capacity(numbers.len());
        for (index, &number) in numbers.iter().enumerate() {
            if !self.full && self.len >= self.slots.len() / 4 * 3 {
                self.grow()?;
            }
            self.prefetch_number(numbers.get(index + LOOKAHEAD));
            answers.push(self.insert(number));
        }
        Ok(answers)
    }

    #[inline]
    fn prefetch_number(&self, number: Option<&u64>) {
        let Some(&number) = number else { return };
        let id = number >> PAGE_SHIFT;
        match self.pages.find(page_hash(id), |page| page.id == id) {
            Some(page) => prefetch(&page.bits, word_of(number)),
            None => prefetch(&self.slots, self.first_slot(number)),
        }
    }

    #[inline]
    fn insert(&mut self, number: u64) -> InMemory {
        let id = number >> PAGE_SHIFT;
        match self.pages.find_mut(page_hash(id), |page| page.id == id) {
            Some(page) => page.insert(number),
            None => self.insert_in_table(number),
        }
    }

    #[inline]
    fn insert_in_table(&mut self, number: u64) -> InMemory {
        debug_assert_ne!(number, EMPTY, "the number 0 belongs to page 0");
        debug_assert!(self.len < self.slots.len(), "a probe ends at a free slot");
        let mut at = self.first_slot(number);
        let slots = &mut *self.slots;
        loop {
            match slots[at] {
                EMPTY if self.full => return InMemory::Full,
                EMPTY => break,
                found if found == number => return InMemory::Duplicate,
                _ => at = if at + 1 == slots.len() { 0 } else { at + 1 },
            }
        }
        slots[at] = number;
        self.len += 1;
        InMemory::New
    }

    #[inline]
    fn first_slot(&self, number: u64) -> usize {
        ((u128::from(mix(number, self.seed)) * self.slots.len() as u128) >> 64) as usize
    }

    /// Moves the table's numbers to new pages and a new table, all within the budget while the old
    /// table still stands, or else declares the set full.
    #[cold]
    fn grow(&mut self) -> Outcome<()> {
        let used_words = self.pages.len() * PAGE_WORDS + self.slots.len();
        // A tiny `--memory` is less than the first page and table.
        let free_words = self.budget_words.saturating_sub(used_words);
        let without_pages = Split {
            pages: 0,
            in_table: self.len,
        };
        if without_pages.least_words() > free_words {
            self.full = true;
            return Ok(());
        }

        // Sorting puts the empty slots first, and the numbers of each stretch side by side.
        let mut old_slots = std::mem::replace(&mut self.slots, Words::new(1)?);
        old_slots.sort_unstable();
        let numbers = &old_slots[old_slots.len() - self.len..];

        let long_input = LONG_INPUT.min(self.budget_words / 16);
        let mut least_for_a_page = PROMISING;
        let mut split = Split::of(numbers, least_for_a_page);
        if self.len < long_input || split.least_words() > free_words {
            // A crowded stretch always fits: its page replaces as much of the table.
            least_for_a_page = CROWDED;
            split = Split::of(numbers, least_for_a_page);
        }
        debug_assert!(
            split.least_words() <= free_words,
            "growth stays within the budget"
        );
        for stretch in stretches(numbers, least_for_a_page) {
            self.add_page(stretch[0] >> PAGE_SHIFT)?;
        }

        // The table grows eightfold until the input is long, and doubles from then on.
        let capacity = (8 * split.in_table)
            .min(long_input)
            .max(2 * split.in_table)
            .max(FIRST_CAPACITY);
        let most_slots = free_words - split.pages * PAGE_WORDS;
        self.slots = Words::new(slots_for(capacity).min(most_slots))?;
        self.len = 0;
        for (index, &number) in numbers.iter().enumerate() {
            self.prefetch_number(numbers.get(index + LOOKAHEAD));
            self.insert(number);
        }
        Ok(())
    }

    fn add_page(&mut self, id: u64) -> Outcome<()> {
        let bits = Words::new(PAGE_WORDS)?;
        self.pages
            .insert_unique(page_hash(id), Page { id, bits }, |page| page_hash(page.id));
        Ok(())
    }
}

/// How the old table's numbers would be divided between new pages and a new table.
struct Split {
    pages: usize,
    in_table: usize,
}

impl Split {
    /// The split in which each stretch with at least `least` of the sorted `numbers` gets a page.
    fn of(numbers: &[u64], least: usize) -> Self {
        let mut split = Self {
            pages: 0,
            in_table: numbers.len(),
        };
        for stretch in stretches(numbers, least) {
            split.pages += 1;
            split.in_table -= stretch.len();
        }
        split
    }

    /// The memory that the split needs. Its table must start half empty, or the numbers would be
    /// moved again at once.
    fn least_words(&self) -> usize {
        self.pages * PAGE_WORDS + 2 * self.in_table + SPARE_SLOTS
    }
}

/// Groups sorted `numbers` by page, and gives the groups that have at least `least` numbers.
fn stretches(numbers: &[u64], least: usize) -> impl Iterator<Item = &[u64]> {
    numbers
        .chunk_by(|a, b| a >> PAGE_SHIFT == b >> PAGE_SHIFT)
        .filter(move |stretch| stretch.len() >= least)
}

/// The slots of a table that is three quarters full at `capacity`.
fn slots_for(capacity: usize) -> usize {
    capacity.div_ceil(3) * 4
}

/// Fibonacci hashing: the factor is 2^64 divided by the golden ratio.
#[inline]
fn page_hash(id: u64) -> u64 {
    id.wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

#[inline]
fn word_of(number: u64) -> usize {
    (number / 64) as usize % PAGE_WORDS
}

/// Zeroed memory on huge pages, which take one fault in place of 512, and far fewer TLB misses.
struct Words(MmapMut);

impl Words {
    fn new(words: usize) -> Outcome<Self> {
        let map =
            zeroed(words * size_of::<u64>()).map_err(|why| format!("{why}: lower --memory"))?;
        Ok(Self(map))
    }
}

impl Deref for Words {
    type Target = [u64];

    #[inline]
    fn deref(&self) -> &[u64] {
        bytemuck::cast_slice(&self.0)
    }
}

impl DerefMut for Words {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u64] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    /// Feeds 400,000 numbers, a quarter of them repeats, and checks each answer and the budget.
    fn filled(budget: usize, draw: impl Fn(&mut fastrand::Rng) -> u64) -> Integers {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut numbers = vec![0, u64::MAX, 1 << 32, (1 << 32) - 1];
        while numbers.len() < 400_000 {
            let earlier = numbers[rng.usize(..numbers.len())];
            numbers.push(if rng.u8(..4) == 0 {
                earlier
            } else {
                draw(&mut rng)
            });
        }
        let mut set = Integers::new(budget, 7).unwrap();
        let mut model = HashMap::new();
        for batch in numbers.chunks(5000) {
            for (number, held) in batch.iter().zip(set.insert_all(batch).unwrap()) {
                match model.insert(number, held) {
                    None => assert_ne!(held, InMemory::Duplicate),
                    Some(InMemory::Full) => assert_eq!(held, InMemory::Full),
                    Some(_) => assert_eq!(held, InMemory::Duplicate),
                }
            }
            assert!(set.pages.len() * PAGE_WORDS + set.slots.len() <= budget / 8);
        }
        set
    }

    #[test]
    fn a_long_input_moves_to_the_bitmap_wherever_its_range_lies() {
        let set = filled(16 << 20, |rng| (1 << 50) + rng.u64(..4 << PAGE_SHIFT));
        assert_eq!((set.pages.len(), set.len, set.full), (5, 3, false));
    }

    #[test]
    fn sparse_numbers_stay_in_the_table_beside_a_page() {
        let set = filled(16 << 20, |rng| match rng.u8(..4) {
            0 => rng.u64(..) >> 1,
            _ => (1 << 40) + rng.u64(..1 << PAGE_SHIFT),
        });
        assert_eq!((set.pages.len(), set.full), (2, false));
    }

    #[test]
    fn pages_that_would_not_fit_leave_the_memory_to_the_table() {
        let set = filled(16 << 20, |rng| rng.u64(..12 << PAGE_SHIFT));
        assert_eq!((set.pages.len(), set.full), (1, false));
    }

    #[test]
    fn sparse_numbers_fill_the_budget_and_then_are_turned_away() {
        let set = filled(4 << 20, |rng| rng.u64(..));
        assert_eq!((set.pages.len(), set.full), (1, true));
    }
}
