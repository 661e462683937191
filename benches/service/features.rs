//! The `features` mode: each feature through each interface, for one caller, at two sizes.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use firstseen::{Client, Set, SetChange, Store};
use futures_util::TryStreamExt;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::options::{Features, Options};
use crate::report::print_table;
use crate::server::Server;
use crate::session::BATCH;
use crate::system::System;
use crate::{Result, machine};

/// Each feature's name, with its microseconds per key.
type Timings = Vec<(String, f64)>;

/// A kind of key: its name, the larger count, and the key for a number.
type Shape<'a> = (&'a str, u32, &'a dyn Fn(usize) -> String);

pub fn run(options: &Options, features: &Features) -> Result<Value> {
    let text = std::fs::read_to_string(&features.urls)?;
    let paths = text.lines().filter_map(|url| url.trim().split_once("://"));
    let paths = Vec::from_iter(BTreeSet::from_iter(paths.map(|(_, rest)| rest)));
    if paths.is_empty() {
        return Err(format!("{} has no URLs", features.urls.display()).into());
    }
    let url = |n: usize| format!("https://h{}.{}", n / paths.len(), paths[n % paths.len()]);
    let noise = |n: usize, len: usize| {
        let mut rng = fastrand::Rng::with_seed(options.seed ^ (n as u64) << 20);
        String::from_iter((0..len).map(|_| rng.digit(16)))
    };
    let shapes: [Shape; 3] = [
        ("URLs", 4_000_000, &url),
        ("digests", 4_000_000, &|n| noise(n, 40)),
        ("2 KiB URLs", 100_000, &|n| {
            format!("{:.1000}?{}", url(n), noise(n, 2048))
                .chars()
                .take(2048)
                .collect()
        }),
    ];
    let runtime = tokio::runtime::Runtime::new()?;
    let (mut head, mut columns) = (vec!["µs per key".to_owned()], Vec::new());
    for (shape, most, key) in shapes {
        for count in [options.scaled(most) / 10, options.scaled(most)] {
            let mut keys = Vec::from_iter((0..count as usize).map(key));
            fastrand::Rng::with_seed(options.seed).shuffle(&mut keys);
            head.push(format!("{count} {shape}"));
            eprintln!("{count} {shape}");
            let mut timings = runtime.block_on(through_rust(&keys, options))?;
            timings.extend(through_commands(&keys, options)?);
            columns.push(timings);
        }
    }
    let row = |(nth, (name, _)): (usize, &(String, f64))| {
        let cells = columns.iter().map(|column| format!("{:.2}", column[nth].1));
        std::iter::once(name.clone()).chain(cells).collect()
    };
    let names = Vec::from_iter(head.iter().map(String::as_str));
    print_table(&names, columns[0].iter().enumerate().map(row));
    Ok(json!({ "head": head, "columns": columns }))
}

async fn through_rust(keys: &[String], options: &Options) -> Result<Timings> {
    let folder = TempDir::new_in(&options.data)?;
    let store = Store::open(folder.path()).await?;
    let set = store.put_set("keys", SetChange::default()).await?;
    let mut timings = on_set("Library", &set, keys).await?;
    store.close().await?;

    let on_folder = Server::start(System::Firstseen, options)?;
    let on_redis = Server::start_on_store(vec![Server::start(System::Redis, options)?], options)?;
    let fewer = &keys[..keys.len() / 10];
    for (name, server, keys) in [
        ("Client", on_folder, keys),
        ("Client on Redis", on_redis, fewer),
    ] {
        let set = Client::new(&format!("http://{}", server.address))?
            .set("default")
            .await?;
        timings.extend(on_set(name, &set, keys).await?);
    }
    Ok(timings)
}

async fn on_set(interface: &str, set: &Set, keys: &[String]) -> Result<Timings> {
    let (mut timings, mut began) = (Timings::new(), Instant::now());
    let mut lap = |feature: &str, done: usize, wanted: usize| -> Result<()> {
        if done != wanted {
            return Err(format!("{interface}: {feature} gave {done} keys, not {wanted}").into());
        }
        let took = std::mem::replace(&mut began, Instant::now()).elapsed();
        timings.push((format!("{interface}: {feature}"), micros_per(took, wanted)));
        Ok(())
    };
    for (feature, is_new) in [("claim", true), ("claim again", false)] {
        let mut right = 0;
        for batch in keys.chunks(BATCH as usize) {
            let claimed = set.claim(batch).await?;
            right += claimed.iter().filter(|it| it.is_new() == is_new).count();
        }
        lap(feature, right, keys.len())?;
    }
    let exported = set
        .export()
        .await?
        .try_fold(0, async |count, _| Ok(count + 1));
    lap("export", exported.await?, keys.len())?;

    let ((some, rest), mut removed) = (keys.split_at(keys.len() / 4), 0);
    for batch in some.chunks(BATCH as usize) {
        removed += set.remove(batch).await?.count as usize;
    }
    lap("remove", std::mem::take(&mut removed), some.len())?;
    for prefix in "0123456789abcdefh".chars() {
        removed += set.remove_prefix(&prefix.to_string()).await? as usize;
    }
    lap("remove by prefix", removed, rest.len())?;

    let (mut queued, mut acked) = (0, 0);
    for batch in some.chunks(BATCH as usize) {
        queued += set
            .queue(batch)
            .await?
            .iter()
            .filter(|it| it.is_new())
            .count();
    }
    lap("queue", queued, some.len())?;
    let lease = set.lease(Duration::from_secs(60)).await?;
    while let work @ [_, ..] = &lease.reclaim(BATCH as usize).await?[..] {
        acked += set.ack(work).await?.count as usize;
    }
    lap("reclaim and ack", acked, some.len())?;
    lease.release().await?;
    Ok(timings)
}

fn through_commands(keys: &[String], options: &Options) -> Result<Timings> {
    let folder = TempDir::new_in(&options.data)?;
    std::fs::write(folder.path().join("keys"), keys.join("\n") + "\n")?;
    let server = Server::start(System::Firstseen, options)?;
    let url = format!("http://{}", server.address);
    // Each with the lines that it prints for each key.
    let commands = [
        ("dedup keys", 1),
        ("dedup keys --memory 64MiB", 1),
        ("sort -u -S 64M keys", 1),
        ("dedup keys --data-dir seen", 1),
        ("dedup keys --data-dir ./seen", 0),
        ("import keys", 0),
        ("export", 1),
        ("backup saved", 0),
        ("restore saved --data-dir restored", 0),
        ("check keys --seen", 1),
        ("remove keys", 0),
        ("dedup keys --server URL", 1),
    ];
    let mut timings = Timings::new();
    for (line, prints) in commands {
        let is_sort = line.starts_with("sort");
        let mut command = Command::new(if is_sort {
            Path::new("sort")
        } else {
            &options.binary
        });
        let output = folder.path().join("output");
        command
            .args(line.replace("URL", &url).split(' ').skip(is_sort.into()))
            .current_dir(&folder)
            .env("FIRSTSEEN_SERVER", &url)
            .env("LC_ALL", "C")
            .stdout(File::create(&output)?);
        server.settle()?;
        let (began, cpu) = (Instant::now(), machine::activity(std::process::id())?.cpu);
        let ended = command.output()?;
        let (took, cpu) = (
            began.elapsed(),
            machine::activity(std::process::id())?.cpu - cpu,
        );
        let lines = memchr::memchr_iter(b'\n', &std::fs::read(output)?).count();
        if !ended.status.success() || lines != prints * keys.len() {
            let complaint = String::from_utf8_lossy(&ended.stderr);
            return Err(format!("`{line}` printed {lines} lines: {complaint}").into());
        }
        timings.push((format!("`{line}`"), micros_per(took, keys.len())));
        if line.contains("64M") {
            timings.push(("The same, in CPU".into(), micros_per(cpu, keys.len())));
        }
    }
    Ok(timings)
}

fn micros_per(took: Duration, keys: usize) -> f64 {
    took.as_secs_f64() * 1e6 / keys as f64
}
