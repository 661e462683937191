//! The calls that wait for one primary, and which of them make up its next round.
//!
//! A round ends only when all of its calls have, so a large batch must not fill it. A sender's calls
//! go together if they are few. Senders with many take turns at one share of each round.

use std::collections::{HashMap, VecDeque};
use std::hash::Hash;

/// About 2,000 URLs.
const SHARE: usize = 384 << 10;

/// A round takes no further sender once it has this weight, so that it ends in good time.
const ROUND: usize = 8 * SHARE;

/// An estimate of the store's work for a call, in bytes.
pub fn weight(arguments: usize, bytes: usize) -> usize {
    100 * arguments + bytes
}

pub struct Backlog<Sender, Call> {
    /// In the order of their turns.
    senders: VecDeque<Sender>,
    waiting: HashMap<Sender, Waiting<Call>>,
}

struct Waiting<Call> {
    calls: VecDeque<(Call, usize)>,
    weight: usize,
}

impl<Sender: Copy + Eq + Hash, Call> Backlog<Sender, Call> {
    pub fn new() -> Self {
        Self {
            senders: VecDeque::new(),
            waiting: HashMap::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.senders.is_empty()
    }

    pub fn push(&mut self, sender: Sender, call: Call, weight: usize) {
        let waiting = self.waiting.entry(sender).or_insert_with(|| {
            self.senders.push_back(sender);
            Waiting {
                calls: VecDeque::new(),
                weight: 0,
            }
        });
        waiting.calls.push_back((call, weight));
        waiting.weight += weight;
    }

    /// Each sender's calls keep their order.
    pub fn next_round(&mut self) -> Vec<Call> {
        let (mut round, mut total) = (Vec::new(), 0);
        let (mut sharer, mut passed_over) = (None, Vec::new());
        while total < ROUND
            && let Some(sender) = self.senders.pop_front()
        {
            let waiting = self.waiting.get_mut(&sender).expect("it has a turn");
            if waiting.weight > SHARE && *sharer.get_or_insert(sender) != sender {
                passed_over.push(sender);
                continue;
            }
            let enough = total + SHARE;
            while total < enough
                && let Some((call, weight)) = waiting.calls.pop_front()
            {
                round.push(call);
                (total, waiting.weight) = (total + weight, waiting.weight - weight);
            }
            if waiting.calls.is_empty() {
                self.waiting.remove(&sender);
            }
        }
        for sender in passed_over.into_iter().rev() {
            self.senders.push_front(sender);
        }
        (self.senders).extend(sharer.filter(|sender| self.waiting.contains_key(sender)));
        round
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn send(backlog: &mut Backlog<char, char>, sender: char, calls: usize) {
        (0..calls).for_each(|_| backlog.push(sender, sender, SHARE / 2));
    }

    #[test]
    fn large_senders_take_turns_and_small_ones_go_at_once() {
        let mut backlog = Backlog::new();
        send(&mut backlog, 'A', 5);
        send(&mut backlog, 'B', 100);
        send(&mut backlog, 'x', 1);
        assert_eq!(String::from_iter(backlog.next_round()), "AAx");
        send(&mut backlog, 'y', 2);
        for round in ["BByy", "AA", "BBA", "BB"] {
            assert_eq!(String::from_iter(backlog.next_round()), round);
        }
    }

    #[test]
    fn every_call_goes_once_and_in_its_senders_order() {
        let (mut rng, mut backlog) = (fastrand::Rng::with_seed(1), Backlog::new());
        let (mut sent, mut received) = ([0; 40], [0; 40]);
        for step in 0.. {
            for _ in 0..if step < 200 { rng.usize(..60) } else { 0 } {
                let sender = rng.usize(..sent.len());
                let weight = rng.usize(1..2 * SHARE) >> rng.u8(..8);
                backlog.push(sender, (sender, sent[sender], weight), weight);
                sent[sender] += 1;
            }
            if step >= 200 && backlog.is_empty() {
                break;
            }
            let round = backlog.next_round();
            assert!(round.iter().map(|call| call.2).sum::<usize>() < ROUND + 3 * SHARE);
            for (sender, number, _) in round {
                assert_eq!(number, received[sender]);
                received[sender] += 1;
            }
        }
        assert_eq!(sent, received);
    }
}
