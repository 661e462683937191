//! Workers that check every answer while their server is killed again and again.

mod claims;
mod deletions;
mod expiry;
mod leases;
mod link;
mod removals;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use fastrand::Rng;
use serde_json::json;

use crate::support::{Builder, wait_for};
use claims::{Claims, Ledger};
use link::Link;

const WORKERS: u64 = 4;

/// One kind of request, with a model of what its answers must be.
trait Activity {
    fn act(&mut self, link: &Link, rng: &mut Rng);
}

pub struct Plan {
    pub kills: usize,
    /// Whether removals, expiry, leases, deletions, rebuilds and clean stops join the claims.
    pub mixed: bool,
    /// A server lives for up to this long after its first answers.
    pub longest_life: Duration,
    pub seed: u64,
}

#[derive(Debug, Default)]
pub struct Report {
    pub kills: usize,
    pub clean_stops: usize,
    pub requests: u64,
    /// Requests that were sent again after a broken connection or a 503.
    pub retried: u64,
    /// Keys named in requests.
    pub keys: u64,
    /// Distinct keys that all workers raced for.
    pub contested: usize,
    /// From each start until `/readyz` passed, in order of length.
    pub starts: Vec<Duration>,
    pub elapsed: Duration,
}

/// Panics on the first wrong answer. `server` must name a data folder.
pub fn run(server: &Builder, plan: &Plan) -> Report {
    let (link, ledger, done) = (Link::default(), Ledger::default(), AtomicBool::new(false));
    let (mut report, mut rng, began) =
        (Report::default(), Rng::with_seed(plan.seed), Instant::now());
    let mut start = || {
        let began = Instant::now();
        let server = server.clone().start();
        wait_for("/readyz", || {
            (server.get("/readyz").status == 200).then_some(())
        });
        report.starts.push(began.elapsed());
        link.point_at(Some(server.client()));
        server
    };
    let mut server = start();
    thread::scope(|scope| {
        let (link, ledger, done) = (&link, &ledger, &done);
        let workers: Vec<_> = (0..WORKERS)
            .map(|worker| {
                let rng = rng.fork();
                scope.spawn(move || work(worker, plan.mixed, link, ledger, done, rng))
            })
            .collect();
        let has_failed = || workers.iter().any(|worker| worker.is_finished());
        while report.kills < plan.kills && !has_failed() {
            let goal = link.requests() + WORKERS;
            wait_for("answers", || {
                (link.requests() >= goal || has_failed()).then_some(())
            });
            thread::sleep(plan.longest_life.mul_f64(rng.f64()));
            link.point_at(None);
            // A clean stop leaves saved filters, which must not outlive the next run's writes.
            if plan.mixed && rng.u32(..6) == 0 {
                assert!(server.terminate().success());
                report.clean_stops += 1;
            } else {
                server.kill();
                report.kills += 1;
            }
            assert!(!server.logs().contains("panicked"));
            server = start();
        }
        done.store(true, Relaxed);
    });
    report.contested = ledger.verify(&server);
    (report.requests, report.retried, report.keys) = (link.requests(), link.retried(), link.keys());
    report.starts.sort();
    report.elapsed = began.elapsed();
    report
}

fn work(worker: u64, mixed: bool, link: &Link, ledger: &Ledger, done: &AtomicBool, mut rng: Rng) {
    let mut activities: Vec<Box<dyn Activity>> = vec![Box::new(Claims::new(ledger))];
    if mixed {
        activities.push(Box::new(removals::Removals::new(link, worker)));
        activities.push(Box::new(expiry::Expiry::new(link, worker)));
        activities.push(Box::new(leases::Leases::new(link, worker)));
        activities.push(Box::new(deletions::Deletions::new(worker)));
    }
    while !done.load(Relaxed) {
        // Half of the turns go to the claims.
        let turn = rng.usize(..2 * activities.len() - 1);
        let turn = if turn < activities.len() { turn } else { 0 };
        activities[turn].act(link, &mut rng);
        if mixed && rng.u32(..200) == 0 {
            let sets = ["default", "counting", "cuckoo", "expiring"];
            link.post(rng.choice(sets).unwrap(), "rebuild", &json!({}));
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { starts, .. } = self;
        writeln!(f, "time            {:.0?}", self.elapsed)?;
        writeln!(f, "kills           {}", self.kills)?;
        writeln!(f, "clean stops     {}", self.clean_stops)?;
        writeln!(f, "requests        {}", self.requests)?;
        writeln!(f, "  sent again    {}", self.retried)?;
        writeln!(f, "keys sent       {}", self.keys)?;
        writeln!(f, "keys raced for  {}, each new once", self.contested)?;
        writeln!(f, "median start    {:.0?}", starts[starts.len() / 2])?;
        write!(f, "slowest start   {:.0?}", starts[starts.len() - 1])
    }
}
