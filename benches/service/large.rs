//! The `large` mode: reads of a set that outgrows the caches, by one build or two.

use serde_json::Value;

use crate::Result;
use crate::options::{Large, Options};
use crate::plan::{Mix, Plan};
use crate::protocol::Keys;
use crate::report::{Spread, cell, print_table, thousands};
use crate::scale::SLICE;
use crate::server::Server;
use crate::session::{BATCH, CONNECTIONS, Phase, Sample, Session};
use crate::system::System;
use crate::urls::Urls;
use crate::workload::Workload;

/// The name, the keys, the size of a batch and the connections.
const PHASES: [(&str, Mix, u32, u32); 4] = [
    ("crawl", Mix::CRAWL, BATCH, CONNECTIONS),
    ("cold", Mix::COLD, BATCH, CONNECTIONS),
    ("cold-alone", Mix::COLD, BATCH, 1),
    ("cold-20", Mix::COLD, 20, 64),
];

/// Each build is loaded once, and then runs all its rounds: the other's files would take its page
/// cache.
pub fn run(options: &Options, large: &Large) -> Result<Value> {
    let urls = Urls::new(options.seed);
    let builds = options.systems.iter().filter(|it| it.is_firstseen());
    let mut results: Vec<(System, Vec<Sample>)> = Vec::new();
    for &system in builds {
        let mut session = Session::new(Server::start(system, options)?, Keys::Urls(&urls), options);
        while session.known < large.keys {
            session.load(large.keys.min(session.known + SLICE))?;
        }
        let mut samples = Vec::new();
        for round in 0..options.rounds {
            for (nth, (name, mix, batch, connections)) in PHASES.into_iter().enumerate() {
                let seed = options.seed + u64::from(round) * 10 + nth as u64;
                let count = options.scaled(Workload::Crawl.keys());
                let plan = Plan::mixed(mix, session.known, count, batch, seed);
                samples.push(session.measure(&Phase {
                    connections,
                    limit: Some(options.time_limit),
                    ..Phase::claim(name, plan)
                })?);
            }
        }
        session.verify_count()?;
        results.push((system, samples));
    }

    let mut head = vec!["Thousand keys per second"];
    head.extend(results.iter().map(|(system, _)| system.label()));
    let row = |(nth, phase): (usize, &(&str, _, _, _))| {
        let medians = results.iter().map(|(_, samples)| {
            let own = samples.iter().skip(nth).step_by(PHASES.len());
            cell(Spread::of(own.map(|it| it.keys_per_second)).map(|it| thousands(it.median)))
        });
        std::iter::once(phase.0.to_owned()).chain(medians).collect()
    };
    print_table(&head, PHASES.iter().enumerate().map(row));
    Ok(serde_json::to_value(results)?)
}
