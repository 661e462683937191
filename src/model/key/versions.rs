//! The versions that a request sends with its keys, with no allocation for each.

use std::ops::Range;

use xxhash_rust::xxh3::Xxh3Default;

pub const MAX_VERSION_BYTES: usize = 256;

/// A version, or none, for each position.
#[derive(Debug, Clone, Default)]
pub struct Versions {
    /// The versions, end to end. One that `repeat` gives to every position is here once.
    text: String,
    /// By position, where each version is in `text`.
    spans: Vec<Option<Range<usize>>>,
}

impl Versions {
    pub fn push(&mut self, version: Option<&str>) {
        let Some(version) = version else {
            self.spans.push(None);
            return;
        };
        let start = self.text.len();
        self.text.push_str(version);
        self.spans.push(Some(start..self.text.len()));
    }

    /// One version for every position.
    pub fn repeat(version: Option<&str>, positions: usize) -> Self {
        let mut versions = Self::from_iter([version]);
        versions.spans.resize(positions, versions.spans[0].clone());
        versions
    }

    pub fn positions(&self) -> usize {
        self.spans.len()
    }

    #[inline]
    pub fn get(&self, position: usize) -> Option<&str> {
        let span = self.spans.get(position)?.clone()?;
        Some(&self.text[span])
    }

    /// A hash of all the versions. It goes into retry ids, which are stored, so it must never
    /// change.
    pub fn digest(&self) -> u64 {
        let mut hasher = Xxh3Default::new();
        hasher.update(self.text.as_bytes());
        for span in &self.spans {
            let end = span.as_ref().map_or(u64::MAX, |span| span.end as u64);
            hasher.update(&end.to_le_bytes());
        }
        hasher.digest()
    }
}

impl<'a> FromIterator<Option<&'a str>> for Versions {
    fn from_iter<I: IntoIterator<Item = Option<&'a str>>>(all: I) -> Self {
        let mut versions = Self::default();
        for version in all {
            versions.push(version);
        }
        versions
    }
}
