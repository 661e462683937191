//! All that a run consists of, and the bounds that hold at every moment of it.

use std::fs;

use fastrand::Rng;
use firstseen::Result;
use serde_json::Value;

use crate::client::Client;
use crate::machine;
use crate::plan::Plan;
use crate::race::Race;
use crate::server::{DATA, Server};

const MOST_RUNS: usize = 64;

/// The heap of the server and the clients together. Memtables, filters and indexes are mapped.
const MOST_HEAP_BYTES: u64 = 48 << 20;

pub struct World {
    pub plan: Plan,
    pub rng: Rng,
    pub server: Server,
    pub clients: Vec<Client>,
    pub race: Race,
    /// Whether a read has failed. Runs under a block that cannot be read do not count.
    pub has_failed_reads: bool,
    /// Whether another program may have taken the room of flushes and merges.
    pub is_robbed: bool,
}

impl World {
    pub fn new(plan: Plan, server: Server, mut rng: Rng) -> Self {
        let client = |number| Client::new(number, plan, rng.fork());
        Self {
            clients: (0..plan.clients).map(client).collect(),
            race: Race::new(plan),
            plan,
            rng,
            server,
            has_failed_reads: false,
            is_robbed: false,
        }
    }

    pub fn start_unless_running(&mut self) -> Result<()> {
        if self.server.connection().is_none() {
            self.server.start()?;
            for client in &mut self.clients {
                client.note_start();
            }
        }
        Ok(())
    }
}

pub fn check_bounds(has_failed_reads: bool, is_robbed: bool) {
    let runs = runs().len();
    let most_runs = if has_failed_reads {
        3 * MOST_RUNS
    } else {
        MOST_RUNS
    };
    assert!(runs <= most_runs, "there are {runs} runs");

    let heap = machine::heap_peak();
    assert!(heap <= MOST_HEAP_BYTES, "the heap reached {heap} bytes");

    let starved = machine::with(|machine| std::mem::take(&mut machine.disk.starved_writes));
    assert!(starved == 0 || is_robbed, "a flush or a merge had no room");
}

/// The manifest's extents, by run, newest first.
pub fn runs() -> Vec<Vec<Value>> {
    let Ok(manifest) = fs::read_to_string(format!("{DATA}/manifest")) else {
        return Vec::new();
    };
    let mut manifest: Value = serde_json::from_str(manifest.lines().nth(1).unwrap()).unwrap();
    serde_json::from_value(manifest["runs"].take()).unwrap()
}
