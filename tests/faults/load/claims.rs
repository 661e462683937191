//! All workers race for the same keys of the set `default`. Each must be new exactly once.

use fastrand::Rng;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{Activity, Link};
use crate::support::Client;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum State {
    #[default]
    Unsent,
    /// In a claim that has no answer yet.
    Sent,
    /// Called a duplicate, while its owner has yet to hear "new".
    Stored,
    Owned,
}

/// The state of each key, by its number.
#[derive(Default)]
pub struct Ledger(Mutex<Vec<State>>);

fn key(number: usize) -> String {
    let host = (number / 20).wrapping_mul(7919) % 10_000;
    format!("https://www.host{host}.example/articles/{number}/a-page-to-fetch")
}

fn body(numbers: &[usize]) -> Value {
    json!({"keys": numbers.iter().copied().map(key).collect::<Vec<_>>()})
}

impl Ledger {
    /// Mostly the newest keys, which other workers are sending too; some from all of history.
    fn pick(&self, rng: &mut Rng) -> Vec<usize> {
        let mut states = self.0.lock();
        let size = rng.choice([1, 20, 120, 400]).unwrap();
        let end = states.len() + size / 2 + 1;
        states.resize(end, State::Unsent);
        let newest = end.saturating_sub(size + 100);
        let mut pick = || match rng.u32(..4) {
            0 => rng.usize(..end),
            _ => rng.usize(newest..end),
        };
        (0..size).map(|_| pick()).collect()
    }

    fn states(&self, numbers: &[usize]) -> Vec<State> {
        let states = self.0.lock();
        numbers.iter().map(|&number| states[number]).collect()
    }

    fn raise(&self, numbers: &[usize], to: State) {
        let mut states = self.0.lock();
        for &number in numbers {
            states[number] = to.max(states[number]);
        }
    }

    /// Once every claim is answered: each key sent has an owner, and those keys alone are stored.
    /// Returns how many there are.
    pub fn verify(&self, client: &Client) -> usize {
        let mut owned = Vec::new();
        for (number, state) in self.0.lock().iter().enumerate() {
            match state {
                State::Unsent => {}
                State::Owned => owned.push(key(number)),
                _ => panic!("nobody heard that {} was new", key(number)),
            }
        }
        assert_eq!(client.get("/params").ok()["count"], owned.len());
        let export = client.get("/export").text();
        let mut stored: Vec<_> = export.lines().map(|line| line.trim_matches('"')).collect();
        stored.sort_unstable();
        owned.sort_unstable();
        assert!(stored == owned, "the export is not the keys claimed");
        owned.len()
    }
}

struct Answered {
    token: String,
    numbers: Vec<usize>,
    new: Vec<bool>,
}

pub struct Claims<'a> {
    ledger: &'a Ledger,
    /// A sample of this worker's claims, to send again much later.
    answered: Vec<Answered>,
}

impl<'a> Claims<'a> {
    pub fn new(ledger: &'a Ledger) -> Self {
        let answered = Vec::new();
        Self { ledger, answered }
    }

    fn claim(&mut self, link: &Link, rng: &mut Rng) {
        let (numbers, token) = (self.ledger.pick(rng), link.new_token());
        self.ledger.raise(&numbers, State::Sent);
        let answer = link.post_as(&token, "default", "check-and-add", &body(&numbers));
        let new = answer.flags("new");
        assert_eq!(new.len(), numbers.len());
        let mut states = self.ledger.0.lock();
        for (&number, _) in numbers.iter().zip(&new).filter(|(_, new)| **new) {
            assert!(
                states[number] != State::Owned,
                "{} was new twice",
                key(number)
            );
            states[number] = State::Owned;
        }
        drop(states);
        self.ledger.raise(&numbers, State::Stored);
        if self.answered.len() == 200 {
            self.answered.swap_remove(rng.usize(..200));
        }
        self.answered.push(Answered {
            token,
            numbers,
            new,
        });
    }

    fn replay(&self, link: &Link, rng: &mut Rng) {
        if let Some(old) = rng.choice(&self.answered) {
            let answer = link.post_as(&old.token, "default", "check-and-add", &body(&old.numbers));
            assert_eq!(answer.flags("new"), old.new, "a retry of {}", old.token);
        }
    }

    fn check(&self, link: &Link, rng: &mut Rng, exact: bool) {
        let numbers = self.ledger.pick(rng);
        let (action, field) = match exact {
            true => ("check", "present"),
            false => ("check?confirm=false", "maybe"),
        };
        let before = self.ledger.states(&numbers);
        let found = link.post("default", action, &body(&numbers)).flags(field);
        let after = self.ledger.states(&numbers);
        for (place, &number) in numbers.iter().enumerate() {
            let is_right = match found[place] {
                true => !exact || after[place] != State::Unsent,
                false => before[place] < State::Stored,
            };
            assert!(is_right, "{field} is {} for {}", found[place], key(number));
        }
    }
}

impl Activity for Claims<'_> {
    fn act(&mut self, link: &Link, rng: &mut Rng) {
        match rng.u32(..10) {
            0 => self.replay(link, rng),
            1 => self.check(link, rng, true),
            2 => self.check(link, rng, false),
            _ => self.claim(link, rng),
        }
    }
}
