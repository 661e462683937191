//! Reads the parameters of every set, for the metrics and the status page.
//!
//! Thousands of sets on a shared store take longer to ask than a scrape may last. So those with the
//! oldest readings are asked first, and the rest keep their last.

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

#[derive(Default)]
pub struct Readings(Mutex<HashMap<String, (Instant, Params)>>);

impl Readings {
    /// By name. A store that is down gives no sets.
    pub async fn of_each_set(&self, engine: &dyn Engine) -> Vec<(String, Params)> {
        let deadline = sleep(PROBE_TIMEOUT);
        let Ok(Ok(sets)) = timeout(PROBE_TIMEOUT, engine.sets()).await else {
            return Vec::new();
        };
        let names = Vec::from_iter(sets.iter().map(|set| set.settings().name));
        let mut order = Vec::from_iter(0..sets.len());
        order.sort_by_cached_key(|&at| Some(self.0.lock().get(&names[at])?.0));
        let asking = stream::iter(order).map(|at| {
            let set = sets[at].clone();
            async move { (at, set.params().await) }
        });
        let answers: Vec<_> = (asking.buffer_unordered(AT_ONCE).take_until(deadline))
            .collect()
            .await;

        let mut readings = self.0.lock();
        let is_up = answers.iter().any(|(_, params)| params.is_ok());
        readings.retain(|name, _| is_up && names.binary_search(name).is_ok());
        for (at, params) in answers {
            match params {
                Ok(params) => readings.insert(names[at].clone(), (Instant::now(), params)),
                Err(_) => readings.remove(&names[at]),
            };
        }
        let latest = names.into_iter().zip(sets).filter_map(|(name, set)| {
            let params = Params {
                // This process counts it, so it is never old.
                traffic: set.counters().traffic(),
                ..readings.get(&name)?.1.clone()
            };
            Some((name, params))
        });
        latest.collect()
    }
}
