//! The `listing` mode: counts, exports by prefix and hosts, at two sizes.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use firstseen::{Client, Set};
use futures_util::TryStreamExt;
use serde_json::{Value, json};

use crate::Result;
use crate::options::{Listing, Options};
use crate::report::print_table;
use crate::server::Server;
use crate::session::BATCH;
use crate::system::System;

/// The keys of the one host that is counted and exported.
const SITE_KEYS: u64 = 10_000;
const SITE: &str = "https://site.example/";

const ROWS: [&str; 5] = [
    "Count a prefix of 10,000 keys, ms",
    "Export that prefix, ms",
    "Hosts, million keys per second",
    "p99 of a claim of 30 keys, alone, ms",
    "The same beside hosts, ms",
];

pub fn run(options: &Options, listing: &Listing) -> Result<Value> {
    let runtime = tokio::runtime::Runtime::new()?;
    let (mut head, mut columns) = (vec![String::new()], Vec::new());
    for keys_per_host in [100, 1] {
        for keys in [listing.keys / 10, listing.keys].map(u64::from) {
            let server = match listing.store {
                Some(store) => {
                    Server::start_on_store(vec![Server::start(store, options)?], options)?
                }
                None => Server::start(System::Firstseen, options)?,
            };
            head.push(format!("{keys} keys, {keys_per_host} per host"));
            columns.push(runtime.block_on(measure(&server, keys, keys_per_host, options))?);
        }
    }
    let row = |(nth, name): (usize, &&str)| {
        let cells = columns.iter().map(|column| format!("{:.1}", column[nth]));
        std::iter::once(name.to_string()).chain(cells).collect()
    };
    let names = Vec::from_iter(head.iter().map(String::as_str));
    print_table(&names, ROWS.iter().enumerate().map(row));
    Ok(json!({ "head": head, "rows": ROWS, "columns": columns }))
}

async fn measure(
    server: &Server,
    keys: u64,
    keys_per_host: u64,
    options: &Options,
) -> Result<[f64; 5]> {
    let set = Client::new(&format!("http://{}", server.address))?
        .set("default")
        .await?;
    // An odd factor scatters the numbers, and gives none twice.
    let scattered = |n: u64| (n as u32).wrapping_mul(2_654_435_761);
    let url = |n: u64| match n % (keys / SITE_KEYS).max(1) {
        0 => format!("{SITE}catalogue/item-{n}"),
        _ => {
            let host = scattered(n % (keys / keys_per_host));
            format!(
                "https://www.h{host}.example/news/some-words-of-a-title-{}",
                scattered(n)
            )
        }
    };
    for start in (0..keys).step_by(10 * BATCH as usize) {
        set.add((start..keys.min(start + 10 * u64::from(BATCH))).map(url))
            .await?;
    }
    server.settle()?;

    let count = median(options, async || Ok(set.count(SITE).await?)).await?;
    let export = median(options, async || {
        let keys = set.export_matching(Some(SITE), None).await?;
        Ok(keys.try_fold(0, async |count, _| Ok(count + 1)).await?)
    })
    .await?;
    let largest = async || Ok(set.hosts(20).await?[0].count);
    let hosts = median(options, largest).await?;

    let alone = claims_beside(&set, async || {
        tokio::time::sleep(options.time_limit).await;
        Ok(())
    });
    let alone = alone.await?;
    let beside = claims_beside(&set, async || {
        let began = Instant::now();
        while began.elapsed() < options.time_limit {
            set.hosts(20).await?;
        }
        Ok(())
    });
    let millis = |time: Duration| time.as_secs_f64() * 1e3;
    let rate = keys as f64 / hosts.as_secs_f64() / 1e6;
    Ok([
        millis(count),
        millis(export),
        rate,
        millis(alone),
        millis(beside.await?),
    ])
}

/// Times a call that must find the site's keys.
async fn median(options: &Options, call: impl AsyncFn() -> Result<u64>) -> Result<Duration> {
    let mut times = Vec::new();
    for _ in 0..options.rounds {
        let (began, found) = (Instant::now(), call().await?);
        if found != SITE_KEYS {
            return Err(format!("found {found} keys of the site, not {SITE_KEYS}").into());
        }
        times.push(began.elapsed());
    }
    times.sort();
    Ok(times[times.len() / 2])
}

/// The p99 of one caller's claims, a millisecond apart, for as long as `other` takes.
async fn claims_beside(set: &Set, other: impl AsyncFn() -> Result<()>) -> Result<Duration> {
    let (is_over, mut times) = (AtomicBool::new(false), Vec::new());
    let claiming = async {
        while times.is_empty() || !is_over.load(Relaxed) {
            let keys = Vec::from_iter((0..30).map(|_| fastrand::u64(..).to_string()));
            let began = Instant::now();
            set.claim(keys).await?;
            times.push(began.elapsed());
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        Ok(())
    };
    tokio::try_join!(claiming, async {
        other().await.map(|()| is_over.store(true, Relaxed))
    })?;
    times.sort();
    Ok(times[times.len() * 99 / 100])
}
