//! `backup` and `restore`.

use serde_json::{Value, json};

use super::run::{Folder, finish, server_with_urls, urls};
use crate::support::{Server, proxy, wait_for};

const FORMAT_1: &[u8] = include_bytes!("../fixtures/format-1.backup");

fn reclaim(server: &Server, set: &str) -> Value {
    let lease = server.post(&format!("/sets/{set}/leases"), json!({"ttl": "1h"}));
    let body = json!({"lease": lease.ok()["lease"], "limit": 10});
    server.post(&format!("/sets/{set}/reclaim"), body).ok()
}

#[test]
fn a_restored_folder_answers_as_the_original_did() {
    let (folder, server) = server_with_urls(10_000);
    server
        .put("/sets/pages", json!({"keys": "url", "ttl": "30d"}))
        .ok();
    let claim = |server: &Server| {
        let retryable = server.with_header("idempotency-key", "a1b2c3d4e5f6a7b8");
        (retryable.post(
            "/sets/pages/check-and-add",
            json!({"key": "http://a.example"}),
        ))
        .ok()
    };
    let lookup = |server: &Server| {
        (server.post("/sets/pages/lookup", json!({"keys": ["HTTP://a.example/"]}))).ok()
    };
    claim(&server);

    let summary = "2 sets with 10,001 keys";
    folder
        .run_at(server.url(), "backup all", "")
        .exits(0)
        .says(summary);
    folder
        .run("restore all --data-dir data", "")
        .exits(0)
        .says(summary);
    let restored = folder.serve("data");
    assert!(folder.run_at(restored.url(), "export", "").ok() == urls(0..10_000));
    assert_eq!(lookup(&restored), lookup(&server));
    assert_eq!(claim(&restored), json!({"new": true}));

    let piped = folder.run_at(server.url(), "backup -", "");
    (folder.run("restore - --data-dir piped", &piped.exits(0).stdout))
        .exits(0)
        .says(summary);
}

#[test]
fn the_fixture_of_format_2_is_sound_and_restores_and_a_damaged_copy_is_not_sound() {
    let (folder, mut backup) = (
        Folder::new(),
        include_bytes!("../fixtures/format-2-work.backup").to_vec(),
    );
    folder.write("sound", &backup);
    folder
        .run("verify sound", "")
        .exits(0)
        .says("2 sets with 5 keys");
    folder.run("restore sound --data-dir data", "").exits(0);
    folder.run("verify --data-dir data", "").exits(0);
    folder.run("verify data", "").exits(2).says("--data-dir");
    folder
        .run("verify --data-dir absent", "")
        .exits(1)
        .says("not a data folder");
    crate::support::format_2::verify(&folder.serve("data"));

    backup[100] ^= 1;
    folder.run("verify -", &backup).exits(1).says("damaged");
}

#[test]
fn the_fixture_of_format_1_restores() {
    let folder = Folder::new();
    folder.write("old", FORMAT_1);
    folder
        .run("restore old --data-dir data", "")
        .exits(0)
        .says("4 sets with 9 keys");
    let server = folder.serve("data");
    let export = |set: &str| {
        let args = format!("export --format jsonl --set {set}");
        folder.run_at(server.url(), &args, "").sorted().join(" ")
    };
    assert_eq!(export("accounts"), "0 18446744073709551615");
    assert_eq!(
        export("default"),
        r#""plain" "until 2200" {"hex":"636166e9"}"#
    );
    assert_eq!(export("empty"), "");

    let entry = server
        .post("/lookup", json!({"keys": ["until 2200"]}))
        .text();
    assert!(
        entry.contains("2023-11-14T") && entry.contains("2200-01-01T"),
        "{entry}"
    );
    let respelled = json!({"key": "https://a.example/done?b=2&utm_id=9&a=1"});
    assert_eq!(
        server.post("/sets/pages/check", respelled).ok(),
        json!({"present": true})
    );
    // The set keeps the first URL rules, to which these are other pages.
    let others = json!({"keys": ["https://a.example/done?a=1&b=2#!", "https://a.example/done;utm_id=9?a=1&b=2"]});
    assert_eq!(
        server.post("/sets/pages/check", others).ok(),
        json!({"present": [false, false]})
    );
    server
        .post("/sets/pages/leases/00000000000000a1/renew", json!({}))
        .ok();
    let work = reclaim(&server, "pages");
    assert_eq!(work["keys"], json!(["HTTPS://A.example/lapsed#top"]));
    assert_eq!(work["payloads"], json!([{"depth": 3}]));
    assert_eq!(server.get("/sets/pages/params").ok()["set_aside"], 1);
}

#[test]
fn a_bad_file_is_refused_and_the_target_is_untouched() {
    let mut flipped = FORMAT_1.to_vec();
    flipped[FORMAT_1.len() - 40] ^= 1;
    let cases = [
        (&FORMAT_1[..FORMAT_1.len() - 12], "cut short"),
        (&[], "cut short"),
        (&flipped, "damaged"),
        (b"https://a.example/\n", "not a firstseen backup"),
    ];
    for (bytes, why) in cases {
        let folder = Folder::new();
        folder.write("bad", bytes);
        folder
            .run("restore bad --data-dir data", "")
            .exits(1)
            .says("bad: ")
            .says(why);
        assert_eq!(folder.list("."), ["bad", "tmp"]);
    }
}

#[test]
fn a_folder_with_data_is_refused_and_keeps_it() {
    let folder = Folder::new();
    folder.run("dedup --data-dir data", "mine\n").exits(0);
    folder
        .run("restore - --data-dir data", FORMAT_1)
        .exits(1)
        .says("empty");
    assert_eq!(
        folder.run("dedup --data-dir data", "mine\nplain\n").ok(),
        "plain\n"
    );
}

#[test]
fn a_folder_with_other_files_is_refused_and_keeps_them() {
    for name in ["notes.txt", "mark", "manifest", "restoring"] {
        let folder = Folder::new();
        folder.write(&format!("tmp/{name}"), "mine");
        let ran = folder.run("restore - --data-dir tmp", FORMAT_1);
        ran.exits(1).says(name).says("new or empty");
        assert_eq!(folder.list("tmp"), [name]);
        assert_eq!(folder.read(&format!("tmp/{name}")), b"mine");
    }
    let folder = Folder::new();
    folder.write("tmp/.keep", "");
    std::fs::create_dir(folder.path("tmp/lost+found")).unwrap();
    folder.run("restore - --data-dir tmp", FORMAT_1).exits(0);
}

#[test]
fn a_restore_that_did_not_finish_never_serves_and_may_be_run_again() {
    let all_but_the_end = &FORMAT_1[..FORMAT_1.len() - 12];
    let (folder, restore) = (Folder::new(), "restore - --data-dir data");
    let refuses_to_serve = || {
        let refusal = Server::builder().data_dir(folder.path("data")).refused();
        assert!(refusal.stderr.contains("restore"), "{refusal:?}");
    };

    let mut child = folder.spawn(restore);
    std::io::Write::write_all(child.stdin.as_mut().unwrap(), all_but_the_end).unwrap();
    let begun = || folder.path("data").exists() && folder.list("data").len() > 2;
    wait_for("the restore to begin", || begun().then_some(()));
    child.kill().unwrap();
    finish(child, "");
    refuses_to_serve();

    folder
        .run(restore, all_but_the_end)
        .exits(1)
        .says("cut short");
    refuses_to_serve();

    folder.run(restore, FORMAT_1).exits(0);
    assert_eq!(folder.serve("data").get("/params").ok()["count"], 3);
}

#[test]
fn a_spoiled_download_leaves_the_last_backup_as_it_was() {
    let (folder, server) = server_with_urls(5000);
    folder.write("nightly", FORMAT_1);
    let cut = proxy::cutting_after(server.addr(), 50_000);
    let altered = proxy::start(server.addr(), |piece| {
        if let Some(at) = proxy::find(piece, "shop.example") {
            piece[at] = b'S';
        }
        false
    });
    for url in [cut, altered] {
        folder
            .run_at(&url, "backup nightly", "")
            .exits(1)
            .says("the download failed");
        assert_eq!(folder.read("nightly"), FORMAT_1);
        assert_eq!(folder.list("."), ["nightly", "tmp"]);
    }
}

#[test]
fn a_backup_follows_a_link_and_replaces_only_a_regular_file() {
    let (folder, server) = (Folder::new(), Server::start());
    folder.write("real", "old");
    std::os::unix::fs::symlink("real", folder.path("link")).unwrap();
    folder.run_at(server.url(), "backup link", "").exits(0);
    assert!(folder.path("link").is_symlink() && folder.read("real").starts_with(b"firstseen"));
    folder
        .run_at(server.url(), "backup tmp", "")
        .exits(1)
        .says("regular file");
}

#[test]
fn restore_finds_its_store_as_serve_does() {
    let folder = Folder::new();
    folder.write("server.toml", "data_dir = \"from-file\"\nmax_keys = 5\n");
    let restore =
        |flags: &str| folder.run(&format!("restore - --config server.toml{flags}"), FORMAT_1);
    restore("").exits(0);
    restore(" --data-dir from-flag").exits(0);
    assert_eq!(
        folder.list("."),
        ["from-file", "from-flag", "server.toml", "tmp"]
    );
    restore(" --data-dir other --store-replicas 1").exits(2);
}
