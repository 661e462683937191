//! The `shared` mode: what a replica costs, against claiming keys straight in its store.

use serde::Serialize;
use serde_json::{Value, json};

use crate::options::{Options, Shared};
use crate::protocol::{Keys, Protocol};
use crate::report::{Spread, cell, print_table, thousands};
use crate::server::Server;
use crate::session::{Phase, Sample, Session};
use crate::system::System;
use crate::urls::Urls;
use crate::workload::Workload;
use crate::{Result, machine};

#[derive(Serialize)]
struct Round {
    store: System,
    direct: Side,
    replica: Side,
}

#[derive(Serialize)]
struct Side {
    #[serde(flatten)]
    crawl: Sample,
    store_bytes_per_key: f64,
}

pub fn run(options: &Options, shared: &Shared) -> Result<Value> {
    if shared
        .stores
        .iter()
        .any(|store| matches!(store, System::Firstseen | System::RedisMemory))
    {
        return Err("--stores takes redis, valkey and kvrocks".into());
    }
    let versions = shared.stores.iter().map(|store| store.version(options));
    let versions = versions.collect::<Result<Vec<_>>>()?;
    let urls = Urls::new(options.seed);
    let keys = Keys::Urls(&urls);
    let crawl = |server: Server| -> Result<Side> {
        let mut session = Session::new(server, keys, options);
        if session.server.store.is_none() {
            session.protocol = Protocol::RedisStrings;
        }
        let empty = footprint(&session.server)?;
        session.load(shared.keys)?;
        let crawl = session.measure(&Phase::of(Workload::Crawl, keys, session.known, options))?;
        let grown = footprint(&session.server)?.saturating_sub(empty);
        Ok(Side {
            crawl,
            store_bytes_per_key: grown as f64 / f64::from(session.known),
        })
    };

    let mut rounds = Vec::new();
    for round in 1..=options.rounds {
        eprintln!("round {round} of {}", options.rounds);
        for &store in &shared.stores {
            let direct = crawl(Server::start(store, options)?)?;
            let replica = crawl(Server::start_replica(
                Server::start(store, options)?,
                options,
            )?)?;
            rounds.push(Round {
                store,
                direct,
                replica,
            });
        }
    }
    let head = [
        "Crawl, thousand keys per second",
        "Straight to the store",
        "Through one replica",
        "Ratio",
        "Store's cost a key under firstseen",
    ];
    print_table(
        &head,
        shared.stores.iter().map(|&store| row(store, &rounds)),
    );
    versions.iter().for_each(|version| println!("- {version}"));
    println!();
    Ok(json!({ "versions": versions, "rounds": rounds }))
}

/// Bytes that the store takes: RAM for Redis and Valkey, compacted tables for Kvrocks.
fn footprint(server: &Server) -> Result<u64> {
    let store = server.store.as_deref().unwrap_or(server);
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
    let cost = spread(|round| round.replica.store_bytes_per_key);
    vec![
        store.label().to_owned(),
        speed(|round| round.direct.crawl.keys_per_second),
        speed(|round| round.replica.crawl.keys_per_second),
        cell(spread(|round| {
            round.replica.crawl.keys_per_second / round.direct.crawl.keys_per_second
        })),
        cell(cost.map(|cost| format!("{:.0} B of {medium}", cost.median))),
    ]
}
