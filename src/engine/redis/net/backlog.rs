//! The calls that wait for one primary, and which of them make up its next round.
//!
//! A round ends only when all of its calls have, so a large batch must not fill it. A *sender* is one
//! request or background job. A small sender, whose calls weigh at most `SHARE`, sends them all in
//! one round. Large senders take turns: each round has one share for one of them.

use std::collections::{HashMap, VecDeque};
use std::hash::Hash;

/// The weight that one sender may add to a round: about 2,000 URLs.
const SHARE: usize = 384 << 10;

/// A round takes no further sender once it has this weight, so that it ends in good time.
const ROUND: usize = 8 * SHARE;

/// An argument costs the store about as much work as this many bytes.
const ARGUMENT_WEIGHT: usize = 100;

/// An estimate of the store's work for a call, in bytes.
pub fn weight(arguments: usize, bytes: usize) -> usize {
    ARGUMENT_WEIGHT * arguments + bytes
}

pub struct Backlog<Sender, Call> {
    /// The senders that have calls in `waiting`, in the order of their turns.
    senders: VecDeque<Sender>,
    waiting: HashMap<Sender, Waiting<Call>>,
}

/// One sender's calls.
struct Waiting<Call> {
    /// Each call with its weight, oldest first.
    calls: VecDeque<(Call, usize)>,
    /// The sum of the calls' weights.
    weight: usize,
}

impl<Call> Waiting<Call> {
    /// Moves calls to `round` until they fill a share or run out. Returns their weight.
    fn move_share(&mut self, round: &mut Vec<Call>) -> usize {
        let mut moved = 0;
        while moved < SHARE
            && let Some((call, weight)) = self.calls.pop_front()
        {
            round.push(call);
            moved += weight;
        }
        self.weight -= moved;
        moved
    }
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

    /// Takes the calls of the next round. Each sender's calls keep their order.
    pub fn next_round(&mut self) -> Vec<Call> {
        let mut round = Vec::new();
        let mut round_weight = 0;
        let mut large_sender = None;
        let mut passed_over = Vec::new();
        while round_weight < ROUND
            && let Some(sender) = self.senders.pop_front()
        {
            let waiting = self
                .waiting
                .get_mut(&sender)
                .expect("a sender with a turn has calls");
            if waiting.weight > SHARE {
                if large_sender.is_some() {
                    passed_over.push(sender);
                    continue;
                }
                large_sender = Some(sender);
            }
            round_weight += waiting.move_share(&mut round);
            if waiting.calls.is_empty() {
                self.waiting.remove(&sender);
            }
        }

        // The large senders that had no share keep their places, and the one that had goes last.
        for sender in passed_over.into_iter().rev() {
            self.senders.push_front(sender);
        }
        if let Some(sender) = large_sender
            && self.waiting.contains_key(&sender)
        {
            self.senders.push_back(sender);
        }
        debug_assert_eq!(
            self.senders.len(),
            self.waiting.len(),
            "every sender that has calls has one turn"
        );
        round
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn send(backlog: &mut Backlog<char, char>, sender: char, calls: usize) {
        for _ in 0..calls {
            backlog.push(sender, sender, SHARE / 2);
        }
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
        let mut rng = fastrand::Rng::with_seed(1);
        let mut backlog = Backlog::new();
        let mut sent = [0; 40];
        let mut received = [0; 40];
        for step in 0.. {
            let new_calls = if step < 200 { rng.usize(..60) } else { 0 };
            for _ in 0..new_calls {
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
