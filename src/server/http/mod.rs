//! The HTTP API over an engine. No dedup logic lives here.
//!
//! ```text
//! server    accepts, caps connections, TLS, timeouts, drains at shutdown
//!   gate    access -> receive (the body, under the budget) -> router -> metrics and the log
//!     routes    call -> batch (budget, parse) -> engine -> JSON
//! ```

mod access;
mod batch;
pub(super) mod budget;
mod call;
pub(super) mod gate;
mod json;
pub(super) mod metrics;
mod operation;
mod parse;
mod problem;
mod receive;
mod routes;

use std::sync::Arc;
use std::time::Duration;

use prometheus_client::metrics::histogram::Histogram;
use tokio::sync::Semaphore;

use crate::cli::config::{Credentials, Settings};
use crate::engine::Engine;
use crate::{Error, Result};

/// How long a probe or a scrape waits for the store.
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

/// How many exports and backups may run at once. Each holds buffers and a view of the store.
const MAX_STREAMS: usize = 8;

/// All that handlers share.
pub struct App {
    engine: Arc<dyn Engine>,
    pub(super) settings: Settings,
    access: access::Access,
    budget: budget::Budget,
    streams: Arc<Semaphore>,
    pub(super) metrics: metrics::Metrics,
}

impl App {
    /// `commit_seconds` is the histogram that the engine was opened with.
    pub fn new(
        engine: Arc<dyn Engine>,
        commit_seconds: Histogram,
        settings: Settings,
        tokens: Credentials,
    ) -> Self {
        let in_flight = settings.max_in_flight_bytes.0 as usize;
        Self {
            engine,
            access: access::Access::new(&settings, tokens),
            budget: budget::Budget::new(in_flight, settings.overload_timeout.0),
            streams: Arc::new(Semaphore::new(MAX_STREAMS)),
            metrics: metrics::Metrics::new(commit_seconds),
            settings,
        }
    }

    async fn ready(&self) -> Result<()> {
        let silent = |_| Error::Unavailable("the store does not answer: check its health".into());
        (tokio::time::timeout(PROBE_TIMEOUT, self.engine.ready()).await).map_err(silent)?
    }
}
