//! The servers that a case runs on.

use std::sync::{Arc, Once};

use parking_lot::Mutex;

use crate::support::sample::Sample;
use crate::support::set::Set;
use crate::support::stores;
use crate::support::{Builder, Server};

pub const MAX_ATTEMPTS: u32 = 3;

pub struct Deployment {
    /// Consecutive requests go to different ones.
    servers: Vec<Server>,
    /// The shared store, if there is one. It stops after the servers.
    _store: Box<dyn Send + Sync>,
}

impl Deployment {
    pub fn embedded() -> Self {
        Self {
            servers: vec![start(Server::builder())],
            _store: Box::new(()),
        }
    }

    pub fn on(store: stores::Builder, partitions: u16, servers: usize) -> Self {
        let (store, partitions) = (store.start(), partitions.to_string());
        let builder = stores::server_on_store(&store).args(["--store-partitions", &partitions]);
        Self {
            servers: (0..servers).map(|_| start(builder.clone())).collect(),
            _store: Box::new(store),
        }
    }

    pub fn restart_and_verify(mut self) {
        let server = &mut self.servers[0];
        let sample = Sample::write(server);
        server.restart();
        sample.verify(server);
        assert!(server.terminate().success());
        server.restart();
        sample.verify(server);
        sample.finish_its_work(server);
    }
}

fn start(builder: Builder) -> Server {
    let attempts = MAX_ATTEMPTS.to_string();
    let flags = ["--max-attempts", &attempts, "--overload-timeout", "60s"];
    builder.args(flags).start()
}

/// A cluster takes seconds to start, so the latest deployment is kept for the next test. Tests run
/// in order of name, which starts with the deployment's.
static LATEST: Mutex<Option<(&str, Arc<Deployment>)>> = Mutex::new(None);

/// Runs a case on a set that is named after it.
pub fn run(name: &'static str, start: fn() -> Deployment, set: &str, case: fn(&Set)) {
    stop_at_exit();
    let deployment = {
        let mut latest = LATEST.lock();
        latest.take_if(|(running, _)| *running != name);
        let (_, deployment) = latest.get_or_insert_with(|| (name, Arc::new(start())));
        deployment.clone()
    };
    case(&Set::at(&Vec::from_iter(&deployment.servers), set));
}

fn stop_at_exit() {
    extern "C" fn stop() {
        LATEST.lock().take();
    }
    static REGISTERED: Once = Once::new();
    // SAFETY: `stop` lives as long as the program, and a panic in it aborts instead of unwinding.
    REGISTERED.call_once(|| assert_eq!(unsafe { libc::atexit(stop) }, 0));
}
