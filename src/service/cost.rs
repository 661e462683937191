//! The memory that a request with keys expands to.

use super::request::{Extras, KeysRequest, Limits};
use super::roles::Operation;
use crate::engine::{MAX_WORK_BYTES, STEP_BYTES, STEP_ROWS};
use crate::model::{KeyKind, MAX_VERSION_BYTES};

/// What a key costs beside its bytes: its slots in the batch and the engine, and its answer, which
/// at worst is a rejection.
const BYTES_PER_KEY: usize = 256;

/// The part of that which is not in a commit.
const SLOT_BYTES: usize = 96;

/// What a write to the store has beside its key, payload and version.
const WRITE_BYTES: usize = 48;

/// A key's stored entry and its JSON, in a lookup or a list.
pub const ENTRY_BYTES: usize = 384;

/// Each byte of a source is in the source, the batch and the write to the store.
pub const COPIES: usize = 3;

/// A step of a removal by prefix: its keys, its commit and the memtable's copy.
pub const REMOVAL_BYTES: usize = COPIES * STEP_BYTES + STEP_ROWS * BYTES_PER_KEY;

/// The least that any request is charged, from its bytes and the most keys that it can have.
pub fn of_reading(kind: KeyKind, (bytes, keys): (usize, usize)) -> usize {
    // Escaping can triple a URL, and its spelling is kept too.
    let copies = if kind == KeyKind::Url { 4 } else { COPIES };
    copies * bytes + BYTES_PER_KEY * keys
}

/// A step that moves unfinished keys with their payloads, and its commit.
pub fn of_moving(limits: &Limits, keys: usize) -> usize {
    let entry = limits.largest_entry();
    2 * keys.saturating_mul(entry).min(STEP_BYTES + entry)
}

/// Before the request is read. Few requests cost more, since those may have to be read twice.
pub fn estimate(
    operation: Operation,
    kind: KeyKind,
    limits: &Limits,
    size @ (bytes, keys): (usize, usize),
    extras: Extras,
) -> usize {
    let guess = Amounts {
        positions: keys,
        keys,
        key_bytes: if kind == KeyKind::Integer {
            8 * keys
        } else {
            bytes
        },
        sent_bytes: match kind {
            KeyKind::Bytes => bytes,
            KeyKind::Url => 2 * bytes,
            KeyKind::Integer => bytes + 8 * keys,
        },
        version_bytes: 0,
        extras,
    };
    guess.cost(operation, limits).max(of_reading(kind, size))
}

/// Once it is read. This passes the estimate where a commit holds more than was sent: one version
/// for every key, or URLs that grow as they are escaped.
pub fn of(operation: Operation, limits: &Limits, request: &KeysRequest) -> usize {
    let keys = &request.keys;
    let payloads = request.payloads.iter().flatten().flatten();
    let versions = (0..keys.len()).map(|index| keys.version(index).map_or(0, str::len));
    let amounts = Amounts {
        positions: keys.positions(),
        keys: keys.len(),
        key_bytes: keys.key_bytes(),
        sent_bytes: keys.text_bytes() + payloads.map(|payload| payload.len()).sum::<usize>(),
        version_bytes: keys.versions().map_or(0, |_| versions.sum()),
        extras: Extras {
            is_unfinished: request.queue || request.lease.is_some(),
            has_versions: keys.versions().is_some(),
        },
    };
    amounts.cost(operation, limits)
}

struct Amounts {
    positions: usize,
    keys: usize,
    key_bytes: usize,
    /// The keys with their spellings and payloads.
    sent_bytes: usize,
    version_bytes: usize,
    extras: Extras,
}

impl Amounts {
    /// A commit counts twice, as the store copies it into its memtable.
    fn cost(&self, operation: Operation, limits: &Limits) -> usize {
        let writes = self.keys * WRITE_BYTES;
        let rows = self.key_bytes + writes;
        let work = match operation {
            Operation::Claim => {
                let entries = usize::from(self.extras.is_unfinished) * (self.sent_bytes + writes);
                // A key that changes may leave an entry to delete.
                let changes = usize::from(self.extras.has_versions) * (rows + self.version_bytes);
                2 * (rows + entries + changes)
            }
            // A step reads each row with whatever version it has, writes it, and deletes its entry.
            Operation::Ack => {
                let bytes = self.key_bytes.min(STEP_BYTES + limits.max_key_bytes);
                let keys = self.keys.min(STEP_ROWS);
                let read = bytes + keys * MAX_VERSION_BYTES;
                read + 2 * (read + bytes + 2 * keys * WRITE_BYTES)
            }
            Operation::Fail => of_moving(limits, self.keys),
            // It may read a page of the list, whatever its own size.
            Operation::Requeue => MAX_WORK_BYTES + of_moving(limits, usize::MAX),
            Operation::Lookup => {
                let payloads = (self.positions * limits.max_payload_bytes).min(MAX_WORK_BYTES);
                payloads + self.positions * ENTRY_BYTES
            }
            Operation::Remove => 2 * (2 * rows),
            _ => 0,
        };
        self.sent_bytes + self.positions * SLOT_BYTES + work
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::Operation::*;
    use super::*;
    use crate::model::memory::MemoryPlan;
    use crate::model::{KeyBatch, KeyRules};

    const LIMITS: Limits = Limits {
        max_key_bytes: Limits::MAX_KEY_BYTES,
        max_payload_bytes: Limits::MAX_PAYLOAD_BYTES,
        max_keys: Limits::MAX_KEYS,
        overload_timeout: Duration::ZERO,
    };

    #[test]
    fn a_full_batch_fits_in_1_gib_and_is_read_once() {
        let keys = (0..100_000).map(|number| format!("{number:0110}"));
        let request = KeysRequest {
            keys: KeyBatch::of(&KeyRules::default(), keys),
            queue: true,
            ..KeysRequest::default()
        };
        let extras = Extras {
            is_unfinished: true,
            has_versions: false,
        };
        let (size, largest) = (
            (11_300_000, 100_000),
            MemoryPlan::within(1 << 30).requests.largest,
        );
        for kind in [KeyKind::Bytes, KeyKind::Url] {
            assert!(of_reading(kind, size) <= largest);
            for operation in [Claim, Check, Lookup, Remove, Ack, Fail, Requeue] {
                let cost = of(operation, &LIMITS, &request);
                let estimate = estimate(operation, kind, &LIMITS, size, extras);
                assert!(cost <= largest.min(estimate), "{operation:?}: {cost}");
            }
        }
    }
}
