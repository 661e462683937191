//! How much memory a request with keys expands to, in bytes. Admission reserves that much.

use super::request::{Extras, KeysRequest, Limits, Selection, SourceSize};
use super::roles::Operation;
use crate::engine::{MAX_WORK_BYTES, STEP_BYTES, STEP_ROWS};
use crate::model::{KeyKind, MAX_VERSION_BYTES, integer};

/// What a key costs beside its bytes: its slots in the batch and the engine, and its answer, which
/// at worst is a rejection.
const BYTES_PER_KEY: usize = 256;

/// The part of `BYTES_PER_KEY` that is not in a commit.
const SLOT_BYTES: usize = 96;

/// The overhead of one write to the store, beside its key, payload and version.
const WRITE_BYTES: usize = 48;

/// A key's stored entry and its JSON, in a lookup or a list.
pub const ENTRY_BYTES: usize = 384;

/// Each byte of a source is in the source, the batch and the write to the store.
pub const COPIES: usize = 3;

/// Replaces `COPIES` in a URL set: escaping can triple a URL, and its spelling is kept too.
const URL_COPIES: usize = 4;

/// A commit is in memory twice, because the store copies it into its memtable.
const COMMIT_COPIES: usize = 2;

/// A step of a removal by prefix: its keys, its commit and the memtable's copy.
pub const REMOVAL_BYTES: usize = COPIES * STEP_BYTES + STEP_ROWS * BYTES_PER_KEY;

/// The cost of reading a source, which is the least that any request is charged.
pub fn of_reading(kind: KeyKind, size: SourceSize) -> usize {
    let copies = match kind {
        KeyKind::Url => URL_COPIES,
        KeyKind::Bytes | KeyKind::Integer => COPIES,
    };
    copies * size.bytes + BYTES_PER_KEY * size.keys
}

/// The cost of a step that moves unfinished keys with their payloads, and of its commit.
pub fn of_moving(limits: &Limits, keys: usize) -> usize {
    let entry = limits.largest_entry();
    2 * keys.saturating_mul(entry).min(STEP_BYTES + entry)
}

/// The cost of reading one page of the set-aside keys, and of requeueing them.
pub fn of_requeue_step(limits: &Limits) -> usize {
    MAX_WORK_BYTES + of_moving(limits, usize::MAX)
}

/// The memory that a requeue's selection takes.
pub fn of_selection(selection: &Selection) -> usize {
    match selection {
        Selection::All => 0,
        Selection::Reasons(reasons) => {
            let text_bytes: usize = reasons.iter().flatten().map(|reason| reason.len()).sum();
            text_bytes + reasons.len() * SLOT_BYTES
        }
    }
}

/// Guesses the cost of a request that has not been read. The guess is generous, because a request
/// that turns out to cost more may have to be read twice.
pub fn estimate(
    operation: Operation,
    kind: KeyKind,
    limits: &Limits,
    size: SourceSize,
    extras: Extras,
) -> usize {
    let SourceSize { bytes, keys } = size;
    let guess = Amounts {
        positions: keys,
        keys,
        key_bytes: match kind {
            KeyKind::Bytes | KeyKind::Url => bytes,
            KeyKind::Integer => integer::STORED_BYTES * keys,
        },
        sent_bytes: match kind {
            KeyKind::Bytes => bytes,
            // The stored form and the spelling.
            KeyKind::Url => 2 * bytes,
            KeyKind::Integer => bytes + integer::STORED_BYTES * keys,
        },
        version_bytes: 0,
        extras,
    };
    guess.cost(operation, limits).max(of_reading(kind, size))
}

/// The cost of a request that has been read. It exceeds the estimate where a commit holds more than
/// was sent: one version for every key, or URLs that grow as they are escaped.
pub fn of_request(operation: Operation, limits: &Limits, request: &KeysRequest) -> usize {
    let keys = &request.keys;
    let has_versions = keys.versions().is_some();

    let payloads = request.payloads.as_deref().unwrap_or_default();
    let payload_bytes: usize = payloads.iter().flatten().map(|json| json.len()).sum();

    let amounts = Amounts {
        positions: keys.positions(),
        keys: keys.len(),
        key_bytes: keys.key_bytes(),
        sent_bytes: keys.text_bytes() + payload_bytes,
        version_bytes: keys.version_bytes(),
        extras: Extras {
            is_unfinished: request.queue || request.lease.is_some(),
            has_versions,
        },
    };
    amounts.cost(operation, limits)
}

/// The figures of a request that decide its cost, whether guessed or measured.
struct Amounts {
    positions: usize,
    /// The distinct keys.
    keys: usize,
    /// The keys in their stored form.
    key_bytes: usize,
    /// The keys with their spellings and payloads.
    sent_bytes: usize,
    version_bytes: usize,
    extras: Extras,
}

impl Amounts {
    fn cost(&self, operation: Operation, limits: &Limits) -> usize {
        let write_overhead = self.keys * WRITE_BYTES;
        let rows = self.key_bytes + write_overhead;
        let work = match operation {
            Operation::Claim => {
                let mut commit = rows;
                if self.extras.is_unfinished {
                    // Each key also gets an entry in the index of unfinished keys.
                    commit += self.sent_bytes + write_overhead;
                }
                if self.extras.has_versions {
                    // A key that changes may leave an entry to delete.
                    commit += rows + self.version_bytes;
                }
                COMMIT_COPIES * commit
            }
            // A step reads each row with whatever version it has, writes it, and deletes its entry.
            Operation::Ack => {
                let key_bytes = self.key_bytes.min(STEP_BYTES + limits.max_key_bytes);
                let keys = self.keys.min(STEP_ROWS);
                let rows_read = key_bytes + keys * MAX_VERSION_BYTES;
                let commit = rows_read + key_bytes + 2 * keys * WRITE_BYTES;
                rows_read + COMMIT_COPIES * commit
            }
            Operation::Fail | Operation::Requeue => of_moving(limits, self.keys),
            Operation::Lookup => {
                let payloads = (self.positions * limits.max_payload_bytes).min(MAX_WORK_BYTES);
                payloads + self.positions * ENTRY_BYTES
            }
            // Each key may have both a row and an entry to delete.
            Operation::Remove => COMMIT_COPIES * (2 * rows),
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
        let size = SourceSize {
            bytes: 11_300_000,
            keys: 100_000,
        };
        let largest = MemoryPlan::within(1 << 30).requests.largest;
        for kind in [KeyKind::Bytes, KeyKind::Url] {
            assert!(of_reading(kind, size) <= largest);
            for operation in [Claim, Check, Lookup, Remove, Ack, Fail, Requeue] {
                let cost = of_request(operation, &LIMITS, &request);
                let estimate = estimate(operation, kind, &LIMITS, size, extras);
                assert!(cost <= largest.min(estimate), "{operation:?}: {cost}");
            }
        }
    }
}
