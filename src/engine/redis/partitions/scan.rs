//! Reads all of a set's keys, a partition and a page at a time.
//!
//! A key that is there throughout is given exactly once, or the scan fails. On Kvrocks the cursor
//! is the last key, which holds on any node. An `HSCAN` cursor holds only in the process that made
//! it, so the scan fails if the connection changes. It also repeats keys when the hash table shrinks,
//! so the scan remembers recent keys, and fails if the table shrinks by more than they cover.

use std::collections::HashSet;
use std::sync::Arc;

use futures_util::{Stream, stream};
use redis::FromRedisValue;
use xxhash_rust::xxh3::xxh3_128;

use super::handle::Partitions;
use super::mirror::Effect;
use crate::engine::redis::store::client::Consistency::Replicated;
use crate::engine::redis::store::client::{CALL_KEYS, parse};
use crate::engine::redis::store::codec::Described;
use crate::model::KeyState;
use crate::{Error, Result};

/// A hash table that shrinks by a factor of f repeats only keys from about the last f that it gave,
/// so remembering this many keys covers a shrinkage of `MAX_SHRINKAGE`.
const REMEMBERED_KEYS: usize = 1 << 16;
const MAX_SHRINKAGE: u64 = 1 << 10;

/// Pages start with `FIRST_PAGE_KEYS` keys, and grow while they stay under about this size.
const PAGE_BYTES: usize = 2 << 20;
const FIRST_PAGE_KEYS: usize = 32;

/// The cursor that a script returns at the end of a partition.
const END: &[u8] = b"0";

/// The most rows that one `HSCAN` passes in search of a prefix.
const LONGEST_SEARCH: usize = 8 * CALL_KEYS;

/// Which keys a scan gives, and with what.
#[derive(Clone, Copy, PartialEq)]
pub enum ScanForm {
    /// Keys that have a row, expired or not.
    All,
    Live,
    /// Live keys in this state. Only the entries of unfinished keys are scanned.
    InState(KeyState),
    /// Live keys with their rows and entries.
    Described,
}

impl ScanForm {
    /// The form's name in `ops.page` of keys.lua.
    fn name(self) -> &'static str {
        match self {
            Self::All => "all",
            Self::Live => "live",
            Self::InState(KeyState::Unfinished) => "unfinished",
            Self::InState(KeyState::SetAside) => "set_aside",
            Self::Described => "described",
        }
    }

    /// The forms for which the script reads entries, with their payloads, have shorter pages.
    fn most_page_keys(self) -> usize {
        match self {
            Self::All | Self::Live => CALL_KEYS,
            Self::InState(_) => CALL_KEYS / 4,
            Self::Described => CALL_KEYS / 2,
        }
    }
}

/// An item of a page: a [`Described`] key for the form of that name, and otherwise a bare key.
pub trait Scanned: FromRedisValue + Send {
    fn key(&self) -> &[u8];

    fn bytes(&self) -> usize {
        self.key().len()
    }
}

impl Scanned for Vec<u8> {
    fn key(&self) -> &[u8] {
        self
    }
}

impl Scanned for Described {
    fn key(&self) -> &[u8] {
        &self.key
    }

    fn bytes(&self) -> usize {
        self.key.len() + self.row.len() + self.entry.len()
    }
}

pub struct ScanPage<T> {
    pub partition: usize,
    pub items: Vec<T>,
}

pub struct KeyScan {
    partitions: Arc<Partitions>,
    form: ScanForm,
    /// Whether the store keeps keys in order, so that `HSCAN` is not needed.
    ordered: bool,
    /// The cursor at which each partition starts.
    start: Vec<u8>,
    /// The prefix: as an upper bound if the keys are ordered, and otherwise as a glob pattern.
    range: Vec<u8>,
    /// The partition of the next page.
    partition: usize,
    position: ScanPosition,
    /// How many keys the next page asks for.
    page_keys: usize,
}

/// How far the scan of one partition has come.
#[derive(Default)]
struct ScanPosition {
    cursor: Option<Vec<u8>>,
    /// The connection that gave the first page.
    connection_id: Option<u64>,
    /// The largest size that the scanned hash has had.
    most_rows: u64,
    /// The digests of the latest keys. When `newer` is full, it replaces `older`.
    newer: HashSet<u128>,
    older: HashSet<u128>,
}

impl KeyScan {
    /// A scan of the keys that begin with `prefix`, which may be empty.
    pub fn new(partitions: Arc<Partitions>, form: ScanForm, prefix: Vec<u8>) -> Self {
        let ordered = partitions.keyspace.store.router.is_ordered();
        let start = if ordered {
            [b"[", &prefix[..]].concat()
        } else {
            b"0".to_vec()
        };
        let range = if ordered {
            upper_bound(prefix)
        } else {
            glob(&prefix)
        };
        Self {
            partitions,
            form,
            ordered,
            start,
            range,
            partition: 0,
            position: ScanPosition::default(),
            page_keys: FIRST_PAGE_KEYS,
        }
    }

    /// The next page, which may be empty.
    pub async fn next<T: Scanned>(&mut self) -> Result<Option<ScanPage<T>>> {
        let partition = self.partition;
        let keyspace = &self.partitions.keyspace;
        if partition == keyspace.partitions() {
            return Ok(None);
        }

        let cursor = self.position.cursor.as_ref().unwrap_or(&self.start);
        let arguments = (
            self.form.name(),
            self.ordered,
            cursor,
            &self.range,
            self.page_keys,
        );
        let call = keyspace
            .keys_call(partition, "page", Replicated)
            .with(arguments);
        let reply = self.partitions.send(partition, call, Effect::None).await?;
        let (cursor, rows, mut items): (Vec<u8>, u64, Vec<T>) = parse(reply.value)?;
        let is_last = cursor == END;
        self.page_keys = self.next_page_keys(&items, is_last);

        if !self.ordered {
            self.position.check_connection(reply.connection_id)?;
            // The callers that want all rows can bear a repeat, and one of them removes the rows.
            if self.form != ScanForm::All {
                self.position.check_shrinkage(rows)?;
            }
            items.retain(|item| self.position.is_first_sight(item.key()));
        }

        if is_last {
            self.partition += 1;
            self.position = ScanPosition::default();
        } else {
            self.position.cursor = Some(cursor);
        }
        Ok(Some(ScanPage { partition, items }))
    }

    /// How many keys to ask for after this page: what fits in `PAGE_BYTES`, and at most twice as many.
    fn next_page_keys<T: Scanned>(&self, items: &[T], is_last: bool) -> usize {
        let asked = self.page_keys;
        let given = items.len().max(1);
        let bytes: usize = items.iter().map(T::bytes).sum();
        let mut wanted = self
            .form
            .most_page_keys()
            .min(PAGE_BYTES * given / bytes.max(1));
        // `HSCAN` counts the rows that it passes, not those that match. A hash table mixes its keys,
        // so those under a prefix will be as sparse on the next page as on this one.
        if !self.ordered && matches!(self.form, ScanForm::All | ScanForm::Live) && !is_last {
            wanted = LONGEST_SEARCH.min(wanted * asked / given);
        }
        wanted.clamp(1, 2 * asked)
    }

    /// Whether the next page is from this partition.
    pub fn is_in(&self, partition: usize) -> bool {
        self.partition == partition
    }

    pub fn chunks<T: Scanned>(self) -> impl Stream<Item = Result<Vec<T>>> {
        stream::try_unfold(self, async |mut scan| {
            while let Some(page) = scan.next().await? {
                if !page.items.is_empty() {
                    return Ok(Some((page.items, scan)));
                }
            }
            Ok(None)
        })
    }
}

impl ScanPosition {
    fn check_connection(&mut self, connection_id: u64) -> Result<()> {
        let first_id = *self.connection_id.get_or_insert(connection_id);
        if connection_id != first_id {
            return Err(interrupted("a node of the store failed or a slot moved"));
        }
        Ok(())
    }

    fn check_shrinkage(&mut self, rows: u64) -> Result<()> {
        self.most_rows = self.most_rows.max(rows);
        let has_collapsed = rows > 0 && rows < self.most_rows / MAX_SHRINKAGE;
        let may_have_forgotten = !self.older.is_empty();
        if has_collapsed && may_have_forgotten {
            return Err(interrupted("nearly all of the set was removed"));
        }
        Ok(())
    }

    fn is_first_sight(&mut self, key: &[u8]) -> bool {
        if self.newer.len() == REMEMBERED_KEYS {
            self.older = std::mem::take(&mut self.newer);
        }
        let digest = xxh3_128(key);
        !self.older.contains(&digest) && self.newer.insert(digest)
    }
}

fn interrupted(cause: &str) -> Error {
    Error::Unavailable(format!("{cause} while its keys were read: try again"))
}

/// A pattern in which every byte of the prefix stands for itself.
fn glob(prefix: &[u8]) -> Vec<u8> {
    let escaped = prefix.iter().flat_map(|&byte| [b'\\', byte]);
    escaped.chain([b'*']).collect()
}

/// Where the keys with this prefix end, as `HRANGEBYLEX` takes it.
fn upper_bound(mut prefix: Vec<u8>) -> Vec<u8> {
    while let Some(last) = prefix.pop() {
        if last < u8::MAX {
            return [b"(", &prefix[..], &[last + 1]].concat();
        }
    }
    b"+".to_vec()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bound_carries_over_the_highest_byte() {
        assert_eq!(upper_bound(b"ab".to_vec()), b"(ac");
        assert_eq!(upper_bound(b"a\xff\xff".to_vec()), b"(b");
        assert_eq!(upper_bound(b"\xff".to_vec()), b"+");
    }

    #[test]
    fn a_cursor_is_given_up_where_it_could_miss_or_repeat() {
        let mut position = ScanPosition::default();
        position.check_connection(7).unwrap();
        assert!(position.check_connection(8).is_err());

        let keys = 0..3 * REMEMBERED_KEYS as u64 / 2;
        assert!(
            keys.clone()
                .all(|n| position.is_first_sight(&n.to_be_bytes()))
        );
        assert!(
            !keys
                .clone()
                .any(|n| position.is_first_sight(&n.to_be_bytes()))
        );
        position.check_shrinkage(1_000_000).unwrap();
        position.check_shrinkage(10_000).unwrap();
        assert!(position.check_shrinkage(10).is_err());
    }
}
