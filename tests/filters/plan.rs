//! `firstseen plan`, run as the real binary.

use std::process::Output;

use firstseen::internals::model::sizing::FilterKind::Bloom;
use serde_json::Value;

use super::kit::{filled, load, spec};
use crate::support::firstseen;

fn run(args: &str) -> Output {
    let args = args.split_whitespace();
    firstseen().arg("plan").args(args).output().unwrap()
}

fn json(args: &str) -> Value {
    let output = run(&format!("{args} --json"));
    assert!(output.status.success(), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

fn per_mille(rate: &Value) -> f64 {
    (rate.as_f64().unwrap() * 1e3).round()
}

#[test]
fn any_two_sizes_give_the_third() {
    let plan = json("--capacity 100M --fpr 1%");
    assert_eq!(plan["textbook_m"], 958_505_838);
    assert_eq!((&plan["m"], &plan["k"]), (&959_295_488.into(), &7.into()));
    assert_eq!(plan["memory_bytes"], 119_911_936);
    assert!((0.0099..=0.01).contains(&plan["fpr"].as_f64().unwrap()));
    assert_eq!(plan["store_disk_bytes"], 5_000_000_000u64);
    assert_eq!(plan, json("--capacity 1e8 --fpr 0.01"));

    let plan = json("--capacity 100_000_000 --memory 50MB");
    assert_eq!((&plan["m"], &plan["k"]), (&400_000_000.into(), &3.into()));
    assert_eq!(per_mille(&plan["fpr"]), 147.0);
    assert_eq!(plan.get("textbook_m"), None);
    assert_eq!(plan["past_capacity"][1]["grown_memory_bytes"], 50_000_000);

    assert_eq!(json("--fpr 1% --memory 50MB")["capacity"], 41_697_267);
}

#[test]
fn it_foretells_what_a_real_filter_does() {
    let plan = json("--capacity 5000 --fpr 1%");
    let filter = filled(spec(Bloom, 5000, 0.01), 0);
    assert_eq!(plan["m"], filter.stats(0).m.unwrap());
    load(&filter, 50_000, 10);
    let tenfold = &plan["past_capacity"][1];
    let foretold = tenfold["grown_memory_bytes"].as_f64().unwrap();
    assert!((filter.stats(50_000).memory_bytes as f64 / foretold - 1.0).abs() < 0.05);
    assert_eq!(per_mille(&tenfold["fixed_fpr"]), 995.0);
}

#[test]
fn the_text_shows_the_sizes_the_alternatives_and_the_overload() {
    let text = String::from_utf8(run("--capacity 100M --fpr 1%").stdout).unwrap();
    for [row, value] in [
        ["bits (m)", "959,295,488"],
        ["memory", "114.4 MiB"],
        ["false-positive rate", "1.00%"],
        ["hash set", "10.7 GiB"],
        ["counting", "457.4 MiB"],
        ["cuckoo", "132.9 MiB"],
        ["consecutive", "12.3 MiB"],
        ["disk", "4.7 GiB"],
        ["without growth", "15.7%"],
        ["server's filter", "228.7 MiB"],
    ] {
        let shown = |line: &str| line.contains(row) && line.contains(value);
        assert!(text.lines().any(shown), "no {row} of {value} in\n{text}");
    }
}

#[test]
fn the_extremes_are_planned_without_overflow() {
    for args in [
        "--capacity 1e15 --fpr 1e-12 --key-bytes 60000",
        "--capacity 1 --fpr 0.999",
        "--capacity 1 --memory 1PiB",
        "--fpr 0.999 --memory 1PiB",
    ] {
        assert!((0.0..1.0).contains(&json(args)["fpr"].as_f64().unwrap()));
        assert!(run(args).status.success());
    }
}

#[test]
fn bad_sizes_are_refused_by_name() {
    for [args, named] in [
        ["", "two of --capacity, --fpr and --memory"],
        ["--capacity 1M", "two of"],
        ["--capacity 0 --fpr 1%", "capacity"],
        ["--capacity 1e18 --fpr 1%", "capacity"],
        ["--capacity 1M --fpr 3", "fpr"],
        ["--capacity 1M --fpr -1", "fpr"],
        ["--capacity 1M --memory 0", "memory"],
        ["--capacity 100M --fpr 1% --memory 50MB", "memory"],
    ] {
        let output = run(args);
        assert!(!output.status.success() && output.stdout.is_empty());
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(message.contains(named), "{args}: {message}");
    }
}
