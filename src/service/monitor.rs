//! Reads the parameters of every set, for the metrics and the status page.
//!
//! Thousands of sets on a shared store take longer to ask than a scrape may last. So the sets with
//! the oldest readings are asked first, and any that are not reached in time keep their last
//! reading.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use crate::engine::{Engine, Params};

/// How long a probe or a scrape waits for the store.
pub const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

/// How many sets are asked at a time.
const AT_ONCE: usize = 64;

/// The latest reading of each set, by the set's name.
#[derive(Default)]
pub struct LatestParams {
    readings: Mutex<HashMap<String, Reading>>,
}

struct Reading {
    taken_at: Instant,
    params: Params,
}

impl LatestParams {
    /// Each set's name and parameters, sorted by name. A store that is down gives no sets.
    pub async fn of_each_set(&self, engine: &dyn Engine) -> Vec<(String, Params)> {
        let deadline = sleep(PROBE_TIMEOUT);
        let Ok(Ok(sets)) = timeout(PROBE_TIMEOUT, engine.sets()).await else {
            return Vec::new();
        };
        // The engine lists the sets by name, so these can be searched.
        let names = Vec::from_iter(sets.iter().map(|set| set.settings().name));

        // Ask until the deadline. A set that has no reading yet sorts first.
        let mut oldest_first = Vec::from_iter(0..sets.len());
        oldest_first.sort_by_cached_key(|&at| self.last_read_at(&names[at]));
        let answers: Vec<_> = stream::iter(oldest_first)
            .map(|at| {
                let set = sets[at].clone();
                async move { (at, set.params().await) }
            })
            .buffer_unordered(AT_ONCE)
            .take_until(deadline)
            .collect()
            .await;

        // Forget the sets that are gone or failed, and every set if none answered.
        let mut readings = self.readings.lock();
        let is_up = answers.iter().any(|(_, params)| params.is_ok());
        readings.retain(|name, _| is_up && names.binary_search(name).is_ok());
        for (at, answer) in answers {
            if let Ok(params) = answer {
                let taken_at = Instant::now();
                readings.insert(names[at].clone(), Reading { taken_at, params });
            } else {
                readings.remove(&names[at]);
            }
        }

        let mut latest = Vec::new();
        for (name, set) in names.into_iter().zip(sets) {
            let Some(reading) = readings.get(&name) else {
                continue;
            };
            let params = Params {
                // This process counts the traffic itself, so that figure is never old.
                traffic: set.counters().traffic(),
                ..reading.params.clone()
            };
            latest.push((name, params));
        }
        latest
    }

    fn last_read_at(&self, name: &str) -> Option<Instant> {
        self.readings
            .lock()
            .get(name)
            .map(|reading| reading.taken_at)
    }
}
