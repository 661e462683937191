//! A set's queue of reclaimable keys: how far its scans have come, and what it has handed out.
//!
//! The keys themselves are entries of the lease index, ordered by holder. A reclaim or a refill
//! scans a holder's entries and moves them to another holder, which leaves deletions behind. So
//! that the next scan need not pass all of those, the queue keeps each holder's *head*: a position
//! that none of its entries comes before. A head that is too early costs time, and one that is too
//! late hides keys.
//!
//! A commit may move a head back at any time, through [`Queue::record_turns`]. Only a scan moves
//! one forward, and it needs the [`LockedQueue`]. `work::scan::QueueScan` is that scan.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Mutex as AsyncMutex, MutexGuard, OwnedMutexGuard};

use super::holders::Holders;
use super::receipts::LeaseReceipts;
use crate::Result;
use crate::model::{Holder, LeaseId, MAX_LAPSES};
use crate::util::Millis;

/// The part of an entry's store key that follows the holder: its turn, if the holder has turns, and
/// then the user's key.
pub type Position = Vec<u8>;

/// The position of a scan that has passed all of a holder's entries. It is later than any turn.
pub const END: [u8; 8] = Millis::MAX.to_be_bytes();

/// The queue has a part for each number of lapses.
const PARTS: usize = MAX_LAPSES as usize + 1;

/// Only `lock` and `blocking_lock` wait for a scan that is under way.
pub struct Queue {
    /// Never held during I/O. A caller that also locks the set's `Holders` locks those first.
    heads: Arc<Mutex<Heads>>,
    locked: Arc<AsyncMutex<LockedQueue>>,
}

impl Queue {
    pub(super) fn new() -> Self {
        let heads = Arc::<Mutex<Heads>>::default();
        let locked = LockedQueue {
            heads: heads.clone(),
            receipts: HashMap::new(),
        };
        Self {
            heads,
            locked: Arc::new(AsyncMutex::new(locked)),
        }
    }

    /// Waits until no other reclaim or refill of the set is under way.
    pub async fn lock(&self) -> OwnedMutexGuard<LockedQueue> {
        self.locked.clone().lock_owned().await
    }

    /// Like `lock`, for a thread outside the runtime.
    pub fn blocking_lock(&self) -> MutexGuard<'_, LockedQueue> {
        self.locked.blocking_lock()
    }

    /// Takes in the earliest turn that a commit gave to a key of each holder.
    pub fn record_turns(&self, first_turns: HashMap<Holder, Millis>) {
        if first_turns.is_empty() {
            return;
        }
        let mut heads = self.heads.lock();
        for (holder, turn) in first_turns {
            let head = heads.by_holder.entry(holder).or_default();
            let first_turn = head.first_turn.get_or_insert(turn);
            *first_turn = turn.min(*first_turn);
        }
    }

    /// For each number of lapses, the queued keys that a scan could still reach. Only damage makes
    /// that fewer than all.
    pub fn waiting(&self, holders: &Holders) -> [u64; PARTS] {
        let heads = self.heads.lock();
        std::array::from_fn(|lapses| {
            let part = Holder::Queue(lapses as u8);
            let held = holders.held(part);
            if held > 0 && heads.position(part) == END {
                return 0;
            }
            held
        })
    }

    /// The head of the delayed keys, if the turn of one of them may have come.
    pub fn due_head(&self, holders: &Holders, now: Millis) -> Option<Position> {
        if holders.held(Holder::Delayed) == 0 {
            return None;
        }
        let head = self.heads.lock().position(Holder::Delayed);
        let first_not_due = (now + 1).to_be_bytes();
        if head[..] < first_not_due[..] {
            Some(head)
        } else {
            None
        }
    }
}

/// The part of a queue that belongs to one reclaim or refill at a time.
pub struct LockedQueue {
    heads: Arc<Mutex<Heads>>,
    /// For each lease that has reclaimed and is not yet forgotten.
    receipts: HashMap<LeaseId, LeaseReceipts>,
}

impl LockedQueue {
    /// Puts a cursor at the head of each holder, and then calls `take_snapshot`.
    ///
    /// That order is what keeps a head from passing a key. A key that joins one of the holders is
    /// either in the snapshot, or has its turn recorded after the cursor was placed.
    pub fn open_cursors<S>(
        &mut self,
        holders: impl Iterator<Item = Holder>,
        take_snapshot: impl FnOnce() -> Result<S>,
    ) -> Result<(Cursors<'_>, S)> {
        let mut heads = self.heads.lock();
        let mut cursors = Vec::new();
        for holder in holders {
            let position = heads.begin_scan(holder);
            cursors.push(Cursor { holder, position });
        }
        drop(heads);

        let cursors = Cursors {
            queue: self,
            cursors,
        };
        Ok((cursors, take_snapshot()?))
    }

    /// Makes the next scan of every holder start at its beginning.
    pub fn reset_heads(&mut self) {
        self.heads.lock().by_holder.clear();
    }

    /// A lease's receipts. The first call for a lease gets them from `read_stored`.
    pub fn receipts(
        &mut self,
        lease: LeaseId,
        read_stored: impl FnOnce() -> Result<LeaseReceipts>,
    ) -> Result<&mut LeaseReceipts> {
        Ok(match self.receipts.entry(lease) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unread) => unread.insert(read_stored()?),
        })
    }

    /// Forgets an ended lease that has nothing left in the store.
    pub fn forget_lease(&mut self, lease: LeaseId) {
        self.heads.lock().by_holder.remove(&Holder::Lease(lease));
        self.receipts.remove(&lease);
    }
}

/// Where one scan stands in each of its holders. It borrows the locked queue, so there is no other
/// scan. Dropping it moves no head.
pub struct Cursors<'q> {
    queue: &'q mut LockedQueue,
    cursors: Vec<Cursor>,
}

struct Cursor {
    holder: Holder,
    position: Position,
}

impl Cursors<'_> {
    /// The position in the `nth` of the holders that the cursors were opened for.
    pub fn position_mut(&mut self, nth: usize) -> &mut Position {
        &mut self.cursors[nth].position
    }

    /// Runs `commit`, which must remove the entries that the cursors have passed. Only if it
    /// succeeds do the heads move to the cursors.
    pub fn advance_after<T>(self, commit: impl FnOnce() -> Result<T>) -> Result<T> {
        let committed = commit()?;
        let mut heads = self.queue.heads.lock();
        for Cursor { holder, position } in self.cursors {
            heads.by_holder.entry(holder).or_default().scanned_to = position;
        }
        Ok(committed)
    }
}

#[derive(Default)]
struct Heads {
    by_holder: HashMap<Holder, Head>,
}

/// A holder's head is the earlier of these two.
#[derive(Default)]
struct Head {
    /// Before this position, every entry that the last scan could see is gone.
    scanned_to: Position,
    /// The earliest turn that was given since that scan began.
    first_turn: Option<Millis>,
}

impl Heads {
    fn position(&self, holder: Holder) -> Position {
        let Some(head) = self.by_holder.get(&holder) else {
            return Position::new();
        };
        match head.first_turn.map(Millis::to_be_bytes) {
            Some(turn) if turn[..] < head.scanned_to[..] => turn.to_vec(),
            _ => head.scanned_to.clone(),
        }
    }

    /// Returns a holder's head, and starts afresh to record the turns that the scan may not see.
    fn begin_scan(&mut self, holder: Holder) -> Position {
        let position = self.position(holder);
        let head = Head {
            scanned_to: position.clone(),
            first_turn: None,
        };
        self.by_holder.insert(holder, head);
        position
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;

    const HOLDER: Holder = Holder::Queue(0);

    fn at(turn: Millis) -> Position {
        turn.to_be_bytes().into()
    }

    fn head(queue: &Queue) -> Position {
        queue.heads.lock().position(HOLDER)
    }

    fn scan_to(queue: &Queue, turn: Millis, commit: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut locked = queue.blocking_lock();
        let (mut cursors, ()) = locked.open_cursors([HOLDER].into_iter(), || Ok(()))?;
        *cursors.position_mut(0) = at(turn);
        cursors.advance_after(commit)
    }

    #[test]
    fn a_head_advances_only_with_a_commit() {
        let queue = Queue::new();
        scan_to(&queue, 10, || Ok(())).unwrap();
        assert_eq!(head(&queue), at(10));

        queue.record_turns([(HOLDER, 5)].into());
        scan_to(&queue, 20, || Err(Error::LeaseLapsed)).unwrap_err();
        assert_eq!(head(&queue), at(5));
    }

    #[test]
    fn a_head_does_not_pass_a_key_that_joined_during_the_scan() {
        let queue = Queue::new();
        let join = || {
            queue.record_turns([(HOLDER, 5)].into());
            Ok(())
        };
        scan_to(&queue, 10, join).unwrap();
        assert_eq!(head(&queue), at(5));

        scan_to(&queue, 10, || Ok(())).unwrap();
        assert_eq!(head(&queue), at(10));
    }
}
