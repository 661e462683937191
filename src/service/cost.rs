//! The memory that a request with keys expands to.

use super::request::{KeysRequest, Limits};
use super::roles::Operation;
use crate::engine::MAX_WORK_BYTES;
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

/// Before the request is read, from its bytes and the most keys that it can have.
pub fn estimate(
    operation: Operation,
    kind: KeyKind,
    limits: &Limits,
    (bytes, keys): (usize, usize),
) -> usize {
    // Escaping can triple a URL, and its spelling is kept too.
    let copies = if kind == KeyKind::Url {
        2 * COPIES
    } else {
        COPIES
    };
    let from_the_store = match operation {
        Operation::Lookup => {
            (keys * limits.max_payload_bytes).min(MAX_WORK_BYTES) + keys * ENTRY_BYTES
        }
        // It may read a page of the list, whatever its own size.
        Operation::Requeue => MAX_WORK_BYTES,
        _ => 0,
    };
    copies * bytes + BYTES_PER_KEY * keys + from_the_store
}

/// Once it is read. This passes the estimate where a commit holds more than was sent: one version
/// for every key, or a key that is written twice as it is unfinished.
pub fn of(operation: Operation, request: &KeysRequest) -> usize {
    let keys = &request.keys;
    let payloads = request.payloads.iter().flatten().flatten();
    let sent = keys.text_bytes() + payloads.map(|payload| payload.len()).sum::<usize>();
    let rows = keys.key_bytes() + keys.len() * WRITE_BYTES;
    let commit = match operation {
        Operation::Claim => {
            let is_unfinished = request.queue || request.lease.is_some();
            let entries = if is_unfinished {
                sent + keys.len() * WRITE_BYTES
            } else {
                0
            };
            // A key that changes may leave an entry to delete.
            let changes = keys.versions().map_or(0, |_| {
                let versions = (0..keys.len()).filter_map(|index| keys.version(index));
                rows + versions.map(str::len).sum::<usize>()
            });
            rows + entries + changes
        }
        // An acknowledgement writes each row again, with whatever version it has.
        Operation::UseLease => 2 * rows + keys.len() * MAX_VERSION_BYTES,
        Operation::Remove => 2 * rows,
        _ => 0,
    };
    // The store copies a commit into its memtable.
    sent + keys.positions() * SLOT_BYTES + 2 * commit
}
