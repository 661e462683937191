//! The real binary on a file system that fills up. Mounting one takes root, so this is a test
//! binary of its own.

#[path = "../support/mod.rs"]
pub mod support;

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use support::script::{History, keys, server_on};
use support::{Client, Reply, Server, wait_for};

struct SmallDisk(TempDir);

impl SmallDisk {
    fn mount() -> Self {
        let point = TempDir::new().unwrap();
        let status = Command::new("mount")
            .args(["-t", "tmpfs", "-o", "size=32m", "tmpfs"])
            .arg(point.path())
            .status();
        assert!(status.unwrap().success(), "mounting a tmpfs takes root");
        Self(point)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn start(&self) -> Server {
        server_on(&self.path("data")).start()
    }

    /// Takes all the room but `spare` bytes.
    fn fill(&self, spare: u64) {
        let mut options = File::options();
        let ballast = options.create(true).append(true).open(self.path("ballast"));
        let mut ballast = ballast.unwrap();
        let full = io::copy(&mut io::repeat(1), &mut ballast).unwrap_err();
        assert_eq!(full.kind(), ErrorKind::StorageFull);
        let length = ballast.metadata().unwrap().len();
        ballast.set_len(length - spare).unwrap();
    }

    fn make_room(&self) {
        fs::remove_file(self.path("ballast")).unwrap();
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("-l").arg(self.0.path()).status();
    }
}

const BATCH: u32 = 100;

/// Batches claimed in a set of their own, beside the script's.
struct Flood {
    acknowledged: u32,
}

impl Flood {
    fn after_script(client: &Client) -> Self {
        History::default().run(client).unwrap();
        client.put("/sets/flood", json!({"capacity": 10_000})).ok();
        Self { acknowledged: 0 }
    }

    fn claim_next(&mut self, client: &Client) -> Reply {
        let first = self.acknowledged;
        let client = client.with_header("idempotency-key", &format!("the-batch-from-{first}"));
        let body = json!({"keys": keys("flood", first..first + BATCH)});
        let reply = client.post("/sets/flood/check-and-add", body);
        if reply.status != 503 {
            assert_eq!(reply.ok()["new"], all_true(BATCH));
            self.acknowledged += BATCH;
        }
        reply
    }

    fn until_refused(&mut self, client: &Client) {
        let refusal = wait_for("the disk to fill", || {
            Some(self.claim_next(client)).filter(|reply| reply.status == 503)
        });
        assert!(refusal.header("retry-after").is_some());
        assert!(refusal.text().contains("No space"), "{}", refusal.text());
    }

    /// Leaves the disk with no room at all, whatever the server frees by cleaning up.
    fn until_stuck(&mut self, client: &Client, disk: &SmallDisk) {
        wait_for("/readyz to fail", || {
            disk.fill(0);
            self.until_refused(client);
            (client.get("/readyz").status == 503).then_some(())
        });
        assert_eq!(client.get("/healthz").status, 200);
    }

    fn resume(&mut self, client: &Client) {
        wait_for("/readyz to pass", || {
            (client.get("/readyz").status == 200).then_some(())
        });
        let goal = self.acknowledged + 10 * BATCH;
        wait_for("claims to succeed", || {
            self.claim_next(client);
            (self.acknowledged == goal).then_some(())
        });
        let params = client.get("/sets/flood/params").ok();
        assert_eq!(params["count"], self.acknowledged);
        self.verify(client);
    }

    fn verify(&self, client: &Client) {
        History::whole().verify(client);
        let body = json!({"keys": keys("flood", 0..self.acknowledged)});
        let answer = client.post("/sets/flood/check", body).ok();
        assert!(answer["present"] == all_true(self.acknowledged));
    }
}

fn all_true(count: u32) -> Value {
    json!(vec![true; count as usize])
}

#[test]
fn a_full_disk_refuses_writes_serves_reads_and_recovers_unaided() {
    let disk = SmallDisk::mount();
    let mut server = disk.start();
    let mut flood = Flood::after_script(&server);
    // With other room to spare, another write is the one that fails.
    for spare in [0, 40_000, 100_000, 400_000] {
        disk.fill(spare);
        flood.until_refused(&server);
        flood.until_stuck(&server, &disk);
        flood.verify(&server);
        disk.make_room();
        flood.resume(&server);
    }
    server.restart();
    flood.verify(&server);
}

fn restart_on_a_full_disk(stop: fn(&mut Server)) {
    let disk = SmallDisk::mount();
    let mut server = disk.start();
    let mut flood = Flood::after_script(&server);
    disk.fill(100_000);
    flood.until_refused(&server);
    flood.until_stuck(&server, &disk);
    stop(&mut server);
    disk.fill(0);

    let mut server = disk.start();
    flood.verify(&server);
    flood.until_stuck(&server, &disk);
    disk.make_room();
    flood.resume(&server);
    server.restart();
    flood.verify(&server);
}

#[test]
fn a_killed_server_starts_on_a_full_disk() {
    restart_on_a_full_disk(Server::kill);
}

#[test]
fn a_stopped_server_starts_on_a_full_disk() {
    restart_on_a_full_disk(|server| assert!(server.terminate().code().is_some()));
}

#[test]
fn a_first_start_on_a_full_disk_says_so_and_spoils_nothing() {
    let disk = SmallDisk::mount();
    disk.fill(0);
    let refusal = server_on(&disk.path("data")).refused();
    assert!(refusal.stderr.contains("No space"), "{refusal:?}");
    disk.make_room();
    let server = disk.start();
    Flood::after_script(&server).resume(&server);
}
