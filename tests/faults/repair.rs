//! Damage in a folder with many blocks: what the server still does, and what `repair` brings back.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use firstseen::internals::engine::embedded::schema::Space;
use firstseen::internals::lsm::wal::FRAME_HEADER;
use firstseen::internals::lsm::{OrderedMap, WriteBatch};
use serde_json::json;
use tempfile::TempDir;

use super::folder::{Folder, Stop, run};
use crate::support::script::{keys, server_on};
use crate::support::set::Set;
use crate::support::{Server, wait_for};

const KEYS: u32 = 6000;

/// A folder whose set `default` has `KEYS` keys, nearly all of them in tables.
fn large_folder() -> TempDir {
    let data = TempDir::new().unwrap();
    let mut server = server_on(data.path()).start();
    Set::at(&[&server], "other")
        .create(json!({}))
        .claim(["kept"]);
    add(&server, "default", 0..KEYS);
    Stop::Clean.apply(&mut server);
    data
}

fn add(server: &Server, set: &str, numbers: std::ops::Range<u32>) {
    for start in numbers.step_by(200) {
        let new = Set::at(&[server], set).claim(keys("default", start..start + 200));
        assert_eq!(new, [true; 200]);
    }
}

/// Changes the middle of the table that has the key of this number.
pub fn harm_table(data: &Path, number: u32, harm: impl FnOnce(&mut [u8])) -> PathBuf {
    let key = keys("default", [number]).remove(0);
    let tail = &key.as_bytes()[key.len() - 100..];
    let folder = Folder::read(data);
    let manifest = fs::read_to_string(data.join("manifest")).unwrap();
    for name in folder.named("table") {
        let id: u64 = name.file_stem().unwrap().to_str().unwrap().parse().unwrap();
        let mut bytes = folder.files[name].clone();
        let found = bytes.windows(tail.len()).position(|window| window == tail);
        // A merge that was stopped leaves a key in two tables, of which one is cut.
        let listed = manifest.split_once(&format!(r#""id":{id},"#));
        let is_whole = listed
            .is_some_and(|(_, rest)| rest.split_once(r#""cut":"#).unwrap().1.starts_with("false"));
        if let Some(at) = found.filter(|_| is_whole) {
            harm(&mut bytes[at..at + 100]);
            fs::write(data.join(name), bytes).unwrap();
            return data.join(name);
        }
    }
    harm_table(data, number + 97, harm)
}

/// The numbers below `KEYS` that get a 503. All others must be present.
fn refused_keys(server: &Server, file: &Path) -> BTreeSet<u32> {
    let check = |numbers: std::ops::Range<u32>| {
        let reply = server.post("/check", json!({"keys": keys("default", numbers.clone())}));
        if reply.status == 503 {
            assert!(reply.text().contains(file.to_str().unwrap()), "{reply:?}");
            return false;
        }
        assert_eq!(reply.ok()["present"], json!(vec![true; numbers.len()]));
        true
    };
    let hundreds = (0..KEYS)
        .step_by(100)
        .filter(|&start| !check(start..start + 100));
    (hundreds
        .flat_map(|start| start..start + 100)
        .filter(|&n| !check(n..n + 1)))
    .collect()
}

fn absent_keys(server: &Server) -> BTreeSet<u32> {
    let present = Set::at(&[server], "default").check(keys("default", 0..KEYS));
    (0..KEYS).filter(|&n| !present[n as usize]).collect()
}

#[test]
fn a_damaged_block_fails_only_the_requests_that_need_it_and_costs_only_its_keys() {
    let data = large_folder();
    let file = harm_table(data.path(), 1000, |bytes| bytes.fill(0));
    let name = file.file_name().unwrap().to_str().unwrap();
    let mut server = server_on(data.path()).start();
    let refused = refused_keys(&server, &file);
    assert!((1..=20).contains(&refused.len()), "{refused:?}");

    // Enough for merges to go around the block, again and again.
    add(&server, "other", 0..3 * KEYS);
    server.restart();
    let metric = format!("firstseen_damaged_blocks{{file=\"{name}\"}} ");
    wait_for("the metric", || {
        server
            .get("/metrics")
            .text()
            .contains(&metric)
            .then_some(())
    });
    assert_eq!(refused_keys(&server, &file), refused);
    assert_eq!(server.get("/readyz").status, 200);
    assert!(server.logs().contains(name));
    assert!(
        server.get("/params").ok()["damage"][0]
            .as_str()
            .unwrap()
            .contains(name)
    );
    assert!(server.get("/sets/other/params").ok()["damage"].is_null());
    assert!(server.get("/export").text().contains("firstseen repair"));
    wait_for("the runs to be few", || {
        let manifest = fs::read_to_string(data.path().join("manifest")).unwrap();
        (manifest.matches("[{").count() < 16).then_some(())
    });

    assert!(run("repair", data.path()).1.contains("in use"));
    server.kill();
    let (code, said) = run("verify", data.path());
    assert!(code == 1 && said.contains(name), "{said}");
    let (code, said) = run("repair", data.path());
    assert!(
        code == 0 && said.contains(r#"the set "default" may have lost keys from "https://"#),
        "{said}"
    );
    let dropped = format!("dropped {} keys of the set \"default\"", refused.len());
    assert!(said.contains(&dropped), "{said}");
    let kept = data.path().join("damaged");
    assert!(kept.join(name).exists() && kept.join("report.txt").exists());
    assert_eq!(run("verify", data.path()).0, 0);

    server.restart();
    assert_eq!(absent_keys(&server), refused);
    assert_eq!(
        server.get("/params").ok()["count"],
        KEYS as usize - refused.len()
    );
    assert_eq!(server.get("/sets/other/params").ok()["count"], 3 * KEYS + 1);
}

fn queued_folder() -> TempDir {
    let data = TempDir::new().unwrap();
    let mut server = server_on(data.path()).start();
    let set = Set::at(&[&server], "default");
    keys("default", 0..2000)
        .chunks(200)
        .for_each(|keys| _ = set.queue(keys));
    Stop::Clean.apply(&mut server);
    data
}

/// Reclaims and acknowledges all that it can, and returns how many keys that was.
fn work_off(server: &Server) -> u64 {
    let (set, mut done) = (Set::at(&[server], "default"), 0);
    let lease = set.lease("1h");
    while let work @ [_, ..] = &set.reclaim(&lease, 100)[..] {
        done += set.ack(work).as_u64().unwrap();
    }
    done
}

#[test]
fn a_queue_is_worked_off_around_a_damaged_block_and_a_repair_brings_the_rest_back() {
    let data = queued_folder();
    // Each key has a row and an entry in the queue; this finds one of them.
    harm_table(data.path(), 525, |bytes| bytes.fill(0));
    let mut server = server_on(data.path()).start();
    let before = work_off(&server);
    assert!((1980..2000).contains(&before), "{before}");
    server.kill();
    assert_eq!(run("repair", data.path()).0, 0);
    server.restart();
    assert_eq!(before + work_off(&server), 2000);
}

#[test]
fn counts_and_a_queue_that_disagree_with_the_keys_are_found_and_mended() {
    for (space, complaint) in [
        (Space::Counts, "counts 0 keys, and has 2000"),
        (Space::Unfinished, "queue and leases"),
        (Space::HolderCount, "queue and leases"),
    ] {
        let data = queued_folder();
        let store = crate::engine::store::open(data.path(), 1 << 20).unwrap();
        let mut batch = WriteBatch::default();
        let first = store.snapshot().scan(&[space as u8]).next();
        batch.delete(&first.unwrap().unwrap().0);
        store.commit(&batch).unwrap();
        drop(store);

        for (command, wanted) in [("verify", 1), ("repair", 0)] {
            let (code, said) = run(command, data.path());
            assert!(code == wanted && said.contains(complaint), "{said}");
        }
        assert_eq!(run("verify", data.path()).0, 0);
        let server = server_on(data.path()).start();
        assert_eq!(server.get("/params").ok()["count"], 2000);
        assert_eq!(work_off(&server), 2000);
    }
}

#[test]
fn a_lost_first_block_costs_no_set_its_settings() {
    let data = large_folder();
    let folder = Folder::read(data.path());
    for name in folder.named("table") {
        let mut bytes = folder.files[name].clone();
        if memchr::memmem::find(&bytes[..30], b"next-set").is_some() {
            bytes[..30].fill(0);
            fs::write(data.path().join(name), bytes).unwrap();
        }
    }
    assert!(
        server_on(data.path())
            .refused()
            .stderr
            .contains("firstseen repair")
    );
    assert_eq!(run("repair", data.path()).0, 0);
    let server = server_on(data.path()).start();
    assert!(absent_keys(&server).len() < 20);
    assert_eq!(Set::at(&[&server], "other").check(["kept"]), [true]);
    assert_eq!(
        server.get("/sets").ok()["sets"].as_array().unwrap().len(),
        2
    );
}

#[test]
fn the_scrub_finds_damage_that_no_request_has_met() {
    let data = large_folder();
    harm_table(data.path(), 4000, |bytes| bytes[0] ^= 1);
    let server = server_on(data.path()).start();
    wait_for("the metric", || {
        server
            .get("/metrics")
            .text()
            .contains("firstseen_damaged_blocks{file")
            .then_some(())
    });
}

#[test]
fn one_flipped_bit_costs_no_key() {
    let data = large_folder();
    harm_table(data.path(), 2000, |bytes| bytes[7] ^= 16);
    let (code, said) = run("repair", data.path());
    assert!(code == 0 && said.contains("cost no key"), "{said}");
    assert_eq!(
        absent_keys(&server_on(data.path()).start()),
        BTreeSet::new()
    );
}

#[test]
fn a_damaged_index_filter_or_directory_heals_under_the_running_server() {
    let data = large_folder();
    let folder = Folder::read(data.path());
    for (nth, name) in folder.named("table").enumerate() {
        let mut bytes = folder.files[name].clone();
        // The directory is last, and a table of this size has under 100 bytes of it.
        let at = bytes.len() - [1, 60][nth % 2];
        bytes[at] ^= 0xff;
        fs::write(data.path().join(name), bytes).unwrap();
    }
    assert_eq!(run("verify", data.path()).0, 1);
    let mut server = server_on(data.path()).start();
    assert_eq!(absent_keys(&server), BTreeSet::new());
    wait_for("the tables to be written again", || {
        let mut old = folder.named("table");
        old.all(|name| !data.path().join(name).exists())
            .then_some(())
    });
    server.kill();
    assert_eq!(run("verify", data.path()).0, 0);
}

#[test]
fn a_damaged_frame_is_not_taken_for_a_torn_one_when_sound_ones_follow() {
    let data = TempDir::new().unwrap();
    let mut server = server_on(data.path()).start();
    let (log, mark) = (
        data.path().join("0000000000000001.log"),
        data.path().join("mark"),
    );
    // A power cut may leave the mark as it is now.
    let old_mark = fs::read(&mark).unwrap();
    let names = Vec::from_iter((0..11).map(|n| format!("key-{n:02}")));
    names
        .iter()
        .for_each(|key| _ = Set::at(&[&server], "default").claim([key]));
    server.kill();
    let sound = fs::read(&log).unwrap();
    let frame = FRAME_HEADER + u32::from_le_bytes(*sound.first_chunk().unwrap()) as usize;

    // In its length, and in its body.
    for at in [frame, frame + 25] {
        let mut bytes = sound.clone();
        bytes[at..at + 2].fill(0xaa);
        let mut folder = Folder::read(data.path());
        folder.files.insert(log.file_name().unwrap().into(), bytes);
        folder.files.insert("mark".into(), old_mark.clone());
        let data = folder.write();
        let refusal = server_on(data.path()).refused();
        assert!(refusal.stderr.contains("1.log is damaged"), "{refusal:?}");
        let (code, said) = run("repair", data.path());
        assert!(code == 0 && said.contains("commit 2"), "{said}");
        let server = server_on(data.path()).start();
        let present = Set::at(&[&server], "default").check(&names);
        assert_eq!(present, Vec::from_iter((0..11).map(|n| n > 0)));
        assert_eq!(server.get("/params").ok()["count"], 10);
    }
}

#[test]
fn a_lock_on_the_mark_alone_keeps_a_server_out() {
    let data = Folder::left_by(Stop::Clean).write();
    let mark = File::options()
        .write(true)
        .open(data.path().join("mark"))
        .unwrap();
    mark.try_lock().unwrap();
    assert!(server_on(data.path()).refused().stderr.contains("in use"));
    mark.unlock().unwrap();
    let _server = server_on(data.path()).start();
    assert!(mark.try_lock().is_err());
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod with_shim {
    use super::*;
    use crate::support::shim::Shim;

    #[test]
    fn a_read_error_names_the_file_and_passes_with_its_cause() {
        let shim = Shim::holding(large_folder().path());
        let file = harm_table(shim.data(), 3000, |_| {});
        let server = shim.server().start();
        shim.fail_reads_of(Some(&file));
        let refusal = server.post("/check", json!({"keys": keys("default", 0..KEYS)}));
        let text = refusal.text();
        assert!(
            text.contains(file.to_str().unwrap()) && text.contains("Input/output"),
            "{text}"
        );
        assert_eq!(server.get("/readyz").status, 200);
        shim.fail_reads_of(None);
        assert_eq!(absent_keys(&server), BTreeSet::new());
    }

    #[test]
    fn a_repair_that_is_cut_short_at_any_step_can_be_run_again() {
        let data = large_folder();
        harm_table(data.path(), 1000, |bytes| bytes.fill(0));
        let mut outcomes = BTreeSet::new();
        for change in (1..).step_by(crate::support::setting("CRASH_STRIDE", 3)) {
            let shim = Shim::holding(data.path());
            shim.crash_at(change);
            let mut repair = shim.command();
            let first = repair
                .args(["repair", "--data-dir"])
                .arg(shim.data())
                .output()
                .unwrap();
            assert_eq!(run("repair", shim.data()).0, 0);
            let report = fs::read_to_string(shim.data().join("damaged/report.txt")).unwrap();
            assert!(report.contains("may have lost keys from"), "{report}");
            let server = server_on(shim.data()).start();
            let absent = absent_keys(&server);
            assert_eq!(
                server.get("/params").ok()["count"],
                KEYS as usize - absent.len()
            );
            outcomes.insert(absent);
            if first.status.success() {
                assert!(change > 10 && outcomes.len() == 1, "{change}: {outcomes:?}");
                break;
            }
        }
    }
}
