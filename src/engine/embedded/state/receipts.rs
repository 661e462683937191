//! What a lease's reclaims have left. A *receipt* lists the keys that one reclaim got, for its
//! retry.
//!
//! A receipt is *spent* once the lease holds none of its keys. Spent receipts go when the lease's
//! receipts take too much disk, so that is bounded by the keys that the lease holds.

use std::collections::VecDeque;

use crate::engine::RECEIPTS_PER_LEASE;

/// More receipts are looked at than a reclaim adds, so that they can become fewer.
const LOOKS_PER_RECLAIM: usize = 4;

#[derive(Default)]
pub struct LeaseReceipts {
    /// Oldest first.
    stored: VecDeque<Receipt>,
    /// The place of the last receipt that was looked at.
    last_look: usize,
    /// The one key that the lease may hold in isolation.
    pub isolated: Option<Vec<u8>>,
}

#[derive(Clone, Copy)]
pub struct Receipt {
    pub retry_id: u64,
    pub bytes: usize,
}

impl LeaseReceipts {
    /// The retry id of the receipt that the next one replaces, if the lease has all that it may.
    pub fn oldest_if_full(&self) -> Option<u64> {
        if self.stored.len() < RECEIPTS_PER_LEASE {
            return None;
        }
        Some(self.stored.front()?.retry_id)
    }

    /// If the receipts take more than `most_bytes`, the retry ids of a few that may be spent: the
    /// oldest, and each of the others in its turn.
    pub fn next_to_look_at(&mut self, most_bytes: usize) -> Vec<u64> {
        let bytes: usize = self.stored.iter().map(|receipt| receipt.bytes).sum();
        if bytes <= most_bytes {
            return Vec::new();
        }
        let mut retry_ids = vec![self.stored[0].retry_id];
        for _ in 1..LOOKS_PER_RECLAIM.min(self.stored.len()) {
            self.last_look = self.last_look % (self.stored.len() - 1) + 1;
            retry_ids.push(self.stored[self.last_look].retry_id);
        }
        retry_ids
    }

    /// Takes in a receipt that has been committed.
    pub fn push(&mut self, receipt: Receipt) {
        self.stored.push_back(receipt);
    }

    /// Takes in the deletion of these receipts.
    pub fn remove(&mut self, retry_ids: &[u64]) {
        self.stored
            .retain(|receipt| !retry_ids.contains(&receipt.retry_id));
    }
}
