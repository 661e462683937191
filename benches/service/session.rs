//! One server's life under load: render a phase, time it, then check its answers.

use std::process::{Child, Command};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use serde::Serialize;

use crate::load::{Driver, Outcome, Script};
use crate::options::Options;
use crate::plan::{Ledger, Mix, Plan};
use crate::protocol::{self, Keys, Protocol, Verb};
use crate::server::Server;
use crate::system::System;
use crate::urls::FIRST_ABSENT;
use crate::workload::Workload;
use crate::{Result, machine};

pub const CONNECTIONS: u32 = 8;
pub const BATCH: u32 = 1000;

pub struct Phase {
    pub name: String,
    pub plan: Plan,
    pub verb: Verb,
    pub connections: u32,
    pub limit: Option<Duration>,
}

impl Phase {
    /// The workload for a server that holds the keys below `known`.
    pub fn of(workload: Workload, keys: Keys, known: u32, options: &Options) -> Self {
        let count = options.scaled(workload.keys());
        let mixed = |mix, batch| Plan::mixed(mix, known, count, batch, options.seed);
        let plan = match (workload, keys) {
            (Workload::Real, Keys::Links(links)) => links.plan(count.min(links.count)),
            (_, Keys::Links(links)) => links.plan(count).recut(BATCH),
            (Workload::Fresh, _) => Plan::sequence(known..known + count, BATCH),
            (Workload::Absent, _) => Plan::sequence(FIRST_ABSENT..FIRST_ABSENT + count, BATCH),
            (Workload::Cold, _) => mixed(Mix::COLD, BATCH),
            (Workload::Crawl120, _) => mixed(Mix::CRAWL, 120),
            (Workload::Crawl20, _) => mixed(Mix::CRAWL, 20),
            (Workload::Page, _) => mixed(Mix::CRAWL, 30),
            (Workload::Single | Workload::Lone, _) => mixed(Mix::CRAWL, 1),
            _ => mixed(Mix::CRAWL, BATCH),
        };
        let mut phase = Self::claim(workload.name(), plan);
        // Pages differ in size along the site, so every system must get all of them.
        phase.limit =
            (!matches!(workload, Workload::Fresh | Workload::Real)).then_some(options.time_limit);
        match workload {
            Workload::Absent => phase.verb = Verb::Check,
            Workload::Page => phase.connections = 32,
            Workload::Single => phase.connections = 64,
            Workload::Lone => phase.connections = 1,
            _ => {}
        }
        phase
    }

    /// Claims all of `plan` on the usual number of connections.
    pub fn claim(name: impl Into<String>, plan: Plan) -> Self {
        Self {
            name: name.into(),
            plan,
            verb: Verb::Claim,
            connections: CONNECTIONS,
            limit: None,
        }
    }
}

/// What one timed phase measured.
#[derive(Clone, Serialize)]
pub struct Sample {
    pub keys: usize,
    pub seconds: f64,
    pub keys_per_second: f64,
    pub p50_ms: f64,
    pub p99_ms: f64,
    /// With the background work that the phase left behind.
    pub cpu_us_per_key: f64,
    pub client_cpu_us_per_key: f64,
    pub retries: u64,
    /// Since the server started.
    pub peak_rss_bytes: u64,
    /// At the end, without the pages that it shares with the page cache.
    pub private_bytes: u64,
    pub disk_bytes: u64,
    pub stored_keys: u32,
}

pub struct Session<'a> {
    pub server: Server,
    pub protocol: Protocol,
    /// The server holds exactly the keys with lower numbers.
    pub known: u32,
    keys: Keys<'a>,
    options: &'a Options,
}

impl<'a> Session<'a> {
    pub fn new(server: Server, keys: Keys<'a>, options: &'a Options) -> Self {
        Self {
            protocol: server.system.protocol(),
            server,
            known: 0,
            keys,
            options,
        }
    }

    pub fn render(&self, phase: &Phase) -> Result<Script> {
        self.protocol
            .render(phase.verb, &phase.plan, self.keys, self.known)
    }

    pub fn play(&self, phase: &Phase, script: &Script) -> Result<Outcome> {
        Driver::connect(script, self.server.address, phase.connections)
            .and_then(|driver| driver.play(phase.limit))
            .map_err(|error| {
                self.server
                    .blame(&format!("{}: {error}", phase.name))
                    .into()
            })
    }

    /// Sends the keys below `count` that the server lacks.
    pub fn load(&mut self, count: u32) -> Result<Outcome> {
        let phase = Phase::claim("load", Plan::sequence(self.known..count, BATCH));
        let script = self.render(&phase)?;
        let outcome = self.play(&phase, &script)?;
        self.verify(&phase, &script, &outcome)?;
        Ok(outcome)
    }

    /// Times a phase, from an idle server and a disk with nothing left to write.
    pub fn measure(&mut self, phase: &Phase) -> Result<Sample> {
        let script = self.render(phase)?;
        self.server.settle()?;
        rustix::fs::sync();
        let profiler = self.start_profiler(phase)?;
        let cpu_before = self.server.activity()?.cpu;
        let client_cpu_before = machine::own_cpu()?;
        let outcome = self.play(phase, &script);
        let client_cpu = machine::own_cpu()? - client_cpu_before;
        if let Some(mut profiler) = profiler {
            kill_process(Pid::from_child(&profiler), Signal::INT)?;
            profiler.wait()?;
        }
        let outcome = outcome?;
        let keys = self.verify(phase, &script, &outcome)?;
        self.server.settle()?;
        let cpu = self.server.activity()?.cpu - cpu_before;

        let seconds = outcome.elapsed.as_secs_f64();
        let sample = Sample {
            keys,
            seconds,
            keys_per_second: keys as f64 / seconds,
            p50_ms: outcome.latency_ms(50),
            p99_ms: outcome.latency_ms(99),
            cpu_us_per_key: cpu.as_secs_f64() * 1e6 / keys as f64,
            client_cpu_us_per_key: client_cpu.as_secs_f64() * 1e6 / keys as f64,
            retries: outcome.retries,
            peak_rss_bytes: machine::peak_rss(self.server.pid())?,
            private_bytes: machine::private_bytes(self.server.pid())?,
            disk_bytes: self.server.disk_bytes(),
            stored_keys: self.known,
        };
        eprintln!(
            "{:<21} {:<12} {:>9.0} keys/s for {seconds:.1} s, p99 {:.1} ms, CPU {:.2} µs per key (client {:.2}), {} retries",
            self.server.system.label(),
            phase.name,
            sample.keys_per_second,
            sample.p99_ms,
            sample.cpu_us_per_key,
            sample.client_cpu_us_per_key,
            sample.retries,
        );
        Ok(sample)
    }

    fn start_profiler(&self, phase: &Phase) -> Result<Option<Child>> {
        let (Some(line), System::Firstseen) = (&self.options.profiler, self.server.system) else {
            return Ok(None);
        };
        let profiler = Command::new("sh")
            .args(["-c", &format!("exec {line}")])
            .env("PID", self.server.pid().to_string())
            .env("PHASE", &phase.name)
            .spawn()?;
        // Time to attach.
        std::thread::sleep(Duration::from_millis(500));
        Ok(Some(profiler))
    }

    /// Checks every answer, notes the keys that the server gained, and returns how many were sent.
    pub fn verify(&mut self, phase: &Phase, script: &Script, outcome: &Outcome) -> Result<usize> {
        self.check(phase, script, outcome).map_err(|error| {
            self.server
                .blame(&format!("wrong answer in {}: {error}", phase.name))
                .into()
        })
    }

    fn check(&mut self, phase: &Phase, script: &Script, outcome: &Outcome) -> Result<usize> {
        let mut ledger = Ledger::new(self.known);
        let mut acked_below = self.known;
        let mut keys = 0;
        for (batch, replies) in phase
            .plan
            .batches()
            .zip(outcome.replies.chunks(script.steps))
        {
            let answers = self.protocol.answers(phase.verb, &replies[0])?;
            if answers.len() != batch.len() {
                return Err(format!("{} answers for {} keys", answers.len(), batch.len()).into());
            }
            for (&number, answer) in batch.iter().zip(answers) {
                if phase.verb == Verb::Claim {
                    ledger.record(number, answer)?;
                } else if answer != (number < self.known) {
                    return Err(format!("key {number}: present is {answer}").into());
                }
            }
            if let Some(ack) = replies.get(1) {
                let sent = protocol::first_met(batch, &mut acked_below).len();
                if protocol::http_body(ack).and_then(|body| body.acked) != Some(sent) {
                    return Err(format!("{sent} keys acked, and {}", ack.escape_ascii()).into());
                }
            }
            keys += batch.len();
        }
        self.known = ledger.close()?;
        Ok(keys)
    }

    /// Checks that firstseen counts the keys that it was sent.
    pub fn verify_count(&self) -> Result<()> {
        let Protocol::Http { set, .. } = self.protocol else {
            return Ok(());
        };
        let params = self.server.http("GET", &format!("{set}/params"), "")?;
        if params["count"] != self.known || params["unfinished"] != 0 {
            return Err(
                format!("{} keys are finished, but /params is {params}", self.known).into(),
            );
        }
        Ok(())
    }
}
