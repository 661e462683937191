//! The versions that a request sends with its keys, with no allocation for each.

use xxhash_rust::xxh3::Xxh3Default;

pub const MAX_VERSION_BYTES: usize = 256;

/// A version, or none, for each position.
#[derive(Debug, Clone, Default)]
pub struct Versions {
    text: String,
    /// Where each starts and ends in `text`.
    spans: Vec<Option<(usize, usize)>>,
}

impl Versions {
    pub fn push(&mut self, version: Option<&str>) {
        let start = self.text.len();
        self.text.push_str(version.unwrap_or_default());
        self.spans.push(version.map(|_| (start, self.text.len())));
    }

    /// One version for every position.
    pub fn repeat(version: Option<&str>, positions: usize) -> Self {
        let mut versions = Self::from_iter([version]);
        versions.spans.resize(positions, versions.spans[0]);
        versions
    }

    pub fn positions(&self) -> usize {
        self.spans.len()
    }

    #[inline]
    pub fn get(&self, position: usize) -> Option<&str> {
        let (start, end) = (*self.spans.get(position)?)?;
        Some(&self.text[start..end])
    }

    /// A hash of them all, for a retry id.
    pub fn digest(&self) -> u64 {
        let mut hasher = Xxh3Default::new();
        hasher.update(self.text.as_bytes());
        for span in &self.spans {
            let end = span.map_or(u64::MAX, |(_, end)| end as u64);
            hasher.update(&end.to_le_bytes());
        }
        hasher.digest()
    }

    pub fn memory_bytes(&self) -> usize {
        self.text.capacity() + size_of_val(&self.spans[..])
    }
}

impl<'a> FromIterator<Option<&'a str>> for Versions {
    fn from_iter<I: IntoIterator<Item = Option<&'a str>>>(all: I) -> Self {
        let mut versions = Self::default();
        all.into_iter().for_each(|version| versions.push(version));
        versions
    }
}
