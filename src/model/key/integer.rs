//! Integer keys. They are stored as 8 big-endian bytes, and their hash can be undone, so a bitmap
//! filter recovers the number from the same `u64` that every other filter probes with.

/// The length of an integer key in its stored form.
pub const STORED_BYTES: usize = size_of::<u64>();

/// The multipliers of [`mix`].
const FIRST: u64 = 0xbf58_476d_1ce4_e5b9;
const SECOND: u64 = 0x94d0_49bb_1331_11eb;

/// Reads decimal digits, with optional spaces around them. Nothing is ever rounded.
pub fn parse(text: &[u8]) -> Result<u64, &'static str> {
    let digits = text.trim_ascii();
    if digits.is_empty() {
        return Err("the key is empty");
    }
    let mut number = 0u64;
    for byte in digits {
        if !byte.is_ascii_digit() {
            return Err("the key is not an integer: write digits only, with no sign or fraction");
        }
        number = number
            .checked_mul(10)
            .and_then(|tens| tens.checked_add(u64::from(byte - b'0')))
            .ok_or("the key is above 18446744073709551615, the largest integer key")?;
    }
    Ok(number)
}

#[inline]
pub fn from_stored(stored: &[u8]) -> Option<u64> {
    stored.try_into().ok().map(u64::from_be_bytes)
}

/// A seeded bijection with the SplitMix64 finaliser's constants.
#[inline]
pub fn mix(number: u64, seed: u64) -> u64 {
    let x = number ^ seed;
    let x = (x ^ (x >> 30)).wrapping_mul(FIRST);
    let x = (x ^ (x >> 27)).wrapping_mul(SECOND);
    x ^ (x >> 31)
}

/// The inverse of [`mix`].
#[inline]
pub fn unmix(hash: u64, seed: u64) -> u64 {
    let unshift = |x: u64, by: u32| x ^ (x >> by) ^ (x >> (2 * by));
    let x = unshift(hash, 31).wrapping_mul(const { inverse(SECOND) });
    let x = unshift(x, 27).wrapping_mul(const { inverse(FIRST) });
    unshift(x, 30) ^ seed
}

/// The inverse of an odd number modulo 2^64, by Newton's method.
const fn inverse(odd: u64) -> u64 {
    let mut guess = odd;
    while odd.wrapping_mul(guess) != 1 {
        guess = guess.wrapping_mul(2u64.wrapping_sub(odd.wrapping_mul(guess)));
    }
    guess
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unmix_undoes_mix() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            let number = rng.u64(..);
            let seed = rng.u64(..);
            assert_eq!(unmix(mix(number, seed), seed), number);
        }
    }

    #[test]
    fn only_whole_numbers_in_range_parse() {
        assert_eq!(parse(b" 042 "), Ok(42));
        assert_eq!(parse(b"18446744073709551615"), Ok(u64::MAX));
        for text in ["", "-1", "+1", "1.0", "1e3", "18446744073709551616", "4 2"] {
            assert!(parse(text.as_bytes()).is_err(), "{text}");
        }
    }
}
