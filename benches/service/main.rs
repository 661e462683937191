//! Measures the real server over HTTP beside Redis and Kvrocks, and checks every answer.
//!
//! Run `cargo bench --bench service -- --help`. The method is in docs/performance.md.

mod chart;
mod cluster;
mod compare;
mod features;
mod large;
mod links;
mod listing;
mod load;
mod machine;
mod options;
mod overload;
mod plan;
mod protocol;
mod reclaim;
mod report;
mod scale;
mod server;
mod session;
mod shared;
mod system;
mod urls;
mod workload;

use std::process::ExitCode;

use clap::Parser;

use crate::options::{Mode, Options};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> ExitCode {
    // `cargo test --all-targets` runs this program too, but only `cargo bench` passes `--bench`.
    if !std::env::args().any(|arg| arg == "--bench" || arg.starts_with("--binary")) {
        return ExitCode::SUCCESS;
    }
    match run(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> Result<()> {
    std::fs::create_dir_all(&options.data)?;
    std::fs::create_dir_all(&options.out)?;
    let hardware = machine::describe(&options.data)?;
    let (name, results) = match &options.mode {
        None => ("compare", compare::run(options)?),
        Some(Mode::Scale(scale)) => ("scale", scale::run(options, scale)?),
        Some(Mode::Features(features)) => ("features", features::run(options, features)?),
        Some(Mode::Large(large)) => ("large", large::run(options, large)?),
        Some(Mode::Listing(listing)) => ("listing", listing::run(options, listing)?),
        Some(Mode::Overload(overload)) => ("overload", overload::run(options, overload)?),
        Some(Mode::Shared(shared)) => ("shared", shared::run(options, shared)?),
        Some(Mode::Reclaim(reclaim)) => ("reclaim", reclaim::run(options, reclaim)?),
    };
    println!("Hardware: {hardware}.");
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let saved =
        serde_json::json!({ "arguments": arguments, "hardware": hardware, "results": results });
    let path = options.out.join(name).with_extension("json");
    std::fs::write(&path, format!("{saved:#}\n"))?;
    eprintln!("saved {}", path.display());
    Ok(())
}
