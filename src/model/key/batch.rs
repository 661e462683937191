//! A request's keys: validated, put in their stored form, hashed once and deduplicated, with no
//! allocation for each key.

use std::borrow::Cow;

use hashbrown::HashTable;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{KeyKind, KeyRules, MAX_KEY_BYTES, Versions, integer};

/// A key that was left out of its batch.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "client", derive(utoipa::ToSchema))]
pub struct Rejected {
    /// Its position in the request.
    pub index: usize,
    #[cfg_attr(feature = "client", schema(value_type = String))]
    pub detail: Cow<'static, str>,
}

/// A valid key at one position of its request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Occurrence {
    /// The key's index in the batch.
    pub index: usize,
    /// Whether no earlier position has the same key.
    pub is_first: bool,
}

/// Stands in for the index at a position whose key was rejected.
const REJECTED: u32 = u32::MAX;

/// The distinct valid keys of a request, in order of first appearance. An *index* counts those
/// keys, and a *position* counts the request's.
#[derive(Debug, Clone, Default)]
pub struct KeyBatch {
    /// The keys in their stored form, end to end.
    bytes: Vec<u8>,
    /// By index, where each key ends in `bytes`.
    ends: Vec<usize>,
    /// By index.
    hashes: Vec<u64>,
    /// For each position, the key's index or `REJECTED`.
    indexes: Vec<u32>,
    rejected: Vec<Rejected>,
    /// Sorted by index. Only a key that was first sent in another form has one.
    spellings: Vec<Spelling>,
    /// Goes into retry ids, which are stored, so the way it is computed must never change.
    digest: u64,
    /// The versions by position, if the request has any.
    versions: Option<Versions>,
    /// For each key, the first of its positions that has a version.
    version_positions: Vec<Option<u32>>,
}

/// How a URL was first sent.
#[derive(Debug, Clone)]
struct Spelling {
    index: u32,
    sent: Box<[u8]>,
}

impl KeyBatch {
    /// A batch of keys as sent, under the highest length limit.
    pub fn of<K: AsRef<[u8]>>(rules: &KeyRules, keys: impl IntoIterator<Item = K>) -> Self {
        let keys = keys.into_iter();
        let mut builder = BatchBuilder::new(rules, MAX_KEY_BYTES, keys.size_hint().0, 0);
        for key in keys {
            builder.push(key.as_ref());
        }
        builder.finish()
    }

    /// A batch of keys that are already in their stored form.
    pub fn of_stored(rules: &KeyRules, keys: impl Iterator<Item: AsRef<[u8]>>) -> Self {
        let mut builder = BatchBuilder::new(rules, MAX_KEY_BYTES, keys.size_hint().0, 0);
        for key in keys {
            builder.push_stored(key.as_ref());
        }
        builder.finish()
    }

    /// The number of distinct valid keys.
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    /// The number of keys sent, with repeats and rejected ones.
    pub fn positions(&self) -> usize {
        self.indexes.len()
    }

    /// A key's stored form.
    #[inline]
    pub fn key(&self, index: usize) -> &[u8] {
        let start = if index == 0 { 0 } else { self.ends[index - 1] };
        &self.bytes[start..self.ends[index]]
    }

    pub fn hashes(&self) -> &[u64] {
        &self.hashes
    }

    /// How a URL was first sent, if that differs from its stored form.
    pub fn spelling(&self, index: usize) -> Option<&[u8]> {
        let at = self
            .spellings
            .binary_search_by_key(&index, |spelling| spelling.index as usize)
            .ok()?;
        Some(&self.spellings[at].sent)
    }

    /// Adds a version, or none, for each position.
    pub fn set_versions(&mut self, versions: Versions) {
        self.version_positions = vec![None; self.len()];
        for (position, &index) in self.indexes.iter().enumerate() {
            if index != REJECTED && versions.get(position).is_some() {
                self.version_positions[index as usize].get_or_insert(position as u32);
            }
        }
        self.versions = Some(versions);
    }

    pub fn versions(&self) -> Option<&Versions> {
        self.versions.as_ref()
    }

    /// The version with which a key is claimed.
    #[inline]
    pub fn version(&self, index: usize) -> Option<&str> {
        let position = (*self.version_positions.get(index)?)?;
        self.versions.as_ref()?.get(position as usize)
    }

    /// Whether claiming a key would change it, if it is stored with this version.
    #[inline]
    pub fn changes(&self, index: usize, stored: Option<&[u8]>) -> bool {
        let sent = self.version(index);
        sent.is_some_and(|sent| Some(sent.as_bytes()) != stored)
    }

    /// For each valid position, the key's index and the version that the key must have for an
    /// acknowledgement or a failure to count. `None` lets any pass, and `Some(None)` asks for none.
    pub fn expected_versions(&self) -> impl Iterator<Item = (usize, Option<Option<&str>>)> {
        let positions = self.occurrences().enumerate();
        positions.filter_map(|(position, occurrence)| {
            let index = occurrence?.index;
            let expected = self.versions().map(|versions| versions.get(position));
            Some((index, expected))
        })
    }

    /// A claim's answer for each position. A repeated key is new at its first position only, and
    /// gets the default answer at the others.
    pub fn new_at_first_position<T: Default>(
        &self,
        answer: impl Fn(usize) -> T,
    ) -> impl Iterator<Item = Option<T>> {
        self.occurrences().map(move |occurrence| {
            let Occurrence { index, is_first } = occurrence?;
            if is_first {
                Some(answer(index))
            } else {
                Some(T::default())
            }
        })
    }

    pub fn rejected(&self) -> &[Rejected] {
        &self.rejected
    }

    /// A hash of the keys as sent and in order, for a retry id.
    pub fn digest(&self) -> u64 {
        self.digest
    }

    /// The length of all keys in their stored form.
    pub fn key_bytes(&self) -> usize {
        self.bytes.len()
    }

    /// The length of all keys in their stored form, and of their spellings.
    pub fn text_bytes(&self) -> usize {
        self.bytes.len() + self.spelling_bytes()
    }

    /// The length of the versions, with one that several keys share counted for each.
    pub fn version_bytes(&self) -> usize {
        if self.versions.is_none() {
            return 0;
        }
        let versions = (0..self.len()).filter_map(|index| self.version(index));
        versions.map(str::len).sum()
    }

    fn spelling_bytes(&self) -> usize {
        self.spellings
            .iter()
            .map(|spelling| spelling.sent.len())
            .sum()
    }

    /// The key at each position, or `None` where it was rejected.
    pub fn occurrences(&self) -> impl Iterator<Item = Option<Occurrence>> + '_ {
        // Keys are indexed in order of first appearance, so a key that has not appeared yet has
        // the next index.
        let mut next_index = 0;
        self.indexes.iter().map(move |&index| {
            if index == REJECTED {
                return None;
            }
            let is_first = index == next_index;
            if is_first {
                next_index += 1;
            }
            Some(Occurrence {
                index: index as usize,
                is_first,
            })
        })
    }
}

/// Builds a [`KeyBatch`], one position at a time.
pub struct BatchBuilder<'a> {
    rules: &'a KeyRules,
    max_key_bytes: usize,
    /// The index of each key in `batch`, to find repeats.
    seen: HashTable<u32>,
    batch: KeyBatch,
}

impl<'a> BatchBuilder<'a> {
    /// The batch starts with capacity for this many `keys`, of this many `bytes` together.
    pub fn new(rules: &'a KeyRules, max_key_bytes: usize, keys: usize, bytes: usize) -> Self {
        Self {
            rules,
            max_key_bytes: max_key_bytes.min(MAX_KEY_BYTES),
            seen: HashTable::with_capacity(keys),
            batch: KeyBatch {
                bytes: Vec::with_capacity(bytes),
                ends: Vec::with_capacity(keys),
                hashes: Vec::with_capacity(keys),
                indexes: Vec::with_capacity(keys),
                ..KeyBatch::default()
            },
        }
    }

    /// The number of keys pushed or rejected so far.
    pub fn positions(&self) -> usize {
        self.batch.positions()
    }

    /// Adds a key as sent; in an integer set, its decimal digits.
    #[inline]
    pub fn push(&mut self, sent: &[u8]) {
        match self.rules.kind {
            KeyKind::Bytes => self.push_stored(sent),
            KeyKind::Integer => match integer::parse(sent) {
                Ok(number) => self.push_stored(&number.to_be_bytes()),
                Err(why) => self.reject(why),
            },
            KeyKind::Url if sent.len() > self.max_key_bytes => self.reject_long(sent.len()),
            KeyKind::Url => self.push_url(sent),
        }
    }

    /// Adds a key that is already in its stored form.
    #[inline]
    pub fn push_stored(&mut self, stored: &[u8]) {
        if stored.is_empty() {
            return self.reject("the key is empty");
        }
        if stored.len() > self.max_key_bytes && self.rules.kind != KeyKind::Integer {
            return self.reject_long(stored.len());
        }

        let hash = self.rules.hash(stored);
        self.add_to_digest(hash);

        // A repeat finds the index of its key, and any other key gets the next one.
        let batch = &mut self.batch;
        let is_same_key =
            |&i: &u32| batch.hashes[i as usize] == hash && batch.key(i as usize) == stored;
        let hash_of = |&i: &u32| batch.hashes[i as usize];
        let entry = self.seen.entry(hash, is_same_key, hash_of);
        let index = *entry.or_insert(batch.len() as u32).get();
        if index as usize == batch.len() {
            batch.bytes.extend_from_slice(stored);
            batch.ends.push(batch.bytes.len());
            batch.hashes.push(hash);
        }
        batch.indexes.push(index);
    }

    /// Takes up a position with a key that cannot be used.
    pub fn reject(&mut self, detail: impl Into<Cow<'static, str>>) {
        self.batch.rejected.push(Rejected {
            index: self.positions(),
            detail: detail.into(),
        });
        self.batch.indexes.push(REJECTED);
        self.add_to_digest(0);
    }

    pub fn finish(self) -> KeyBatch {
        self.batch
    }

    fn push_url(&mut self, sent: &[u8]) {
        let stored = &*self.rules.stored_form(sent);
        let next_index = self.batch.len();
        self.push_stored(stored);
        if stored != sent {
            self.add_to_digest(xxh3_64_with_seed(sent, self.rules.seed));
            let is_first_occurrence = self.batch.len() > next_index;
            if is_first_occurrence {
                self.batch.spellings.push(Spelling {
                    index: next_index as u32,
                    sent: sent.into(),
                });
            }
        }
    }

    #[cold]
    fn reject_long(&mut self, length: usize) {
        let limit = self.max_key_bytes;
        self.reject(format!(
            "the key is too long: {length} bytes, and the limit is {limit}"
        ));
    }

    #[inline]
    fn add_to_digest(&mut self, hash: u64) {
        self.batch.digest = integer::mix(self.batch.digest.wrapping_add(1), hash);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rules(kind: KeyKind) -> KeyRules {
        KeyRules {
            kind,
            ..KeyRules::default()
        }
    }

    #[test]
    fn repeats_share_an_index_and_bad_keys_keep_their_position() {
        let batch = KeyBatch::of(&rules(KeyKind::Bytes), ["a", "", "b", "a"]);
        let occurrences: Vec<_> = batch.occurrences().collect();
        let key = |index, is_first| Some(Occurrence { index, is_first });
        assert_eq!(
            occurrences,
            [key(0, true), None, key(1, true), key(0, false)]
        );
        assert_eq!(batch.rejected()[0].index, 1);
        assert_eq!(batch.key(1), b"b");
    }

    #[test]
    fn a_url_keeps_its_first_spelling() {
        let sent = [
            "http://a.example/",
            "HTTP://b.example#x",
            "http://b.example/#y",
        ];
        let batch = KeyBatch::of(&rules(KeyKind::Url), sent);
        assert_eq!((batch.len(), batch.key(1)), (2, &b"http://b.example/"[..]));
        assert_eq!(batch.spelling(0), None);
        assert_eq!(batch.spelling(1), Some(sent[1].as_bytes()));
    }

    #[test]
    fn the_digest_follows_order_and_repeats() {
        let digest = |keys: &[&str]| KeyBatch::of(&rules(KeyKind::Bytes), keys).digest();
        assert_eq!(digest(&["a", "b"]), digest(&["a", "b"]));
        assert_ne!(digest(&["a", "b"]), digest(&["b", "a"]));
        assert_ne!(digest(&["a"]), digest(&["a", "a"]));
        assert_ne!(digest(&["a"]), digest(&["", "a"]));
    }
}
