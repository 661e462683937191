//! The `reclaim` mode: does a reclaim cost more as leases and waiting keys multiply?

use std::collections::HashSet;
use std::ops::Range;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::Result;
use crate::options::{Options, Reclaim};
use crate::report::print_table;
use crate::server::Server;
use crate::urls::Urls;

const LIMIT: usize = 16;
const KEYS_PER_LEASE: u32 = 10;
/// How many reclaims are timed at the start of a drain, and again at its end.
const TIMED: usize = 200;

#[derive(Clone, Copy, PartialEq)]
enum Case {
    Queued,
    LiveLeases,
    ReleasedLeases,
    LapsedLeases,
}

pub fn run(options: &Options, reclaim: &Reclaim) -> Result<Value> {
    let cases = [
        (Case::Queued, "queued keys", [100_000, 1_000_000]),
        (Case::LiveLeases, "live leases", [1000, 10_000]),
        (Case::ReleasedLeases, "released leases", [1000, 10_000]),
        (
            Case::LapsedLeases,
            "leases that lapse together",
            [1000, 10_000],
        ),
    ];
    let mut rows = Vec::new();
    for (case, name, sizes) in cases {
        for size in sizes.map(|size| options.scaled(size)) {
            let server = match reclaim.store {
                Some(store) => {
                    Server::start_on_store(vec![Server::start(store, options)?], options)?
                }
                None => Server::start(crate::system::System::Firstseen, options)?,
            };
            let urls = Urls::new(options.seed);
            let figures = Bench { server, urls }.measure(case, size)?;
            let cell = |ms: Option<f64>| ms.map_or(String::new(), |ms| format!("{ms:.2}"));
            rows.push([vec![format!("{size} {name}")], figures.map(cell).into()].concat());
            eprintln!("{}", rows[rows.len() - 1].join("  "));
        }
    }
    let head = [
        "Beside",
        "First reclaims, ms",
        "Last reclaims, ms",
        "Slowest claim on another set, ms",
    ];
    print_table(&head, rows.clone());
    Ok(json!(rows))
}

struct Bench {
    server: Server,
    urls: Urls,
}

impl Bench {
    fn measure(&self, case: Case, size: u32) -> Result<[Option<f64>; 3]> {
        let (mut waiting, mut slowest_claim) = (size * KEYS_PER_LEASE, None);
        let began = Instant::now();
        let of_lease = |lease: u32| lease * KEYS_PER_LEASE..(lease + 1) * KEYS_PER_LEASE;
        match case {
            Case::Queued => {
                waiting = size;
                self.queue(0..size)?;
            }
            Case::LiveLeases => {
                (0..size).try_for_each(|n| {
                    self.hold(of_lease(n), Duration::from_secs(3600)).map(drop)
                })?;
                waiting = 10_000;
                self.queue(of_lease(size).start..of_lease(size).start + waiting)?;
            }
            Case::ReleasedLeases => {
                for number in 0..size {
                    let lease = self.hold(of_lease(number), Duration::from_secs(3600))?;
                    self.server
                        .http("DELETE", &format!("/leases/{lease}"), "")?;
                }
            }
            Case::LapsedLeases => {
                let deadline = began + Duration::from_millis(4) * size;
                for number in 0..size {
                    let left = deadline.checked_duration_since(Instant::now());
                    self.hold(
                        of_lease(number),
                        left.ok_or("the leases took too long to open")?,
                    )?;
                }
                slowest_claim = Some(self.claim_around(deadline)?);
            }
        }
        let [first, last] = self.drain(waiting as usize)?;
        Ok([Some(first), Some(last), slowest_claim])
    }

    /// Takes every waiting key, and returns the median time of the first and the last reclaims.
    fn drain(&self, waiting: usize) -> Result<[f64; 2]> {
        let lease = self.open_lease(Duration::from_secs(3600))?;
        let (timed, mut taken) = (TIMED.min(waiting / LIMIT / 2), HashSet::new());
        let mut take = |limit: usize| -> Result<f64> {
            let (body, began) = (json!({"lease": lease, "limit": limit}), Instant::now());
            let keys = self.post("/reclaim", &body)?["keys"].take();
            let elapsed = began.elapsed().as_secs_f64() * 1e3;
            self.post("/ack", &json!({"keys": keys}))?;
            let before = taken.len();
            taken.extend(keys.as_array().into_iter().flatten().map(Value::to_string));
            if taken.len() != before + limit {
                return Err(format!(
                    "a reclaim of {limit} gave {} more keys",
                    taken.len() - before
                )
                .into());
            }
            Ok(elapsed)
        };
        let mut medians = [0.0; 2];
        for (median, mut untimed) in medians.iter_mut().zip([0, waiting - 2 * timed * LIMIT]) {
            while untimed > 0 {
                take(untimed.min(1000))?;
                untimed = untimed.saturating_sub(1000);
            }
            let mut times = (0..timed)
                .map(|_| take(LIMIT))
                .collect::<Result<Vec<_>>>()?;
            times.sort_by(f64::total_cmp);
            *median = times.get(timed / 2).copied().unwrap_or(f64::NAN);
        }
        Ok(medians)
    }

    /// Claims on another set from just before a time until two seconds after it.
    fn claim_around(&self, time: Instant) -> Result<f64> {
        self.server
            .http("PUT", "/sets/other", r#"{"capacity": "100k"}"#)?;
        let wait = time.saturating_duration_since(Instant::now());
        std::thread::sleep(wait.saturating_sub(Duration::from_millis(200)));
        let mut slowest = Duration::ZERO;
        for number in (0..).take_while(|_| time.elapsed() < Duration::from_secs(2)) {
            let began = Instant::now();
            self.post("/sets/other/add", &json!({"key": format!("{number}")}))?;
            slowest = slowest.max(began.elapsed());
        }
        Ok(slowest.as_secs_f64() * 1e3)
    }

    fn queue(&self, numbers: Range<u32>) -> Result<()> {
        for start in numbers.clone().step_by(1000) {
            let keys = self.spell(start..numbers.end.min(start + 1000));
            self.post("/add", &json!({"keys": keys, "queue": true}))?;
        }
        Ok(())
    }

    fn hold(&self, numbers: Range<u32>, ttl: Duration) -> Result<String> {
        let lease = self.open_lease(ttl)?;
        self.post(
            "/add",
            &json!({"keys": self.spell(numbers), "lease": lease}),
        )?;
        Ok(lease)
    }

    fn open_lease(&self, ttl: Duration) -> Result<String> {
        let opened = self.post("/leases", &json!({"ttl": format!("{}ms", ttl.as_millis())}))?;
        Ok(opened["lease"]
            .as_str()
            .ok_or("no lease was opened")?
            .into())
    }

    fn spell(&self, numbers: Range<u32>) -> Vec<String> {
        let spell = |number| {
            let mut url = String::new();
            self.urls.write(number, &mut url);
            url
        };
        numbers.map(spell).collect()
    }

    fn post(&self, path: &str, body: &Value) -> Result<Value> {
        self.server.http("POST", path, &body.to_string())
    }
}
