//! Data folders that were packed and unpacked elsewhere: today's, and one of each format.

use std::path::Path;
use std::process::Command;

use serde_json::json;
use tempfile::TempDir;

use super::folder::{Folder, Stop, run};
use crate::support::script::{ABANDONED, History, keys, server_on};
use crate::support::{format_1, format_2};

/// An archive, and a check of what it holds.
type Fixture = (&'static str, fn(&Path));

const FIXTURES: [Fixture; 4] = [
    ("format-1.tar.gz", assert_has_the_script),
    ("format-1-work.tar.gz", assert_has_format_1_work),
    ("format-2.tar.gz", assert_has_the_script),
    ("format-2-work.tar.gz", |data| {
        format_2::verify(&server_on(data).start())
    }),
];

fn tar(flags: &str, archive: &Path, folder: &Path) {
    let mut tar = Command::new("tar");
    tar.arg(flags).arg(archive).arg(".").current_dir(folder);
    assert!(tar.status().expect("tar should be on PATH").success());
}

fn unpacked(fixture: &str) -> TempDir {
    let (root, data) = (
        Path::new(env!("CARGO_MANIFEST_DIR")),
        TempDir::new().unwrap(),
    );
    tar(
        "-xzf",
        &root.join("tests/fixtures").join(fixture),
        data.path(),
    );
    data
}

/// The archive stays in `target/tmp`, ready to become the fixture of a new format.
fn packed_and_unpacked(name: &str, data: &Path) -> TempDir {
    let archive = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    tar("-czf", &archive, data);
    unpacked(archive.to_str().unwrap())
}

fn assert_has_the_script(data: &Path) {
    let server = server_on(data).start();
    History::whole().verify(&server);

    let lease = server.post("/sets/pages/leases", json!({"ttl": "1h"})).ok();
    let body = json!({"lease": lease["lease"], "limit": 100});
    let work = server.post("/sets/pages/reclaim", body).ok();
    assert_eq!(work["keys"], json!(keys("pages", ABANDONED)));
    assert_eq!(work["payloads"], json!(Vec::from_iter(ABANDONED)));
}

fn assert_has_format_1_work(data: &Path) {
    let mut server = server_on(data).start();
    // A second start must not upgrade the counts again.
    server.restart();
    format_1::verify(&server);
    let manifest = std::fs::read_to_string(data.join("manifest")).unwrap();
    assert!(manifest.starts_with("firstseen data format 3\n"));
}

#[test]
fn a_copy_of_a_stopped_or_a_killed_folder_opens_whole() {
    let stopped = Folder::left_by(Stop::Clean).write();
    assert_has_the_script(packed_and_unpacked("data-folder.tar.gz", stopped.path()).path());

    let killed = TempDir::new().unwrap();
    format_2::write(&server_on(killed.path()).start());
    let copy = packed_and_unpacked("data-folder-work.tar.gz", killed.path());
    format_2::verify(&server_on(copy.path()).start());
}

#[test]
fn the_folders_of_each_format_are_sound_and_open_whole() {
    for (fixture, assert_whole) in FIXTURES {
        let data = unpacked(fixture);
        let before = Folder::read(data.path());
        assert_eq!(run("verify", data.path()).0, 0);
        assert!(
            Folder::read(data.path()) == before,
            "verify changed {fixture}"
        );
        assert_whole(data.path());
    }
}

#[test]
fn a_damaged_folder_of_format_1_is_left_as_it_was_and_can_be_repaired() {
    let mut folder = Folder::read(unpacked("format-1.tar.gz").path());
    let tables = Vec::from_iter(folder.named("table").cloned());
    // A block of one table, and the index of another.
    folder.files.get_mut(&tables[0]).unwrap()[5000] ^= 1;
    *folder
        .files
        .get_mut(&tables[1])
        .unwrap()
        .last_mut()
        .unwrap() ^= 0xff;
    let data = folder.write();
    assert!(
        server_on(data.path())
            .refused()
            .stderr
            .contains("firstseen repair")
    );
    assert!(Folder::read(data.path()) == folder, "the folder changed");
    assert_eq!(run("repair", data.path()).0, 0);
    assert_has_the_script(data.path());
}

#[test]
fn a_damaged_length_in_a_log_of_format_1_does_not_hide_the_frames_after_it() {
    let mut folder = Folder::read(unpacked("format-1-work.tar.gz").path());
    let manifest = String::from_utf8(folder.files[Path::new("manifest")].clone()).unwrap();
    let about: serde_json::Value = serde_json::from_str(manifest.lines().nth(1).unwrap()).unwrap();
    // The mark of a new folder, as a power cut may leave it.
    let checksum = xxhash_rust::xxh3::xxh3_64_with_seed(&[0; 8], about["salt"].as_u64().unwrap());
    folder
        .files
        .insert("mark".into(), [0, checksum].map(u64::to_le_bytes).concat());
    let log = folder.named("log").next().unwrap().clone();
    folder.files.get_mut(&log).unwrap()[3] ^= 64;
    let data = folder.write();
    assert!(
        server_on(data.path())
            .refused()
            .stderr
            .contains("1.log is damaged")
    );
    assert_eq!(run("repair", data.path()).0, 0);
    assert_has_format_1_work(data.path());
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[test]
fn an_upgrade_survives_a_kill_or_a_power_cut_at_any_step() {
    for (fixture, assert_whole) in &FIXTURES[..2] {
        let old = unpacked(fixture);
        for change in (1..).step_by(crate::support::setting("CRASH_STRIDE", 17)) {
            let shim = crate::support::shim::Shim::holding(old.path());
            shim.crash_at(change);
            // Large tables, so that there are few steps of the same kind.
            let server = shim.server().env("FIRSTSEEN_WRITE_BUFFER", "1MiB");
            let has_started = server.try_start().is_ok();
            assert_whole(shim.after_power_cut().path());
            assert_whole(shim.data());
            if has_started {
                assert!(change > 10, "the shim saw only {change} changes");
                break;
            }
        }
    }
}
