//! The real binary on a file system that fills up. Mounting one takes root.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::script::{History, keys, server_on};
use crate::support::set::Set;
use crate::support::{Client, Reply, Server, wait_for};

const DISK_BYTES: u64 = 32 << 20;

struct SmallDisk(TempDir);

impl SmallDisk {
    fn mount() -> Self {
        let point = TempDir::new().unwrap();
        let status = Command::new("mount")
            .args(["-t", "tmpfs", "-o", &format!("size={DISK_BYTES}"), "tmpfs"])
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

    /// The bytes of the data folder's files with this extension.
    fn bytes_of(&self, extension: &str) -> u64 {
        let files = fs::read_dir(self.path("data")).unwrap().map(Result::unwrap);
        let files = files.filter(|file| file.path().extension().is_some_and(|it| it == extension));
        files
            .filter_map(|file| Some(file.metadata().ok()?.len()))
            .sum()
    }

    /// Takes all the room but `spare` bytes.
    fn fill(&self, spare: u64) {
        let mut options = File::options();
        let ballast = options.create(true).append(true).open(self.path("ballast"));
        let mut ballast = ballast.unwrap();
        let full = io::copy(&mut io::repeat(1), &mut ballast).unwrap_err();
        assert_eq!(full.kind(), ErrorKind::StorageFull);
        let length = ballast.metadata().unwrap().len();
        ballast.set_len(length.saturating_sub(spare)).unwrap();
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

/// Claims new keys in a set until the disk is full, and returns how many.
fn fill_with_keys(set: &Set) -> u32 {
    let claim = |start| set.post("/add", json!({"keys": keys("flood", start..start + 500)}));
    let mut claimed = 0;
    // A merge under way may refuse a claim a little early.
    for _ in 0..5 {
        while claim(claimed).status == 200 {
            claimed += 500;
        }
        std::thread::sleep(Duration::from_millis(200));
    }
    claimed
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

#[test]
fn a_set_can_fill_most_of_the_disk_and_each_way_of_freeing_keys_then_works() {
    let disk = SmallDisk::mount();
    let server = Server::builder().data_dir(disk.path("data")).start();
    let (set, other) = (Set::at(&[&server], "flood"), Set::at(&[&server], "default"));
    let claimed = fill_with_keys(set.create(json!({})));
    // The reserve's share is smaller on a disk of real size.
    assert!(disk.bytes_of("table") > DISK_BYTES / 100 * 80);

    let frees = |what: &str, bytes: u64, free: &dyn Fn()| {
        wait_for("a refusal", || {
            disk.fill(0);
            let keys = keys("other", (0..100).map(|_| fastrand::u32(..)));
            (other.post("/add", json!({"keys": keys})).status == 503).then_some(())
        });
        let before = disk.bytes_of("table");
        free();
        wait_for(what, || {
            (disk.bytes_of("table") + bytes < before).then_some(())
        });
        wait_for("claims", || {
            (other.post("/add", json!({"key": what})).status == 200).then_some(())
        });
    };
    frees("the space of keys", 3 << 20, &|| {
        let every_fifth = keys("flood", (0..claimed).step_by(5));
        assert_eq!(set.remove(&every_fifth), every_fifth.len());
    });
    frees("the space of a prefix", 3 << 20, &|| {
        _ = set.remove_prefix("https://host1")
    });
    frees("the space of a set", 5 << 20, &|| _ = set.delete("").ok());
}

#[test]
fn a_set_whose_keys_expire_keeps_going_on_a_disk_twice_its_size() {
    let disk = SmallDisk::mount();
    let server = Server::builder().data_dir(disk.path("data")).start();
    let set = Set::at(&[&server], "flood");
    set.create(json!({"ttl": "5s"}));
    // With about 210 bytes for each key, this rate keeps half of the disk live, or less.
    let (began, keys_per_second) = (Instant::now(), DISK_BYTES as f64 / 2.0 / 210.0 / 5.0);
    for start in (0..2 * DISK_BYTES as u32 / 210).step_by(500) {
        let due = Duration::from_secs_f64(f64::from(start) / keys_per_second);
        std::thread::sleep(due.saturating_sub(began.elapsed()));
        let body = json!({"keys": keys("flood", start..start + 500)});
        // On a busy machine, merges may fall behind for a moment.
        let answer =
            set.post_until_answered(&format!("the-batch-from-{start}"), "/check-and-add", body);
        assert_eq!(answer["new"], all_true(500));
    }
}

#[test]
fn an_upgrade_with_no_room_says_so_and_leaves_the_folder_as_it_was() {
    let disk = SmallDisk::mount();
    fs::create_dir(disk.path("data")).unwrap();
    let fixture = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/fixtures/format-1.tar.gz"
    );
    let tar = |flag| {
        let mut tar = Command::new("tar");
        assert!(
            tar.args([flag, fixture])
                .current_dir(disk.path("data"))
                .status()
                .unwrap()
                .success()
        );
        fs::read_dir(disk.path("data")).unwrap().count()
    };
    let files = tar("-xzf");
    // Too little to begin, and enough to begin but not to finish.
    for spare in [100_000, 270_000] {
        let _ = fs::remove_file(disk.path("ballast"));
        disk.fill(spare);
        let refusal = server_on(&disk.path("data")).refused();
        assert!(refusal.stderr.contains("was left as it was"), "{refusal:?}");
        assert_eq!(tar("-dzf"), files);
    }
    disk.make_room();
    History::whole().verify(&disk.start());
}

#[test]
fn claims_that_wait_for_room_leave_memory_to_the_workers() {
    let disk = SmallDisk::mount();
    let builder = Server::builder().data_dir(disk.path("data"));
    let server = builder.args(["--memory", "256MiB"]).start();
    let queue = |count: u32| {
        let keys = keys("flood", (0..count).map(|_| fastrand::u32(..)));
        let payload = || String::from_iter((0..1000).map(|_| fastrand::alphanumeric()));
        let payloads = Vec::from_iter((0..count).map(|_| payload()));
        let body = json!({"keys": keys, "queue": true, "payloads": payloads});
        server.post("/add", body)
    };
    while queue(100).status == 200 {}

    let lease = server.post("/leases", json!({"ttl": "1h"})).ok()["lease"].take();
    let work = || {
        for _ in 0..30 {
            // This needs a whole pool of memory, and so does each claim.
            let request = json!({"lease": lease, "limit": 100});
            let taken = server.post("/reclaim", request).ok();
            // Claims wait while space is being freed, and this frees too little for one to fit.
            let acked = server.post("/ack", json!({"key": taken["keys"][0]})).ok();
            assert_eq!(acked["acked"], 1);
            std::thread::sleep(Duration::from_millis(100));
        }
    };
    std::thread::scope(|scope| {
        let worker = Arc::new(scope.spawn(work));
        for _ in 0..4 {
            let worker = worker.clone();
            scope.spawn(move || {
                while !worker.is_finished() {
                    queue(1000);
                    std::thread::sleep(Duration::from_millis(200));
                }
            });
        }
    });
}

#[test]
fn a_claim_whose_payloads_take_a_sixth_of_the_disk_fits() {
    let disk = SmallDisk::mount();
    let server = Server::builder().data_dir(disk.path("data")).start();
    let count = DISK_BYTES as u32 / 6 / 1000;
    let payloads = vec!["p".repeat(1000); count as usize];
    let body = json!({"keys": keys("flood", 0..count), "queue": true, "payloads": payloads});
    let answer = server.post("/check-and-add", body).ok();
    assert_eq!(answer["new"], all_true(count));
}
