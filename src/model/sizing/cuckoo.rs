//! The maths of a cuckoo filter whose buckets hold four fingerprints.

use std::ops::RangeInclusive;

pub const BUCKET_SLOTS: u64 = 4;

/// Shorter fingerprints give a bucket too few partners, and inserts fail early.
pub const FINGERPRINT_BITS: RangeInclusive<u32> = 6..=32;

/// The load at capacity. Inserts begin to fail near 95%; the rest is time for a rebuild.
pub const LOAD: f64 = 0.9;

/// A shard is sized for this many standard deviations above its mean share of the keys.
const DEVIATIONS: f64 = 4.0;

/// The false-positive rate. A lookup compares with two buckets, and a fingerprint is never zero.
pub fn rate(fingerprint_bits: u32, load: f64) -> f64 {
    let match_chance = 1.0 / (f64::from(fingerprint_bits).exp2() - 1.0);
    -(2.0 * BUCKET_SLOTS as f64 * load * (-match_chance).ln_1p()).exp_m1()
}

/// The shortest fingerprint that meets `fpr` at capacity.
pub fn fingerprint_bits(fpr: f64) -> Option<u32> {
    FINGERPRINT_BITS
        .into_iter()
        .find(|&bits| rate(bits, LOAD) <= fpr)
}

/// The 64-bit words of a shard whose mean share is `keys`.
pub fn shard_words(keys: u64, fingerprint_bits: u32) -> u64 {
    let most = keys as f64 + DEVIATIONS * (keys as f64).sqrt();
    let buckets = (most / LOAD / BUCKET_SLOTS as f64) as u64 + 1;
    (buckets * BUCKET_SLOTS * u64::from(fingerprint_bits)).div_ceil(64)
}

pub fn shard_buckets(words: u64, fingerprint_bits: u32) -> u64 {
    words * 64 / (BUCKET_SLOTS * u64::from(fingerprint_bits))
}

/// The inverse of [`shard_words`].
pub fn shard_keys(words: u64, fingerprint_bits: u32) -> u64 {
    let most = (shard_buckets(words, fingerprint_bits) * BUCKET_SLOTS) as f64 * LOAD;
    let half = DEVIATIONS / 2.0;
    ((most + half * half).sqrt() - half).powi(2) as u64
}
