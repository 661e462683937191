//! The `scale` mode: a set far larger than the server's memory, and a crash at its end.

use std::path::Path;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde_json::Value;

use crate::options::{Options, Scale};
use crate::plan::{Mix, Plan};
use crate::protocol::Keys;
use crate::report::{mebibytes, print_figures, print_table, thousands};
use crate::server::Server;
use crate::session::{BATCH, Phase, Sample, Session};
use crate::system::System;
use crate::urls::Urls;
use crate::workload::Workload;
use crate::{Result, machine};

/// Keys rendered at a time.
pub const SLICE: u32 = 2_000_000;
const DISK_PER_KEY: u64 = 65;
/// After the crash: the keys acknowledged last, old ones and new ones.
const PROBE: Mix = Mix {
    new: 20,
    recent: 40,
};
const PROBE_KEYS: u32 = 200_000;
/// New keys are sent for this long after the crash, up to a twentieth of the set.
const AFTERMATH: Duration = Duration::from_secs(60);
const FILTER_LIMIT: Duration = Duration::from_secs(3600);

#[derive(Default, Serialize)]
struct Figures {
    loaded_keys: u32,
    /// While requests were in flight.
    load_seconds: f64,
    /// With the rendering and checking between slices, when the server can catch up.
    load_wall_seconds: f64,
    /// Keys per second in each tenth of the load but the first, with the pauses.
    load_rates: Vec<f64>,
    slowest_batch_seconds: f64,
    crawls: Vec<Sample>,
    peak_rss_bytes: u64,
    peak_rss_bytes_after_restart: u64,
    first_answer_seconds: f64,
    filter_complete_seconds: f64,
    /// New keys per second from the kill on, with the restart and the pauses.
    rate_after_kill: f64,
    stored_keys: u32,
    disk_bytes: u64,
    peak_disk_bytes: u64,
}

pub fn run(options: &Options, scale: &Scale) -> Result<Value> {
    let free = machine::free_disk(&options.data)?;
    let needed = u64::from(scale.keys) * DISK_PER_KEY;
    if free < needed {
        let (folder, free, needed) = (options.data.display(), mebibytes(free), mebibytes(needed));
        return Err(format!("{folder} has {free} free, and this run may need {needed}").into());
    }
    let urls = Urls::new(options.seed);
    let keys = Keys::Urls(&urls);
    let mut session = Session::new(Server::start(System::Firstseen, options)?, keys, options);
    let (stop, stopped) = mpsc::channel();
    let data = session.server.data();
    let watcher = std::thread::spawn(move || peak_disk(&data, &stopped));

    let mut figures = Figures::default();
    let crawl = |session: &mut Session, nominal: u32| {
        let mut phase = Phase::of(Workload::Crawl, keys, session.known, options);
        phase.name = format!("crawl-at-{}M", f64::from(nominal) / 1e6);
        phase.limit = None;
        session.measure(&phase)
    };
    for size in [scale.keys.div_ceil(100), scale.keys.div_ceil(10)] {
        load(&mut session, size, &mut figures)?;
        figures.crawls.push(crawl(&mut session, size)?);
    }
    for tenth in 2..=10 {
        let (began, before) = (Instant::now(), session.known);
        load(&mut session, scale.keys / 10 * tenth, &mut figures)?;
        let rate = f64::from(session.known - before) / began.elapsed().as_secs_f64();
        figures.load_rates.push(rate);
    }
    crash(&mut session, options, &mut figures)?;
    figures.crawls.push(crawl(&mut session, scale.keys)?);
    session.verify_count()?;

    figures.peak_rss_bytes_after_restart = machine::peak_rss(session.server.pid())?;
    figures.stored_keys = session.known;
    figures.disk_bytes = session.server.disk_bytes();
    drop(stop);
    let peak = watcher.join().map_err(|_| "the disk watcher failed")?;
    figures.peak_disk_bytes = peak.max(figures.disk_bytes);
    figures.print();
    Ok(serde_json::to_value(figures)?)
}

fn peak_disk(data: &Path, stopped: &Receiver<()>) -> u64 {
    let mut peak = 0;
    while stopped.recv_timeout(Duration::from_millis(250)) == Err(RecvTimeoutError::Timeout) {
        peak = peak.max(machine::allocated(machine::files_under(data)));
    }
    peak
}

fn load(session: &mut Session, size: u32, figures: &mut Figures) -> Result<()> {
    let began = Instant::now();
    while session.known < size {
        let slice = SLICE.min(size - session.known);
        let outcome = session.load(session.known + slice)?;
        let seconds = outcome.elapsed.as_secs_f64();
        let slowest = outcome
            .latencies
            .iter()
            .max()
            .map_or(0.0, Duration::as_secs_f64);
        figures.slowest_batch_seconds = figures.slowest_batch_seconds.max(slowest);
        figures.loaded_keys += slice;
        figures.load_seconds += seconds;
        eprintln!(
            "{:>6.1}M keys: {:>8.0} keys/s, slowest batch {slowest:.2} s, peak RSS {}, disk {}",
            f64::from(session.known) / 1e6,
            f64::from(slice) / seconds,
            mebibytes(machine::peak_rss(session.server.pid())?),
            mebibytes(session.server.disk_bytes()),
        );
    }
    figures.load_wall_seconds += began.elapsed().as_secs_f64();
    Ok(())
}

/// Kills the server straight after the load, while it still has work under way.
fn crash(session: &mut Session, options: &Options, figures: &mut Figures) -> Result<()> {
    let probe = |known, keys| {
        Phase::claim(
            "recovery",
            Plan::mixed(PROBE, known, keys, BATCH, options.seed),
        )
    };
    let first = probe(session.known, BATCH);
    let script = session.render(&first)?;
    figures.peak_rss_bytes = machine::peak_rss(session.server.pid())?;

    let killed = Instant::now();
    session.server.kill()?;
    session.server.restart()?;
    let outcome = session.play(&first, &script)?;
    figures.first_answer_seconds = killed.elapsed().as_secs_f64();
    session.verify(&first, &script, &outcome)?;
    eprintln!(
        "exact answers {:.2} s after kill -9",
        figures.first_answer_seconds
    );

    let more = probe(session.known, options.scaled(PROBE_KEYS));
    let script = session.render(&more)?;
    let outcome = session.play(&more, &script)?;
    session.verify(&more, &script, &outcome)?;

    let (before, mut completed) = (session.known, None);
    loop {
        if session.server.http("GET", "/params", "")?["filter_complete"] == true {
            completed.get_or_insert(killed.elapsed());
        }
        let left = (before + before / 20).saturating_sub(session.known);
        if left > 0 && killed.elapsed() < AFTERMATH {
            session.load(session.known + left.min(SLICE / 8))?;
            let claimed = f64::from(session.known - before);
            figures.rate_after_kill = claimed / killed.elapsed().as_secs_f64();
            continue;
        }
        if let Some(completed) = completed {
            figures.filter_complete_seconds = completed.as_secs_f64();
            break;
        }
        if killed.elapsed() > FILTER_LIMIT {
            return Err(session
                .server
                .blame("the filter never became complete")
                .into());
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    eprintln!(
        "filter complete {:.1} s after kill -9",
        figures.filter_complete_seconds
    );
    Ok(())
}

impl Figures {
    fn print(&self) {
        let rate = |seconds| thousands(f64::from(self.loaded_keys) / seconds);
        let per_key = |bytes| format!("{:.1} B", bytes as f64 / f64::from(self.stored_keys));
        let tenths = Vec::from_iter(self.load_rates.iter().map(|&rate| thousands(rate)));
        print_figures(
            "Scale",
            [
                ("Keys at the end", self.stored_keys.to_string()),
                ("Load, thousand keys per second", rate(self.load_seconds)),
                (
                    "The same, with the pauses between slices",
                    rate(self.load_wall_seconds),
                ),
                ("The same, in each tenth after the first", tenths.join(", ")),
                (
                    "Slowest batch",
                    format!("{:.2} s", self.slowest_batch_seconds),
                ),
                (
                    "New keys after the kill, thousand per second",
                    thousands(self.rate_after_kill),
                ),
                ("Peak RSS until the kill", mebibytes(self.peak_rss_bytes)),
                (
                    "Peak RSS after the restart",
                    mebibytes(self.peak_rss_bytes_after_restart),
                ),
                ("Disk per key, at the end", per_key(self.disk_bytes)),
                (
                    "Peak disk, over the keys at the end",
                    per_key(self.peak_disk_bytes),
                ),
                (
                    "From kill -9 to exact answers",
                    format!("{:.2} s", self.first_answer_seconds),
                ),
                (
                    "From kill -9 to a complete filter",
                    format!("{:.1} s", self.filter_complete_seconds),
                ),
            ],
        );
        let row = |crawl: &Sample| {
            vec![
                format!("{:.1}M", f64::from(crawl.stored_keys) / 1e6),
                thousands(crawl.keys_per_second),
                format!(
                    "{:.2}x",
                    crawl.keys_per_second / self.crawls[0].keys_per_second
                ),
                format!("{:.1} / {:.1}", crawl.p50_ms, crawl.p99_ms),
            ]
        };
        let head = [
            "Crawl ending at",
            "Thousand keys per second",
            "To the first",
            "p50 / p99, ms",
        ];
        print_table(&head, self.crawls.iter().map(row));
    }
}
