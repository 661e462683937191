//! The connections that have not begun a request, so that they can make way for new ones.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout_at};

/// How long a client has to begin its request before its connection may be evicted.
const GRACE: Duration = Duration::from_millis(500);

/// With fewer silent connections than this, each has its whole `GRACE`. It is well below the number
/// of connections past the cap, so that a flood reaches it whatever the others do.
const CROWD: usize = 32;

#[derive(Default)]
pub struct SilentConnections {
    list: Mutex<List>,
    added: Notify,
}

#[derive(Default)]
struct List {
    /// Ids ascend, so the first entry has been silent longest.
    entries: BTreeMap<u64, Entry>,
    next_id: u64,
    last_eviction: Option<Instant>,
}

struct Entry {
    since: Instant,
    evict: watch::Sender<()>,
}

/// What the list can offer to a new connection.
enum Oldest {
    None,
    InGraceUntil(Instant),
    Evictable(Entry),
}

impl SilentConnections {
    /// Lists a connection until the `Silence` is dropped.
    pub fn add(self: &Arc<Self>) -> Silence {
        let (evict, evicted) = watch::channel(());
        let mut list = self.list.lock();
        let id = list.next_id;
        list.next_id += 1;
        let since = Instant::now();
        list.entries.insert(id, Entry { since, evict });
        drop(list);

        self.added.notify_one();
        Silence {
            connections: self.clone(),
            id,
            evicted,
        }
    }

    /// Tells the connection that has been silent longest to close, as soon as there is one. Returns
    /// when it has closed, or has found that its request has begun after all.
    pub async fn evict_oldest(&self) {
        loop {
            let oldest = self.list.lock().take_oldest(Instant::now());
            match oldest {
                Oldest::None => self.added.notified().await,
                Oldest::InGraceUntil(end) => {
                    // Another connection may make a crowd, which ends the grace early.
                    let _ = timeout_at(end, self.added.notified()).await;
                }
                Oldest::Evictable(entry) => {
                    entry.evict.send_replace(());
                    return entry.evict.closed().await;
                }
            }
        }
    }
}

impl List {
    /// Removes the oldest entry if it may be evicted.
    fn take_oldest(&mut self, now: Instant) -> Oldest {
        // In a flood, only the first eviction waits. Thousands of silent connections may be in the
        // system's queue, and a probe behind them cannot wait for the grace of each.
        let has_just_evicted = self.last_eviction.is_some_and(|last| now < last + GRACE);
        let is_flood = has_just_evicted && self.entries.len() >= CROWD;

        let Some(oldest) = self.entries.first_entry() else {
            return Oldest::None;
        };
        let end_of_grace = oldest.get().since + GRACE;
        if now < end_of_grace && !is_flood {
            return Oldest::InGraceUntil(end_of_grace);
        }
        self.last_eviction = Some(now);
        Oldest::Evictable(oldest.remove())
    }
}

/// A connection's entry in the list. Dropping it ends `evict_oldest`.
pub struct Silence {
    connections: Arc<SilentConnections>,
    id: u64,
    evicted: watch::Receiver<()>,
}

impl Silence {
    /// Waits until a new connection needs this one's descriptor.
    pub async fn evicted(&mut self) {
        // The sender is dropped only after it has sent.
        let _ = self.evicted.changed().await;
    }
}

impl Drop for Silence {
    fn drop(&mut self) {
        self.connections.list.lock().entries.remove(&self.id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_grace_is_skipped_only_in_a_crowd_and_just_after_an_eviction() {
        let cases = [
            // Connections, their silence, the time since the last eviction, and the result.
            (1, GRACE, None, true),
            (CROWD, GRACE / 2, None, false),
            (CROWD, GRACE / 2, Some(GRACE), false),
            (CROWD, GRACE / 2, Some(GRACE / 2), true),
            (CROWD - 1, GRACE / 2, Some(GRACE / 2), false),
        ];
        for case @ (count, silent_for, since_eviction, expected) in cases {
            let connections = Arc::new(SilentConnections::default());
            let _silences = Vec::from_iter((0..count).map(|_| connections.add()));
            let mut list = connections.list.lock();
            let now = list.entries[&0].since + silent_for;
            list.last_eviction = since_eviction.map(|elapsed| now - elapsed);
            let is_evicted = matches!(list.take_oldest(now), Oldest::Evictable(_));
            assert_eq!(is_evicted, expected, "{case:?}");
        }
    }
}
