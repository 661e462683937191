//! Made-up URLs, each computed from its number, so that any amount of them takes no memory.

use std::collections::HashSet;

use fastrand::Rng;

/// No workload adds a URL with this number or a higher one.
pub const FIRST_ABSENT: u32 = 3_000_000_000;

const HOSTS: usize = 100_000;
const WORDS: usize = 20_000;
/// Consecutive URLs on one host.
const RUN: u32 = 20;
/// Top-level folders on one host.
const SECTIONS: u64 = 12;

pub struct Urls {
    seed: u64,
    words: Vec<String>,
    hosts: Vec<String>,
}

impl Urls {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let words = distinct(WORDS, || word(&mut rng));
        let hosts = distinct(HOSTS, || {
            let prefix = pick(
                &mut rng,
                &["www.", "www.", "www.", "", "", "blog.", "shop."],
            );
            let suffix = pick(
                &mut rng,
                &["com", "com", "com", "org", "net", "de", "co.uk", "io"],
            );
            let (first, second) = (&words[rng.usize(..WORDS)], &words[rng.usize(..WORDS)]);
            format!("https://{prefix}{first}{second}.{suffix}/")
        });
        Self { seed, words, hosts }
    }

    /// Appends a URL that no other number gives: its last digits are a permutation of `number`.
    /// It is in canonical form, and holds nothing that JSON escapes.
    pub fn write(&self, number: u32, out: &mut String) {
        let mut run = self.rng(1, u64::from(number / RUN));
        let host = skewed(&mut run, HOSTS);
        let mut section = self.rng(2, host as u64 * SECTIONS + run.u64(..SECTIONS));
        let mut page = self.rng(3, u64::from(number));

        out.push_str(&self.hosts[host]);
        self.write_word(&mut section, out);
        out.push('/');
        self.write_word(&mut page, out);
        for _ in 0..page.u8(1..=3) {
            out.push('-');
            self.write_word(&mut page, out);
        }
        let (before, after) = [("-", ".html"), ("/", "/"), ("?id=", ""), ("/p/", "")][host % 4];
        out.push_str(before);
        out.push_str(itoa::Buffer::new().format(permute(number)));
        out.push_str(after);
    }

    fn write_word(&self, rng: &mut Rng, out: &mut String) {
        out.push_str(&self.words[skewed(rng, WORDS)]);
    }

    fn rng(&self, stream: u64, number: u64) -> Rng {
        let bytes = (stream << 56 | number).to_le_bytes();
        Rng::with_seed(xxhash_rust::xxh3::xxh3_64_with_seed(&bytes, self.seed))
    }
}

/// A rank below `count`. The first 1% get a fifth of the draws, and the first eighth get half.
fn skewed(rng: &mut Rng, count: usize) -> usize {
    let even = f64::from(rng.u32(..)) / 2f64.powi(32);
    (even.powi(3) * count as f64) as usize
}

/// Multiplying by an odd number and folding the high half down can each be undone.
fn permute(number: u32) -> u32 {
    let spread = number.wrapping_mul(0x9E37_79B1);
    spread ^ (spread >> 16)
}

fn word(rng: &mut Rng) -> String {
    const ONSETS: &[&str] = &[
        "b", "c", "d", "f", "g", "h", "k", "l", "m", "n", "p", "r", "s", "t", "v", "w", "br", "ch",
        "pl", "st", "tr",
    ];
    const VOWELS: &[&str] = &["a", "a", "e", "e", "i", "i", "o", "o", "u", "ea", "ou"];
    const ENDINGS: &[&str] = &["", "", "n", "r", "s", "t", "l", "ng", "ck", "nd"];
    let mut word = String::new();
    for _ in 0..rng.u8(1..=3) {
        word.push_str(pick(rng, ONSETS));
        word.push_str(pick(rng, VOWELS));
    }
    word + pick(rng, ENDINGS)
}

fn pick(rng: &mut Rng, choices: &[&'static str]) -> &'static str {
    choices[rng.usize(..choices.len())]
}

fn distinct(count: usize, make: impl FnMut() -> String) -> Vec<String> {
    let mut seen = HashSet::new();
    std::iter::repeat_with(make)
        .filter(|text| seen.insert(text.clone()))
        .take(count)
        .collect()
}
