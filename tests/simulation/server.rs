//! Starts, stops, verifies and repairs the store, and passes requests to it.

use std::mem::ManuallyDrop;
use std::path::Path;
use std::sync::Arc;

use firstseen::internals::engine::embedded::{self, EmbeddedEngine};
use firstseen::internals::engine::{Engine, EngineOptions};
use firstseen::internals::util::SteadyClock;
use firstseen::{Error, Result};
use tokio::runtime::{Builder, Handle, Runtime};

use crate::machine::{self, on_server};
use crate::plan::Plan;

pub const DATA: &str = "/data";

pub struct Server {
    options: EngineOptions,
    /// A stopped server's parts are never dropped, as that would run its code.
    running: Option<ManuallyDrop<(Connection, Runtime)>>,
}

/// A way to one life of the server.
pub struct Connection {
    engine: Arc<EmbeddedEngine>,
    runtime: Handle,
    /// The number of stops before this life.
    stops: u64,
}

fn stops() -> u64 {
    machine::with(|machine| machine.stops)
}

impl Server {
    /// This reads the real machine's memory, so it comes before the simulated one starts.
    pub fn new(plan: Plan) -> Self {
        let mut options = EngineOptions::with_memory(128 << 20);
        options.cache_memory = 64 << 10;
        options.write_buffer = plan.write_buffer;
        options.write_buffer_per_thread = 1;
        options.index_memory = plan.index_memory;
        options.requests.largest = 2 << 20;
        options.max_attempts = u32::MAX;
        Self {
            options,
            running: None,
        }
    }

    pub fn connection(&self) -> Option<&Connection> {
        let (connection, _) = &**self.running.as_ref()?;
        connection.is_alive().then_some(connection)
    }

    pub fn start(&mut self) -> Result<()> {
        assert!(self.connection().is_none());
        machine::reset_heap_peak();
        let options = self.options();
        let stops = stops();
        let start = move || {
            let engine = Arc::new(EmbeddedEngine::open(Path::new(DATA), options)?);
            let mut builder = Builder::new_multi_thread();
            let runtime = builder.worker_threads(1).enable_time().build().unwrap();
            let connection = Connection {
                engine,
                runtime: runtime.handle().clone(),
                stops,
            };
            Ok(ManuallyDrop::new((connection, runtime)))
        };
        let started = on_server(stops, start).unwrap_or_else(|| Err(stopped()));
        tell!("start: {:?}", started.as_ref().map(|_| ()));
        self.running = Some(started?);
        Ok(())
    }

    pub fn stop(&mut self) {
        if let Some(connection) = self.connection() {
            connection.close();
        }
    }

    pub fn repair(&mut self) -> Result<Vec<String>> {
        self.stop();
        let options = self.options();
        let repair = move || embedded::repair(Path::new(DATA), options, false, &|_, _| {});
        let report = on_server(stops(), repair).unwrap_or_else(|| Err(stopped()));
        tell!("repair: {report:.300?}");
        report
    }

    pub fn stop_and_verify(&mut self) {
        self.stop();
        let verify = || embedded::verify(Path::new(DATA), &|_, _| {});
        assert_eq!(on_server(stops(), verify), Some(Ok(Vec::new())));
    }

    fn options(&self) -> EngineOptions {
        EngineOptions {
            clock: Arc::new(SteadyClock::default()),
            ..self.options.clone()
        }
    }
}

impl Connection {
    pub fn is_alive(&self) -> bool {
        stops() == self.stops
    }

    /// Stops the server cleanly, unless a fault stops it first.
    pub fn close(&self) {
        let closed = self.call(|engine| async move { engine.close().await });
        tell!("stop: {closed:?}");
        machine::with(|machine| machine.stop_server(machine::Stop::Kill));
    }

    pub fn call<T: Send + 'static, F: Future<Output = Result<T>>>(
        &self,
        request: impl FnOnce(Arc<EmbeddedEngine>) -> F + Send + 'static,
    ) -> Result<T> {
        let (engine, runtime) = (self.engine.clone(), self.runtime.clone());
        let answer = on_server(self.stops, move || runtime.block_on(request(engine)));
        let answer = answer.unwrap_or_else(|| Err(stopped()));
        if let Err(error) = &answer {
            assert!(!error.to_string().contains("malformed"), "{error}");
        }
        answer
    }
}

fn stopped() -> Error {
    Error::Unavailable("the server was stopped".into())
}
