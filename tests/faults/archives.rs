//! Data folders that were packed and unpacked elsewhere: today's, and one of each format.

use std::path::Path;
use std::process::Command;

use serde_json::json;
use tempfile::TempDir;

use crate::folder::{Folder, Stop};
use crate::support::format_1;
use crate::support::script::{ABANDONED, History, keys, server_on};

fn tar(flags: &str, archive: &Path, folder: &Path) {
    let mut tar = Command::new("tar");
    tar.arg(flags).arg(archive).arg(".").current_dir(folder);
    assert!(tar.status().expect("tar should be on PATH").success());
}

fn assert_opens_whole(archive: &Path) {
    let data = TempDir::new().unwrap();
    tar("-xzf", archive, data.path());
    let server = server_on(data.path()).start();
    History::whole().verify(&server);

    let lease = server.post("/sets/pages/leases", json!({"ttl": "1h"})).ok();
    let body = json!({"lease": lease["lease"], "limit": 100});
    let work = server.post("/sets/pages/reclaim", body).ok();
    assert_eq!(work["keys"], json!(keys("pages", ABANDONED)));
    assert_eq!(work["payloads"], json!(Vec::from_iter(ABANDONED)));
}

/// The archive stays in `target/tmp`, ready to become the fixture of a new format.
#[test]
fn a_copy_of_a_stopped_folder_opens_whole() {
    let archive = Path::new(env!("CARGO_TARGET_TMPDIR")).join("data-folder.tar.gz");
    tar(
        "-czf",
        &archive,
        Folder::left_by(Stop::Clean).write().path(),
    );
    assert_opens_whole(&archive);
}

#[test]
fn a_folder_of_format_1_opens_whole() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    assert_opens_whole(&root.join("tests/fixtures/format-1.tar.gz"));
}

#[test]
fn the_unfinished_keys_of_format_1_outlive_their_expiry() {
    let (root, data) = (
        Path::new(env!("CARGO_MANIFEST_DIR")),
        TempDir::new().unwrap(),
    );
    tar(
        "-xzf",
        &root.join("tests/fixtures/format-1-work.tar.gz"),
        data.path(),
    );
    let mut server = server_on(data.path()).start();
    // A second start must not upgrade the counts again.
    server.restart();
    format_1::verify(&server);
    let manifest = std::fs::read_to_string(data.path().join("manifest")).unwrap();
    assert!(manifest.starts_with("firstseen data format 2\n"));
}
