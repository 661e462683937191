//! A shared store of one or more primaries, and a client that claims keys straight in it.

use std::time::{Duration, Instant};

use crate::Result;
use crate::load::Driver;
use crate::options::Options;
use crate::plan::{Ledger, Plan};
use crate::protocol::{Keys, Protocol, Verb};
use crate::server::{Server, free_address};
use crate::session::CONNECTIONS;
use crate::system::System;
use crate::urls::Urls;

const SLOTS: usize = 16_384;

/// Each primary has an equal range of slots, in order, and no replica.
pub fn start(system: System, primaries: usize, options: &Options) -> Result<Vec<Server>> {
    if primaries == 1 {
        return Ok(vec![Server::start(system, options)?]);
    }
    let first_slot = |node: usize| (node * SLOTS).div_ceil(primaries);
    let (mut nodes, mut bus_ports, mut map) =
        (Vec::<Server>::new(), Vec::<String>::new(), Vec::new());
    for n in 0..primaries {
        let bus_port = free_address()?.port().to_string();
        let [first, last] = [first_slot(n), first_slot(n + 1) - 1].map(|slot| slot.to_string());
        let settings = ["--cluster-enabled", "yes", "--cluster-port", &bus_port];
        let is_kvrocks = system == System::Kvrocks;
        let node =
            Server::start_with(system, &settings[..if is_kvrocks { 2 } else { 4 }], options)?;
        let port = node.address.port();
        map.push(format!("{n:040x} 127.0.0.1 {port} master - {first}-{last}"));
        if !is_kvrocks {
            node.redis(&["CLUSTER", "ADDSLOTSRANGE", &first, &last])?;
            for (other, bus_port) in nodes.iter().zip(&bus_ports) {
                let port = other.address.port().to_string();
                node.redis(&["CLUSTER", "MEET", "127.0.0.1", &port, bus_port])?;
            }
        }
        nodes.push(node);
        bus_ports.push(bus_port);
    }
    let began = Instant::now();
    for node in &nodes {
        if system == System::Kvrocks {
            node.redis(&["CLUSTERX", "SETNODES", &map.join("\n"), "1"])?;
        }
        while !(node.redis(&["CLUSTER", "INFO"])?).contains("cluster_state:ok") {
            if began.elapsed() > Duration::from_secs(60) {
                return Err(node.blame("the cluster did not form").into());
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    }
    Ok(nodes)
}

/// Claims `plan` in a store that holds the keys below `known`, and checks every answer. Each node
/// gets its share of every batch on connections of its own, and no node waits for another.
pub fn claim_directly(nodes: &[Server], urls: &Urls, plan: &Plan, known: u32) -> Result<Duration> {
    // Outside a MULTI, Kvrocks syncs once for each key.
    let multi = nodes[0].system == System::Kvrocks;
    let (protocol, owners) = (
        Protocol::RedisStrings { multi },
        owners(nodes, urls, plan.known_after(known))?,
    );
    let mut shares = Vec::new();
    for (n, node) in nodes.iter().enumerate() {
        let mut share = Plan::default();
        for batch in plan.batches() {
            share.push((batch.iter().copied()).filter(|&number| owners[number as usize] == n));
        }
        let script = protocol.render(Verb::Claim, &share, Keys::Urls(urls), known)?;
        node.settle()?;
        shares.push((node.address, share, script));
    }
    rustix::fs::sync();

    let outcomes = std::thread::scope(|scope| {
        let playing = shares.iter().map(|(address, _, script)| {
            let play = || Driver::connect(script, *address, CONNECTIONS)?.play(None);
            scope.spawn(move || play().map_err(|error| error.to_string()))
        });
        let outcomes = Vec::from_iter(playing).into_iter();
        Result::<Vec<_>>::from_iter(outcomes.map(|thread| Ok(thread.join().expect("no panic")?)))
    })?;
    let mut ledger = Ledger::new(known);
    for ((_, share, _), outcome) in shares.iter().zip(&outcomes) {
        for (batch, reply) in share.batches().zip(&outcome.replies) {
            let answers = batch.iter().zip(protocol.answers(Verb::Claim, reply)?);
            answers
                .into_iter()
                .try_for_each(|(&number, new)| ledger.record(number, new))?;
        }
    }
    if ledger.close()? != plan.known_after(known) {
        return Err("the store left keys unanswered".into());
    }
    let times = outcomes.iter().map(|outcome| outcome.elapsed);
    Ok(times.max().unwrap_or_default())
}

/// The node of each key below `count`.
fn owners(nodes: &[Server], urls: &Urls, count: u32) -> Result<Vec<usize>> {
    if nodes.len() == 1 {
        return Ok(vec![0; count as usize]);
    }
    let (mut connection, mut owners) = (nodes[0].connect()?, Vec::new());
    for batch in Plan::sequence(0..count, 10_000).batches() {
        let mut questions = redis::pipe();
        for &number in batch {
            let mut url = String::new();
            urls.write(number, &mut url);
            questions.cmd("CLUSTER").arg("KEYSLOT").arg(url);
        }
        let slots: Vec<usize> = questions.query(&mut connection)?;
        owners.extend(slots.iter().map(|slot| slot * nodes.len() / SLOTS));
    }
    Ok(owners)
}
