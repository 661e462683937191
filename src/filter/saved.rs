//! A filter as a stream of bytes: a header and a body, each followed by its checksum. The format is
//! in docs/format.md. Nothing that is read is trusted, even under a good checksum.

use std::io::{self, Read, Write};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use xxhash_rust::xxh3::Xxh3;

use super::generation::Generation;
use super::kind::{Layer, read_word};
use super::layered::MAX_LAYERS;
use crate::Error;
use crate::model::sizing::{FilterKind, FilterSpec, Layout, MAX_CAPACITY, Sizing};

const MAGIC: u64 = u64::from_le_bytes(*b"FSFILTER");
const VERSION: u64 = 1;

pub(super) const OVER_BUDGET: &str = "it does not fit in the memory for filters";
const SENSELESS: &str = "its parameters make no sense";

/// What ties a saved filter to one set at one moment.
#[derive(Clone, Copy)]
pub(super) struct SavedIdentity {
    pub nonce: u64,
    pub seed: u64,
    pub spec: FilterSpec,
}

impl SavedIdentity {
    /// The header's first words, each with what it means if it differs.
    fn words(self) -> [(u64, &'static str); 8] {
        const RESIZED: &str = "the set's filter settings have changed";
        let kind = match self.spec.kind {
            FilterKind::Bloom => 0,
            FilterKind::Counting => 1,
            FilterKind::Cuckoo => 2,
            FilterKind::Bitmap => 3,
        };
        [
            (MAGIC, "it is another kind of file"),
            (VERSION, "it has another version of the format"),
            (self.nonce, "it is not the one that was saved last"),
            (self.seed, "it belongs to another set"),
            (kind, RESIZED),
            (self.spec.capacity.unwrap_or(0), RESIZED),
            (self.spec.fpr.map_or(0, f64::to_bits), RESIZED),
            (self.spec.memory.unwrap_or(0), RESIZED),
        ]
    }
}

/// A header that has been read and found sound.
pub(super) struct Header {
    pub layers: Vec<Layer>,
    /// The hash of the header's bytes, from which the body's checksum carries on.
    hasher: Box<Xxh3>,
}

/// Hashes the bytes that pass through it.
struct Checksummed<'a, S> {
    stream: S,
    hasher: &'a mut Xxh3,
    bytes_read: &'a AtomicU64,
}

impl<S: Write> Write for Checksummed<'_, S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.stream.write(bytes)?;
        self.hasher.update(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.stream.flush()
    }
}

impl<S: Read> Read for Checksummed<'_, S> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let read = self.stream.read(bytes)?;
        self.hasher.update(&bytes[..read]);
        self.bytes_read.fetch_add(read as u64, Relaxed);
        Ok(read)
    }
}

impl<S: Write> Checksummed<'_, S> {
    fn write_checksum(&mut self) -> io::Result<()> {
        self.write_all(&self.hasher.digest().to_le_bytes())
    }
}

impl<S: Read> Checksummed<'_, S> {
    fn verify_checksum(&mut self) -> io::Result<()> {
        let expected = self.hasher.digest();
        require(read_word(self)? == expected, "its checksum does not match")
    }
}

pub(super) fn save(
    identity: SavedIdentity,
    generation: &Generation,
    to: &mut dyn Write,
) -> io::Result<()> {
    let layers = generation.filter.layers();
    assert!(
        (1..=MAX_LAYERS).contains(&layers.len()),
        "a saved filter has as many layers as `Header::read` accepts"
    );
    let mut words = Vec::from(identity.words().map(|(word, _)| word));
    words.push(layers.len() as u64);
    for Layer { layout, keys } in &layers {
        words.extend([
            layout.capacity,
            layout.bytes,
            layout.shards.into(),
            layout.k.into(),
            *keys,
        ]);
    }
    let header: Vec<u8> = words.into_iter().flat_map(u64::to_le_bytes).collect();

    let mut to = Checksummed {
        stream: to,
        hasher: &mut Xxh3::new(),
        bytes_read: &AtomicU64::new(0),
    };
    to.write_all(&header)?;
    to.write_checksum()?;
    generation.filter.save(&layers, &mut to)?;
    // Without its last checksum, a filter that has lost a key can never be loaded.
    let intact = !generation.filter.has_overflowed();
    require(intact, "the filter overflowed while it was being saved")?;
    to.write_checksum()
}

impl Header {
    pub fn read(identity: SavedIdentity, sizing: &Sizing, from: &mut dyn Read) -> io::Result<Self> {
        let mut hasher = Box::new(Xxh3::new());
        let from = &mut Checksummed {
            stream: from,
            hasher: &mut hasher,
            bytes_read: &AtomicU64::new(0),
        };
        for (expected, otherwise) in identity.words() {
            require(read_word(from)? == expected, otherwise)?;
        }

        let kind = sizing.layout.kind;
        let most_layers = if kind == FilterKind::Bloom {
            MAX_LAYERS
        } else {
            1
        };
        let count = read_word(from)?;
        require((1..=most_layers as u64).contains(&count), SENSELESS)?;
        let mut layers = Vec::new();
        for _ in 0..count {
            layers.push(read_layer(kind, from)?);
        }
        from.verify_checksum()?;

        let header = Self { layers, hasher };
        require(header.table_bytes() <= sizing.limit, SENSELESS)?;
        Ok(header)
    }

    /// The memory of all layers. It is 0 for a bitmap, which takes its memory as it fills.
    pub fn table_bytes(&self) -> u64 {
        self.layers.iter().map(|layer| layer.layout.bytes).sum()
    }

    /// Merges the body into a filter that was built with this header's layers.
    pub fn read_body(mut self, generation: &Generation, from: &mut dyn Read) -> io::Result<()> {
        let from = &mut Checksummed {
            stream: from,
            hasher: &mut self.hasher,
            bytes_read: &generation.work_done,
        };
        generation.filter.merge(&self.layers, from)?;
        from.verify_checksum()?;
        require(!generation.filter.has_overflowed(), OVER_BUDGET)
    }
}

fn read_layer(kind: FilterKind, from: &mut dyn Read) -> io::Result<Layer> {
    // A number that does not fit its field becomes one that `is_sound` refuses.
    let layout = Layout {
        kind,
        capacity: read_word(from)?,
        bytes: read_word(from)?,
        shards: read_word(from)?.try_into().unwrap_or(u32::MAX),
        k: read_word(from)?.try_into().unwrap_or(u32::MAX),
    };
    let keys = read_word(from)?;
    require(layout.is_sound() && keys <= MAX_CAPACITY, SENSELESS)?;
    Ok(Layer { layout, keys })
}

pub(super) fn unusable(why: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("the saved filter cannot be used: {why}"))
}

fn require(holds: bool, otherwise: &'static str) -> io::Result<()> {
    if holds {
        Ok(())
    } else {
        Err(io::Error::other(otherwise))
    }
}
