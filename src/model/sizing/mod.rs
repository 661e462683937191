//! Computes a filter's shape from its capacity, rate and memory. Nothing here allocates a filter.

pub mod bitmap;
pub mod bloom;
pub mod cuckoo;
mod layout;

use serde::{Deserialize, Serialize};

pub use layout::{Layout, MAX_SHARDS};

use crate::util::Size;
use crate::{Error, Result};

pub const DEFAULT_CAPACITY: u64 = 10_000_000;
/// What a set other than `default` starts with if it has no size.
pub const SMALL_CAPACITY: u64 = 1000;
pub const DEFAULT_FPR: f64 = 0.01;

pub const MAX_CAPACITY: u64 = 1_000_000_000_000_000;
/// Below this, collisions of the 64-bit hash itself would set the rate of a large set.
pub const MIN_FPR: f64 = 1e-12;
pub const MIN_MEMORY: u64 = 8;
pub const MAX_MEMORY: u64 = 1 << 50;

/// A filter with this rate lets nearly every key through, so it is refused.
const USELESS_FPR: f64 = 0.999;

/// The rate of each Bloom layer, relative to that of the layer before it.
const LAYER_FPR_RATIO: f64 = 0.4;
const MIN_LAYER_CAPACITY: u64 = 64;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "client", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
pub enum FilterKind {
    #[default]
    Bloom,
    Counting,
    Cuckoo,
    Bitmap,
}

/// A filter as asked for. Any two sizes give the third, and defaults fill in for fewer.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct FilterSpec {
    pub kind: FilterKind,
    pub capacity: Option<u64>,
    pub fpr: Option<f64>,
    /// In bytes. It also caps the filter's growth.
    pub memory: Option<u64>,
}

impl FilterSpec {
    /// Whether the spec says how large the filter is. A rate alone does not.
    pub fn is_sized(&self) -> bool {
        self.capacity.is_some() || self.memory.is_some()
    }
}

/// A spec with its gaps filled in.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Sizing {
    pub spec: FilterSpec,
    /// The filter of an empty set.
    pub layout: Layout,
    /// The rate that was asked for, or else the one that `capacity` and `memory` allow.
    pub target_fpr: f64,
    /// The most bytes that the filter may grow to.
    pub limit: u64,
}

impl Sizing {
    /// Fails with `Invalid`, naming the field at fault.
    pub fn of(spec: FilterSpec) -> Result<Self> {
        check_ranges(spec)?;
        let kind = spec.kind;
        let fpr = spec.fpr.unwrap_or(DEFAULT_FPR);
        let capacity = spec.capacity.unwrap_or(DEFAULT_CAPACITY);
        let by_rate = Layout::for_rate(kind, capacity, fpr).ok_or_else(|| {
            invalid("`fpr` is below what a cuckoo filter can reach, 2e-9: raise it, or use bloom")
        })?;

        let sized = |layout, target_fpr, limit| {
            Ok(Self {
                spec,
                layout,
                target_fpr,
                limit,
            })
        };
        if kind == FilterKind::Bitmap {
            return sized(by_rate, 0.0, spec.memory.unwrap_or(bitmap::DEFAULT_LIMIT));
        }
        let Some(memory) = spec.memory else {
            return sized(by_rate, fpr, u64::MAX);
        };

        let too_small =
            |why: String| invalid(format!("`memory` of {} is too small {why}", Size(memory)));
        match (spec.capacity, spec.fpr) {
            (None, _) => match Layout::for_memory(kind, fpr, memory) {
                Some(layout) => sized(layout, fpr, memory),
                None => Err(too_small(format!("for one key at an `fpr` of {fpr}"))),
            },
            (Some(_), None) => match Layout::for_capacity(kind, capacity, memory) {
                Some(layout) if layout.rate(capacity) < USELESS_FPR => {
                    sized(layout, layout.rate(capacity), memory)
                }
                _ => Err(too_small(format!(
                    "for a `capacity` of {capacity}: a rate of 1% takes {}",
                    Size(by_rate.bytes)
                ))),
            },
            (Some(_), Some(_)) if by_rate.bytes <= memory => sized(by_rate, fpr, memory),
            (Some(_), Some(_)) => Err(too_small(format!(
                "for a `capacity` of {capacity} at an `fpr` of {fpr}, which take {} ({} bytes): \
                 raise it, or give exactly two of the three (one alone keeps a set's other two)",
                Size(by_rate.bytes),
                by_rate.bytes
            ))),
        }
    }

    /// The table with the target rate that fills `available` bytes, or the limit.
    pub fn largest_at_target(&self, available: u64) -> Option<Layout> {
        Layout::for_memory(self.layout.kind, self.target_fpr, available.min(self.limit))
    }

    /// The best single table for `keys` within `available` bytes and the limit. Once the set has
    /// `outgrown` its filter or passed its capacity, the table is sized for twice its keys, so that
    /// all rebuilds together read each row about twice.
    pub fn refit(&self, keys: u64, outgrown: bool, available: u64) -> Option<Layout> {
        let kind = self.layout.kind;
        let available = available.min(self.limit);
        let keys = keys.clamp(1, MAX_CAPACITY);

        // The first choice is the table that unlimited memory would allow.
        let must_grow = outgrown || keys > self.layout.capacity;
        let ideal = if must_grow && 2 * keys > self.layout.capacity {
            Layout::for_rate(kind, 2 * keys, self.target_fpr)
        } else {
            Some(self.layout)
        };
        if let Some(layout) = ideal
            && layout.bytes <= available
        {
            return Some(layout);
        }

        // The second keeps the target rate with less spare capacity. Past its capacity a Bloom
        // filter only gets worse, but a cuckoo filter fails, so that needs a margin.
        let least_capacity = match kind {
            FilterKind::Cuckoo => keys + keys / 4,
            _ => keys,
        };
        if let Some(layout) = self.largest_at_target(available)
            && layout.capacity >= least_capacity
        {
            return Some(layout);
        }

        // The last gives up the target rate, and then the margin too.
        Layout::for_capacity(kind, least_capacity, available)
            .or_else(|| Layout::for_capacity(kind, keys, available))
    }

    /// The Bloom layer to add to `layers` full ones that hold `capacity` keys together. It is a
    /// little larger than they are, and its rate is two fifths of the last one's, so the rates sum
    /// to under 1.67 times the target: clear of twice, even where a small layer is unlucky.
    pub fn next_layer(&self, layers: usize, capacity: u64) -> Option<Layout> {
        let fpr = self.target_fpr * LAYER_FPR_RATIO.powf(layers as f64);
        let capacity = (capacity + capacity / 16).max(MIN_LAYER_CAPACITY);
        Layout::for_rate(FilterKind::Bloom, capacity, fpr)
    }
}

impl Default for Sizing {
    fn default() -> Self {
        Self::of(FilterSpec::default()).expect("the default sizes are in range")
    }
}

fn check_ranges(spec: FilterSpec) -> Result<()> {
    if let Some(capacity) = spec.capacity
        && !(1..=MAX_CAPACITY).contains(&capacity)
    {
        return Err(invalid("`capacity` must be from 1 to 1e15 keys"));
    }
    if let Some(fpr) = spec.fpr
        && !(MIN_FPR..1.0).contains(&fpr)
    {
        return Err(invalid("`fpr` must be at least 1e-12 and below 1"));
    }
    if let Some(memory) = spec.memory
        && !(MIN_MEMORY..=MAX_MEMORY).contains(&memory)
    {
        return Err(invalid("`memory` must be from 8 bytes to 1 PiB"));
    }
    Ok(())
}

fn invalid(why: impl Into<String>) -> Error {
    Error::Invalid(why.into())
}
