//! The maths of a Bloom filter with m cells, k hash functions and n keys. A cell is a bit, or a
//! counter in a counting filter.

use std::f64::consts::LN_2;

use super::MIN_FPR;

pub const MAX_K: u32 = 64;

/// The share of cells in use after `n` keys: 1 - e^(-kn/m).
pub fn fill(m: u64, k: u32, n: u64) -> f64 {
    -(-f64::from(k) * n as f64 / m as f64).exp_m1()
}

/// The false-positive rate after `n` keys.
pub fn rate(m: u64, k: u32, n: u64) -> f64 {
    fill(m, k, n).powi(k as i32)
}

/// The textbook's m = -n ln p / (ln 2)^2. It assumes a fractional k, so it misses `fpr` slightly.
pub fn textbook_m(n: u64, fpr: f64) -> u64 {
    (-(n as f64) * fpr.ln() / (LN_2 * LN_2)).ceil() as u64
}

/// The whole k that meets `fpr` in the fewest cells.
pub fn k_for_rate(fpr: f64) -> u32 {
    better_k(-fpr.log2(), |k| cells_per_key(k, fpr))
}

/// The whole k with the lowest rate, or the least that reaches [`MIN_FPR`], since each hash
/// function costs a probe.
pub fn k_for_size(m: u64, n: u64) -> u32 {
    let best = better_k(m as f64 / n as f64 * LN_2, |k| rate(m, k, n));
    (1..best)
        .find(|&k| rate(m, k, n) <= MIN_FPR)
        .unwrap_or(best)
}

/// The least m that meets `fpr` with this k.
pub fn least_m(n: u64, k: u32, fpr: f64) -> u64 {
    (n as f64 * cells_per_key(k, fpr)).ceil() as u64
}

/// The most keys at which the rate is still `fpr`.
pub fn capacity(m: u64, k: u32, fpr: f64) -> u64 {
    (m as f64 / cells_per_key(k, fpr)) as u64
}

/// How many distinct keys leave this share of the cells in use; the inverse of [`fill`].
pub fn keys_at_fill(m: u64, k: u32, fill: f64) -> u64 {
    (-(m as f64) / f64::from(k) * (-fill).ln_1p()) as u64
}

fn cells_per_key(k: u32, fpr: f64) -> f64 {
    let k = f64::from(k);
    -k / (-fpr.powf(1.0 / k)).ln_1p()
}

/// Of the whole numbers on either side of `ideal`, the one that costs less.
fn better_k(ideal: f64, cost: impl Fn(u32) -> f64) -> u32 {
    let below = (ideal as u32).clamp(1, MAX_K - 1);
    let above = below + 1;
    if cost(above) < cost(below) {
        above
    } else {
        below
    }
}
