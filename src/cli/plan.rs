//! `firstseen plan`: what a set will cost, from the sizing code that the server uses.

use std::io::{self, Write};
use std::process::ExitCode;

use serde::Serialize;

use super::console::counted;
use super::{CommandError, Outcome};
use crate::Result;
use crate::model::sizing::{FilterKind, FilterSpec, Layout, Sizing, bitmap, bloom};
use crate::util::{Count, Rate, Size};

/// The embedded store's disk for each byte of key, as for 75-byte URLs: about 50 bytes per key.
const DISK_PER_KEY_BYTE: f64 = 50.0 / 75.0;

/// What a hash set in memory spends on a key beside its bytes: a pointer, a length, the allocator's
/// header and rounding, and the table's free slots.
const HASH_SET_OVERHEAD: u64 = 40;

const NUMBERS_IN_32_BITS: u64 = 1 << 32;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  firstseen plan --capacity 100M --fpr 1%
  firstseen plan --capacity 100M --memory 50MB --json")]
pub struct PlanArgs {
    /// How many keys the set will hold, such as 100M or 1e8
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    capacity: Option<Count>,
    /// The share of absent keys that may cost a store read, such as 0.01 or 1%
    #[arg(long, value_name = "P", allow_hyphen_values = true)]
    fpr: Option<Rate>,
    /// The filter's memory, such as 50MB or 48MiB; it also caps growth
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    memory: Option<Size>,
    /// A key's average length, for the estimates of the hash set and the disk
    #[arg(long, value_name = "BYTES", default_value_t = 75)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    key_bytes: u16,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Plan {
    capacity: u64,
    m: u64,
    k: u32,
    /// The rate really reached at capacity.
    fpr: f64,
    memory_bytes: u64,
    bits_per_key: f64,
    shards: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    target_fpr: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    textbook_m: Option<u64>,
    key_bytes: u16,
    store_disk_bytes: u64,
    alternatives: Alternatives,
    past_capacity: [PastCapacity; 2],
}

/// The memory that the same keys take in other structures; filters are at the same rate.
#[derive(Serialize)]
struct Alternatives {
    hash_set_bytes: u64,
    counting_bytes: Option<u64>,
    /// `null` if a cuckoo filter cannot reach the rate.
    cuckoo_bytes: Option<u64>,
    bitmap_consecutive_bytes: u64,
    /// `null` if there are more keys than numbers below 2^32.
    bitmap_32_bit_bytes: Option<u64>,
}

/// The filter once the set holds several times its capacity.
#[derive(Serialize)]
struct PastCapacity {
    times: u64,
    keys: u64,
    /// The rate of a filter that stays as it is.
    fixed_fpr: f64,
    /// The rate of the filter that the server has grown by then, which `memory` may have capped.
    grown_fpr: f64,
    grown_memory_bytes: u64,
}

pub fn run(args: PlanArgs) -> Outcome {
    let given = [
        args.capacity.is_some(),
        args.fpr.is_some(),
        args.memory.is_some(),
    ];
    if given.into_iter().filter(|&given| given).count() < 2 {
        return Err(CommandError::Usage(
            "give two of --capacity, --fpr and --memory, as in `firstseen plan --capacity 100M \
             --fpr 1%`"
                .into(),
        ));
    }

    let plan = Plan::new(&args)?;
    let out = &mut io::stdout().lock();
    let printed = if args.json {
        plan.print_json(out)
    } else {
        plan.print(out, args.memory.is_some())
    };
    printed.map_err(CommandError::stdout)?;
    Ok(ExitCode::SUCCESS)
}

impl Plan {
    fn new(args: &PlanArgs) -> Result<Self> {
        let sizing = Sizing::of(FilterSpec {
            kind: FilterKind::Bloom,
            capacity: args.capacity.map(|count| count.0),
            fpr: args.fpr.map(|rate| rate.0),
            memory: args.memory.map(|size| size.0),
        })?;
        let layout = sizing.layout;
        let capacity = layout.capacity;
        let bytes_as = |kind| Layout::for_rate(kind, capacity, sizing.target_fpr).map(|l| l.bytes);
        let key_bytes = u64::from(args.key_bytes);
        let disk_bytes = capacity as f64 * key_bytes as f64 * DISK_PER_KEY_BYTE;
        let bitmap_32_bit_bytes = if capacity <= NUMBERS_IN_32_BITS {
            Some(bitmap::bytes(capacity, NUMBERS_IN_32_BITS))
        } else {
            None
        };
        Ok(Self {
            capacity,
            m: layout.m(),
            k: layout.k,
            fpr: layout.rate(capacity),
            memory_bytes: layout.bytes,
            bits_per_key: layout.m() as f64 / capacity as f64,
            shards: layout.shards,
            target_fpr: sizing.spec.fpr,
            textbook_m: sizing.spec.fpr.map(|fpr| bloom::textbook_m(capacity, fpr)),
            key_bytes: args.key_bytes,
            store_disk_bytes: disk_bytes.round() as u64,
            alternatives: Alternatives {
                hash_set_bytes: capacity.saturating_mul(key_bytes + HASH_SET_OVERHEAD),
                counting_bytes: bytes_as(FilterKind::Counting),
                cuckoo_bytes: bytes_as(FilterKind::Cuckoo),
                bitmap_consecutive_bytes: bitmap::bytes(capacity, capacity),
                bitmap_32_bit_bytes,
            },
            past_capacity: [2, 10].map(|times| PastCapacity::new(&sizing, times)),
        })
    }

    fn print_json(&self, out: &mut impl Write) -> io::Result<()> {
        serde_json::to_writer_pretty(&mut *out, self)?;
        writeln!(out)
    }

    /// `capped` says that `--memory` limits the filter's growth.
    fn print(&self, out: &mut impl Write, capped: bool) -> io::Result<()> {
        let textbook = match self.textbook_m {
            Some(m) => format!(" (the textbook formula: {})", commas(m)),
            None => String::new(),
        };
        let memory = Size(self.memory_bytes);
        print_section(
            out,
            "Bloom filter",
            &[
                ("capacity (n)", counted(self.capacity, "key")),
                ("bits (m)", commas(self.m) + &textbook),
                ("hash functions (k)", self.k.to_string()),
                (
                    "memory",
                    format!("{memory}, {:.1} bits per key", self.bits_per_key),
                ),
                ("false-positive rate", percent(self.fpr)),
            ],
        )?;

        let size = |bytes: Option<u64>| match bytes {
            Some(bytes) => Size(bytes).to_string(),
            None => "not possible".into(),
        };
        let about = |bytes| format!("about {} for {}-byte keys", Size(bytes), self.key_bytes);
        let other = &self.alternatives;
        print_section(
            out,
            "\nThe same keys in",
            &[
                ("a hash set in memory", about(other.hash_set_bytes)),
                ("a counting filter", size(other.counting_bytes)),
                ("a cuckoo filter", size(other.cuckoo_bytes)),
                (
                    "a bitmap, consecutive integers",
                    size(Some(other.bitmap_consecutive_bytes)),
                ),
                (
                    "a bitmap, integers below 2^32",
                    size(other.bitmap_32_bit_bytes),
                ),
                ("the store, on disk", about(self.store_disk_bytes)),
            ],
        )?;

        for load in &self.past_capacity {
            let fixed = percent(load.fixed_fpr);
            let outcome = if load.grown_memory_bytes > self.memory_bytes {
                let size = Size(load.grown_memory_bytes);
                let rate = percent(load.grown_fpr);
                format!("grows to {size}, at {rate}")
            } else if capped {
                format!("stays at {memory}, the cap")
            } else {
                format!("stays at {memory}")
            };
            print_section(
                out,
                &format!("\nAt {}x capacity, {} keys", load.times, commas(load.keys)),
                &[
                    ("the rate without growth", fixed),
                    ("the server's filter", outcome),
                ],
            )?;
        }
        writeln!(
            out,
            "\nAnswers are exact at any rate: a false positive costs one store read."
        )
    }
}

impl PastCapacity {
    /// Follows the server, which rebuilds a filter each time that the keys outgrow it.
    fn new(sizing: &Sizing, times: u64) -> Self {
        let keys = sizing.layout.capacity * times;
        let mut grown = sizing.layout;
        while grown.capacity < keys {
            match sizing.refit(grown.capacity, true, u64::MAX) {
                Some(larger) if larger.bytes > grown.bytes => grown = larger,
                _ => break,
            }
        }
        Self {
            times,
            keys,
            fixed_fpr: sizing.layout.rate(keys),
            grown_fpr: grown.rate(keys),
            grown_memory_bytes: grown.bytes,
        }
    }
}

fn print_section(out: &mut impl Write, title: &str, rows: &[(&str, String)]) -> io::Result<()> {
    writeln!(out, "{title}")?;
    for (name, value) in rows {
        writeln!(out, "  {name:<31}{value}")?;
    }
    Ok(())
}

fn commas(number: u64) -> String {
    indicatif::HumanCount(number).to_string()
}

/// A rate as a percentage with three significant digits.
fn percent(rate: f64) -> String {
    let percent = rate * 100.0;
    // The factor gives a value that rounds up, such as 9.996, the magnitude that it is printed with.
    let magnitude = (percent * 1.0005).log10().floor();
    let decimals = (2.0 - magnitude).clamp(0.0, 14.0) as usize;
    format!("{percent:.decimals$}%")
}
