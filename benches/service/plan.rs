//! The keys that a phase sends, and the check of their answers.
//!
//! Keys are numbered in the order in which they first appear, so what a server holds is always
//! "every number below `known`".

use std::ops::Range;

use fastrand::Rng;

/// How many of the newest keys count as recent.
const RECENT: u32 = 50_000;

/// Percentages of a stream's keys. The rest are drawn evenly from all of history.
#[derive(Clone, Copy)]
pub struct Mix {
    pub new: u8,
    pub recent: u8,
}

impl Mix {
    pub const CRAWL: Self = Self {
        new: 10,
        recent: 72,
    };
    pub const COLD: Self = Self { new: 0, recent: 0 };
}

/// Batches of key numbers.
#[derive(Default)]
pub struct Plan {
    numbers: Vec<u32>,
    ends: Vec<usize>,
}

impl Plan {
    pub fn sequence(numbers: Range<u32>, batch: u32) -> Self {
        Self::cut(numbers.collect(), batch)
    }

    /// `keys` keys for a server that holds `known`, which must be at least one.
    pub fn mixed(mix: Mix, mut known: u32, keys: u32, batch: u32, seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed ^ u64::from(known) << 32);
        let draw = |_| match rng.u8(..100) {
            share if share < mix.new => {
                known += 1;
                known - 1
            }
            share if share < mix.new + mix.recent => rng.u32(known.saturating_sub(RECENT)..known),
            _ => rng.u32(..known),
        };
        Self::cut((0..keys).map(draw).collect(), batch)
    }

    /// The same keys in batches of one size.
    pub fn recut(self, batch: u32) -> Self {
        Self::cut(self.numbers, batch)
    }

    fn cut(numbers: Vec<u32>, batch: u32) -> Self {
        let starts = (0..numbers.len()).step_by(batch as usize);
        let ends = starts
            .map(|start| numbers.len().min(start + batch as usize))
            .collect();
        Self { numbers, ends }
    }

    pub fn push(&mut self, batch: impl Iterator<Item = u32>) {
        self.numbers.extend(batch);
        self.ends.push(self.numbers.len());
    }

    pub fn keys(&self) -> usize {
        self.numbers.len()
    }

    pub fn batches(&self) -> impl Iterator<Item = &[u32]> {
        let starts = std::iter::once(&0).chain(&self.ends);
        starts
            .zip(&self.ends)
            .map(|(&start, &end)| &self.numbers[start..end])
    }

    /// What a server that holds `known` will hold once it has claimed every batch.
    pub fn known_after(&self, known: u32) -> u32 {
        self.numbers
            .iter()
            .fold(known, |known, number| known.max(number + 1))
    }
}

/// Checks the answers to claims. Connections race, so any one claim of a new key may win.
pub struct Ledger {
    known: u32,
    /// For each key from `known` on, whether a claim has won it.
    won: Vec<bool>,
}

impl Ledger {
    pub fn new(known: u32) -> Self {
        Self {
            known,
            won: Vec::new(),
        }
    }

    pub fn record(&mut self, number: u32, new: bool) -> Result<(), String> {
        let Some(place) = number.checked_sub(self.known).map(|place| place as usize) else {
            return if new {
                Err(format!("old key {number} was called new"))
            } else {
                Ok(())
            };
        };
        if place >= self.won.len() {
            self.won.resize(place + 1, false);
        }
        if new && std::mem::replace(&mut self.won[place], true) {
            return Err(format!("key {number} was called new twice"));
        }
        Ok(())
    }

    /// How many keys the server now holds.
    pub fn close(self) -> Result<u32, String> {
        match self.won.iter().position(|won| !won) {
            Some(place) => Err(format!(
                "key {} was never called new",
                self.known + place as u32
            )),
            None => Ok(self.known + self.won.len() as u32),
        }
    }
}
