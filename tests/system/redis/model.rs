//! The model runs on the Redis engine, on real servers, whose clocks the shim moves.

use std::cell::Cell;
use std::time::Duration;

use firstseen::internals::engine::redis::{RedisEngine, RedisOptions};
use firstseen::internals::engine::{Engine, EngineOptions};
use firstseen::internals::util::{Clock, Millis, SteadyClock, millis};

use crate::support::model_run::{Subject, run};
use crate::support::rig::MAX_ATTEMPTS;
use crate::support::shim::Shim;
use crate::support::stores::{Builder, Kind, Store};
use crate::support::wait_for;

struct Servers {
    /// They take turns.
    engines: Vec<RedisEngine>,
    turn: Cell<usize>,
    options: RedisOptions,
    store: Store,
    shim: Shim,
    started: Millis,
    skipped: Duration,
}

impl Servers {
    async fn start(store: Builder, partitions: u16, servers: usize) -> Self {
        let (shim, started) = (Shim::create(), SteadyClock::default().now());
        let mut subject = Self {
            engines: Vec::new(),
            turn: Cell::new(0),
            options: RedisOptions {
                partitions: Some(partitions),
                timeout: Duration::from_secs(60),
                ..RedisOptions::default()
            },
            store: store.env(shim.clock_variables()).start(),
            shim,
            started,
            skipped: Duration::ZERO,
        };
        for _ in 0..servers {
            subject.add_server().await;
        }
        subject
    }

    async fn add_server(&mut self) {
        let options = EngineOptions {
            max_attempts: MAX_ATTEMPTS,
            ..EngineOptions::default()
        };
        let engine = RedisEngine::connect(&self.store.url, self.options.clone(), options);
        self.engines.push(engine.await.unwrap());
    }
}

impl Subject for Servers {
    const IS_SHARED: bool = true;

    fn engine(&self) -> &dyn Engine {
        self.turn.update(|turn| turn + 1);
        &self.engines[self.turn.get() % self.engines.len()]
    }

    fn now(&self) -> Millis {
        self.started + millis(self.skipped)
    }

    fn advance(&mut self, by: Duration) {
        self.skipped += by;
        self.shim.shift_clock(self.skipped.as_secs() as i64);
        // Valkey counts on from its last reading of the wall clock, for up to a second.
        for node in &self.store.nodes {
            wait_for("the store's clock to move", || {
                let (seconds, _micros): (u64, u64) = node.ask(&["TIME"]);
                (seconds >= self.now() / 1000).then_some(())
            });
        }
    }

    async fn restart(&mut self, clean: bool) {
        let oldest = self.engines.remove(0);
        if clean {
            oldest.close().await.unwrap();
        }
        drop(oldest);
        self.add_server().await;
    }
}

#[tokio::test]
async fn redis() {
    let subject = Servers::start(Store::builder(Kind::Redis), 1, 1).await;
    run(subject, "bytes", "cuckoo").await;
}

#[tokio::test]
async fn kvrocks() {
    let subject = Servers::start(Store::builder(Kind::Kvrocks), 2, 1).await;
    run(subject, "integer", "bitmap").await;
}

#[tokio::test]
async fn kvrocks_through_two_servers() {
    let subject = Servers::start(Store::builder(Kind::Kvrocks), 2, 2).await;
    run(subject, "bytes", "counting").await;
}

#[tokio::test]
async fn valkey_cluster_through_two_servers() {
    // A jump of the clock must not pass for a node's silence.
    let cluster =
        (Store::builder(Kind::Valkey).cluster(2)).set("cluster-node-timeout", "1000000000");
    run(Servers::start(cluster, 4, 2).await, "bytes", "bloom").await;
}
