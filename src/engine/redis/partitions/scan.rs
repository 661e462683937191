//! Reads all of a set's keys, a partition and a page at a time.
//!
//! A key that is there throughout is given exactly once, or the scan fails. On Kvrocks the cursor
//! is the last key, which holds on any node. An `HSCAN` cursor holds only in the process that made
//! it, and repeats keys when the hash table shrinks, so both are watched for.

use std::collections::HashSet;
use std::sync::Arc;

use futures_util::{Stream, stream};
use redis::FromRedisValue;
use xxhash_rust::xxh3::xxh3_128;

use super::handle::Partitions;
use super::mirror::Effect;
use crate::engine::redis::store::codec::Described;
use crate::engine::redis::store::scripts::Consistency::Replicated;
use crate::engine::redis::store::scripts::{CALL_KEYS, parse};
use crate::model::KeyState;
use crate::{Error, Result};

/// A table that shrinks by a factor of f repeats only keys from about the last f that it gave.
const REMEMBERED_KEYS: usize = 1 << 16;
const MAX_SHRINKAGE: u64 = 1 << 10;

/// Pages start short, and grow while they stay under about this size.
const PAGE_BYTES: usize = 2 << 20;
const FIRST_PAGE: usize = 32;

/// The most rows that one `HSCAN` passes in search of a prefix.
const LONGEST_SEARCH: usize = 8 * CALL_KEYS;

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
        &self.0
    }

    fn bytes(&self) -> usize {
        self.0.len() + self.1.len() + self.2.len()
    }
}

pub struct KeyScan {
    partitions: Arc<Partitions>,
    form: ScanForm,
    ordered: bool,
    start: Vec<u8>,
    range: Vec<u8>,
    partition: usize,
    position: ScanPosition,
    page_keys: usize,
}

/// How far the scan of one partition has come.
#[derive(Default)]
struct ScanPosition {
    cursor: Option<Vec<u8>>,
    connection_id: Option<u64>,
    most_rows: u64,
    newer: HashSet<u128>,
    older: HashSet<u128>,
}

impl KeyScan {
    /// Over the keys that begin with `prefix`, which may be empty.
    pub fn new(partitions: Arc<Partitions>, form: ScanForm, prefix: Vec<u8>) -> Self {
        let ordered = partitions.keyspace.store.router.is_ordered();
        let (start, range) = if ordered {
            ([b"[", &prefix[..]].concat(), upper_bound(prefix))
        } else {
            (b"0".to_vec(), glob(&prefix))
        };
        Self {
            partitions,
            form,
            ordered,
            start,
            range,
            partition: 0,
            position: ScanPosition::default(),
            page_keys: FIRST_PAGE,
        }
    }

    /// The next page, which may be empty, and its partition.
    pub async fn next<T: Scanned>(&mut self) -> Result<Option<(usize, Vec<T>)>> {
        let (partition, keyspace) = (self.partition, &self.partitions.keyspace);
        if partition == keyspace.partitions() {
            return Ok(None);
        }
        let (form, most) = match self.form {
            ScanForm::All => ("all", CALL_KEYS),
            ScanForm::Live => ("live", CALL_KEYS),
            // A script reads the payloads too.
            ScanForm::InState(KeyState::Unfinished) => ("unfinished", CALL_KEYS / 4),
            ScanForm::InState(KeyState::SetAside) => ("set_aside", CALL_KEYS / 4),
            ScanForm::Described => ("described", CALL_KEYS / 2),
        };
        let count = self.page_keys;
        let cursor = self.position.cursor.as_ref().unwrap_or(&self.start);
        let call = keyspace.keys_call(partition, "page", Replicated);
        let call = call.with((form, self.ordered, cursor, &self.range, count));
        let reply = self.partitions.send(partition, call, Effect::None).await?;
        let (cursor, rows, mut page): (Vec<u8>, u64, Vec<T>) = parse(reply.value)?;
        let bytes: usize = page.iter().map(T::bytes).sum();
        let mut wanted = most.min(PAGE_BYTES * page.len().max(1) / bytes.max(1));
        // A hash table mixes its keys, so those under a prefix are as sparse on every page.
        if !self.ordered && matches!(self.form, ScanForm::All | ScanForm::Live) && cursor != b"0" {
            wanted = LONGEST_SEARCH.min(wanted * count / page.len().max(1));
        }
        self.page_keys = wanted.clamp(1, 2 * count);

        if !self.ordered {
            self.position.check_connection(reply.connection_id)?;
            // Whoever wants all rows can bear a repeat, and may be the one who removes them.
            if self.form != ScanForm::All {
                self.position.check_shrinkage(rows)?;
            }
            page.retain(|item| self.position.is_first_sight(item.key()));
        }
        if cursor == b"0" {
            (self.partition, self.position) = (partition + 1, ScanPosition::default());
        } else {
            self.position.cursor = Some(cursor);
        }
        Ok(Some((partition, page)))
    }

    /// Whether the next page is from this partition.
    pub fn is_in(&self, partition: usize) -> bool {
        self.partition == partition
    }

    pub fn chunks<T: Scanned>(self) -> impl Stream<Item = Result<Vec<T>>> {
        stream::try_unfold(self, async |mut scan| {
            while let Some((_, page)) = scan.next().await? {
                if !page.is_empty() {
                    return Ok(Some((page, scan)));
                }
            }
            Ok(None)
        })
    }
}

impl ScanPosition {
    fn check_connection(&mut self, connection_id: u64) -> Result<()> {
        if *self.connection_id.get_or_insert(connection_id) == connection_id {
            Ok(())
        } else {
            Err(interrupted("a node of the store failed or a slot moved"))
        }
    }

    fn check_shrinkage(&mut self, rows: u64) -> Result<()> {
        self.most_rows = self.most_rows.max(rows);
        if rows > 0 && rows < self.most_rows / MAX_SHRINKAGE && !self.older.is_empty() {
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
