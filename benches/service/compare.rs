//! The default mode: each workload on each system, one system at a time, in rounds.

use std::collections::BTreeSet;

use clap::ValueEnum;
use serde_json::{Value, json};

use crate::links::Links;
use crate::options::Options;
use crate::protocol::{Keys, Protocol, Verb};
use crate::report::{Results, Row};
use crate::server::{Server, version};
use crate::session::{Phase, Sample, Session};
use crate::system::System;
use crate::urls::Urls;
use crate::workload::Workload;
use crate::{Result, chart};

pub fn run(options: &Options) -> Result<Value> {
    let versions = options
        .systems
        .iter()
        .map(|&system| version(system, options));
    let versions = versions.collect::<Result<BTreeSet<_>>>()?;
    let chosen = match options.workloads.as_slice() {
        [] => Workload::value_variants(),
        chosen => chosen,
    };
    let urls = Urls::new(options.seed);
    let links = chosen
        .iter()
        .any(|workload| workload.is_real())
        .then(Links::read)
        .transpose()?;

    let mut results = Results::default();
    for round in 1..=options.rounds {
        eprintln!("round {round} of {}", options.rounds);
        for system in systems_of(round, options) {
            let workloads = workloads_of(system, chosen);
            for group in workloads.chunk_by(|first, second| first.shares_server(*second)) {
                let keys = match &links {
                    Some(links) if group[0].is_real() => Keys::Links(links),
                    _ => Keys::Urls(&urls),
                };
                for (&workload, sample) in group.iter().zip(serve(system, group, keys, options)?) {
                    results.rows.push(Row {
                        round,
                        system,
                        workload,
                        sample,
                    });
                }
            }
        }
    }
    results.print();
    versions.iter().for_each(|version| println!("- {version}"));
    println!();
    chart::draw(&results, &options.out.join("compare.svg"))?;
    Ok(json!({ "versions": versions, "rows": results.rows }))
}

/// The order turns round, so that a machine that drifts favours no system.
fn systems_of(round: u32, options: &Options) -> Vec<System> {
    let mut systems = options.systems.clone();
    if round > options.peer_rounds {
        systems.retain(|system| system.is_firstseen() || *system == System::Redis);
    }
    if round.is_multiple_of(2) {
        systems.reverse();
    }
    systems
}

fn workloads_of(system: System, chosen: &[Workload]) -> Vec<Workload> {
    let own = |workload: &Workload| match system {
        _ if system.is_firstseen() => *workload,
        _ => workload.for_peers(),
    };
    Vec::from_iter(chosen.iter().map(own).collect::<BTreeSet<_>>())
}

/// Runs `group` on a new server.
fn serve(system: System, group: &[Workload], keys: Keys, options: &Options) -> Result<Vec<Sample>> {
    let mut session = Session::new(Server::start(system, options)?, keys, options);
    if group == [Workload::CrawlUrl] {
        session
            .server
            .http("PUT", "/sets/urls", r#"{"keys": "url"}"#)?;
        session.protocol = Protocol::Http {
            set: "/sets/urls",
            lease: None,
            versions: false,
        };
    }
    if let Protocol::Http { versions, .. } = &mut session.protocol {
        *versions = group == [Workload::CrawlVersions];
    }
    let mut history = options.scaled(group[0].history());
    let mut samples = Vec::new();
    for &workload in group {
        // This also makes up what a time limit cut off, so all systems start from the same keys.
        session.load(history)?;
        if workload == Workload::CrawlLease {
            let opened = session
                .server
                .http("POST", "/leases", r#"{"ttl": "10m"}"#)?;
            let lease = opened["lease"]
                .as_str()
                .ok_or("POST /leases gave no lease")?;
            session.protocol = Protocol::Http {
                set: "",
                lease: Some(lease.to_owned()),
                versions: false,
            };
        }
        let phase = Phase::of(workload, keys, history, options);
        samples.push(session.measure(&phase)?);
        if phase.verb == Verb::Claim {
            history = phase.plan.known_after(history);
        }
    }
    session.verify_count()?;
    Ok(samples)
}
