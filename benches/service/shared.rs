//! The `shared` mode: what a firstseen server costs, against claiming keys straight in its store.

use std::time::Duration;

use serde::Serialize;
use serde_json::{Value, json};

use crate::load::Driver;
use crate::options::{Options, Shared};
use crate::plan::{Mix, Plan};
use crate::protocol::{Keys, Verb};
use crate::report::{Spread, cell, print_table, thousands};
use crate::server::{Server, version};
use crate::session::{BATCH, Phase, Sample, Session};
use crate::system::System;
use crate::urls::{FIRST_ABSENT, Urls};
use crate::{Result, cluster, machine};

const LARGE_BATCH: u32 = 100_000;
const SMALL_BATCH: u32 = 20;

#[derive(Serialize)]
struct Round {
    store: System,
    direct_keys_per_second: f64,
    through_server: Sample,
    store_bytes_per_key: f64,
    beside_large_batches: Contention,
}

#[derive(Serialize)]
struct Contention {
    large_keys_per_second: f64,
    small_p99_ms: f64,
}

pub fn run(options: &Options, shared: &Shared) -> Result<Value> {
    if shared
        .stores
        .iter()
        .any(|store| matches!(store, System::Firstseen | System::RedisMemory))
    {
        return Err("--stores takes redis, valkey and kvrocks".into());
    }
    let versions = shared.stores.iter().map(|&store| version(store, options));
    let versions = versions.collect::<Result<Vec<_>>>()?;
    let urls = Urls::new(options.seed);
    let plan = || Plan::mixed(Mix::CRAWL, shared.keys, shared.keys, BATCH, options.seed);
    let measure = |store| -> Result<Round> {
        let start = || cluster::start(store, shared.primaries.into(), options);
        let nodes = start()?;
        cluster::claim_directly(&nodes, &urls, &Plan::sequence(0..shared.keys, BATCH), 0)?;
        let direct = cluster::claim_directly(&nodes, &urls, &plan(), shared.keys)?;
        drop(nodes);

        let server = Server::start_on_store(start()?, options)?;
        let mut session = Session::new(server, Keys::Urls(&urls), options);
        let empty = footprint(&session.server)?;
        session.load(shared.keys)?;
        let through_server = session.measure(&Phase::claim("crawl", plan()))?;
        let grown = footprint(&session.server)?.saturating_sub(empty);
        Ok(Round {
            store,
            direct_keys_per_second: f64::from(shared.keys) / direct.as_secs_f64(),
            through_server,
            store_bytes_per_key: grown as f64 / f64::from(session.known),
            beside_large_batches: contend(&mut session, options.time_limit)?,
        })
    };

    let mut rounds = Vec::new();
    for round in 1..=options.rounds {
        eprintln!("round {round} of {}", options.rounds);
        for &store in &shared.stores {
            rounds.push(measure(store)?);
        }
    }
    let head = [
        "Crawl, thousand keys per second",
        "Straight to the store",
        "Through one server",
        "Ratio",
        "Store's cost per key under firstseen",
        "Large batches of new keys",
        "Small claims beside them, p99",
    ];
    print_table(
        &head,
        shared.stores.iter().map(|&store| row(store, &rounds)),
    );
    versions.iter().for_each(|version| println!("- {version}"));
    println!();
    Ok(json!({ "versions": versions, "rounds": rounds }))
}

/// One connection sends large batches of new keys, while four send small ones.
fn contend(session: &mut Session, limit: Duration) -> Result<Contention> {
    let fresh = session.known..session.known + 20 * LARGE_BATCH;
    let mut large = Phase::claim("large", Plan::sequence(fresh, LARGE_BATCH));
    (large.connections, large.limit) = (1, Some(limit));
    let others = FIRST_ABSENT..FIRST_ABSENT + 10 * LARGE_BATCH;
    let small = Phase::claim("small", Plan::sequence(others, SMALL_BATCH));
    let (large_script, small_script) = (session.render(&large)?, session.render(&small)?);
    session.server.settle()?;

    let small_driver = Driver::connect(&small_script, session.server.address, 4)?;
    let (outcome, small_outcome) = std::thread::scope(|scope| {
        let playing = scope.spawn(|| small_driver.play(Some(limit)).map_err(|e| e.to_string()));
        (session.play(&large, &large_script), playing.join())
    });
    let (outcome, small_outcome) = (outcome?, small_outcome.expect("no panic")?);
    let keys = session.verify(&large, &large_script, &outcome)?;
    for reply in &small_outcome.replies {
        if session.protocol.answers(Verb::Claim, reply)? != [true; SMALL_BATCH as usize] {
            return Err("a small claim's key was not called new".into());
        }
    }
    Ok(Contention {
        large_keys_per_second: keys as f64 / outcome.elapsed.as_secs_f64(),
        small_p99_ms: small_outcome.latency_ms(99),
    })
}

fn footprint(server: &Server) -> Result<u64> {
    server.store.iter().map(node_footprint).sum()
}

/// Bytes that a node takes: RAM for Redis and Valkey, compacted tables for Kvrocks.
fn node_footprint(store: &Server) -> Result<u64> {
    if store.system != System::Kvrocks {
        let memory = store.redis(&["INFO", "memory"])?;
        return Ok(machine::value_in(&memory, "used_memory")?.parse()?);
    }
    store.redis(&["COMPACT"])?;
    store.settle()?;
    while machine::value_in(&store.redis(&["INFO", "rocksdb"])?, "is_compacting")? != "no" {
        store.settle()?;
    }
    let files = machine::files_under(&store.data());
    Ok(machine::allocated(files.filter(|file| {
        file.path().extension() == Some("sst".as_ref())
    })))
}

fn row(store: System, rounds: &[Round]) -> Vec<String> {
    let spread = |figure: fn(&Round) -> f64| {
        Spread::of(
            rounds
                .iter()
                .filter(|round| round.store == store)
                .map(figure),
        )
    };
    let speed = |figure| cell(spread(figure).map(|speed| thousands(speed.median)));
    let medium = if store == System::Kvrocks {
        "disk"
    } else {
        "RAM"
    };
    let cost = spread(|round| round.store_bytes_per_key);
    let tail = spread(|round| round.beside_large_batches.small_p99_ms);
    vec![
        store.label().to_owned(),
        speed(|round| round.direct_keys_per_second),
        speed(|round| round.through_server.keys_per_second),
        cell(spread(|round| {
            round.through_server.keys_per_second / round.direct_keys_per_second
        })),
        cell(cost.map(|cost| format!("{:.0} B of {medium}", cost.median))),
        speed(|round| round.beside_large_batches.large_keys_per_second),
        cell(
            tail.map(|Spread { median, low, high }| format!("{median:.0} ms ({low:.0}-{high:.0})")),
        ),
    ]
}
