//! Streams random-looking account numbers with repeats, and checks what `dedup` makes of them.
//!
//! ```sh
//! account_numbers make 2B | firstseen dedup --keys integer | account_numbers check 2B
//! ```
//!
//! The check needs no memory and shares no code with `dedup`. The n-th distinct number is the
//! image of n under a permutation, and a repeat is the image of an earlier n, so the one right
//! output is the images of 0, 1, 2 and so on, in that order.

use std::io::{self, BufReader, BufWriter, Read, Write};
use std::process::ExitCode;

use clap::{Parser, ValueEnum};
use firstseen::internals::util::Count;

#[derive(Parser)]
struct Args {
    job: Job,
    /// How many numbers to make; about one in four is a repeat
    count: Count,
    /// Every number is below this
    #[arg(long, default_value = "4294967296")]
    below: Count,
}

#[derive(Clone, ValueEnum)]
enum Job {
    /// Write the numbers to standard output
    Make,
    /// Compare standard input with their first occurrences
    Check,
}

/// For each number, how many distinct ones came before its first occurrence, and whether this is
/// it.
fn ranks(count: u64, below: u64) -> impl Iterator<Item = (u64, bool)> {
    let (mut rng, mut distinct) = (fastrand::Rng::with_seed(1), 0);
    (0..count).map(move |_| {
        if distinct == below || (distinct > 0 && rng.u8(..4) == 0) {
            return (rng.u64(..distinct), false);
        }
        distinct += 1;
        (distinct - 1, true)
    })
}

/// A permutation of `0..below`. Each step can be undone within the next power of two, and a result
/// past the range is stepped on until it is back inside.
fn number(rank: u64, below: u64) -> u64 {
    let bits = (below - 1).max(3).ilog2() + 1;
    let mut x = rank;
    loop {
        for odd in [0xbf58_476d_1ce4_e5b9, 0x94d0_49bb_1331_11eb] {
            x = x.wrapping_add(1).wrapping_mul(odd) & (u64::MAX >> (64 - bits));
            x ^= x >> (bits / 2);
        }
        if x < below {
            return x;
        }
    }
}

fn line(mut number: u64, buffer: &mut [u8; 21]) -> &[u8] {
    let mut start = 20;
    buffer[start] = b'\n';
    loop {
        start -= 1;
        buffer[start] = b'0' + (number % 10) as u8;
        number /= 10;
        if number == 0 {
            return &buffer[start..];
        }
    }
}

fn make(count: u64, below: u64) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    for (rank, _) in ranks(count, below) {
        out.write_all(line(number(rank, below), &mut [0; 21]))?;
    }
    out.flush()
}

fn check(count: u64, below: u64) -> io::Result<()> {
    let mut input = BufReader::with_capacity(1 << 16, io::stdin().lock());
    let (mut lines, mut expected, mut got) = (0u64, [0; 21], [0; 21]);
    for (rank, _) in ranks(count, below).filter(|&(_, first)| first) {
        lines += 1;
        let expected = line(number(rank, below), &mut expected);
        let got = &mut got[..expected.len()];
        if input.read_exact(got).is_err() || got != expected {
            return Err(io::Error::other(format!("line {lines} is wrong")));
        }
    }
    if input.read(&mut got)? > 0 {
        return Err(io::Error::other(format!("more follows line {lines}")));
    }
    println!("exact: the {lines} distinct numbers among {count}, each once and in order");
    Ok(())
}

fn main() -> ExitCode {
    let Args { job, count, below } = Args::parse();
    let outcome = match job {
        Job::Make => make(count.0, below.0),
        Job::Check => check(count.0, below.0),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("account_numbers: {error}");
            ExitCode::FAILURE
        }
    }
}
