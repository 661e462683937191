//! `dedup --server`

use serde_json::json;

use super::run::{Folder, expect_output, finish, send, urls};
use crate::support::set::race;
use crate::support::{Server, wait_for};

#[test]
fn racing_runs_print_each_key_once_between_them() {
    let (folder, server) = (Folder::new(), Server::start());
    let runs = race(3, |_| folder.run_at(server.url(), "dedup", urls(0..20_000)));
    let mut printed = Vec::from_iter(runs.iter().flat_map(|run| run.ok().lines()));
    printed.sort();
    assert!(printed == Vec::from_iter(urls(0..20_000).lines()));
    let params = server.get("/params").ok();
    assert_eq!(
        (&params["unfinished"], &params["leases"]),
        (&json!(0), &json!(0))
    );
}

#[test]
fn a_line_comes_out_at_once_and_is_finished_while_the_run_waits() {
    let (folder, mut server) = (Folder::new(), Server::start());
    let mut child = folder.spawn(&format!("dedup --server {}", server.url()));
    for line in ["a\n", "b\n"] {
        send(&mut child, &format!("{line}a\n"));
        expect_output(&mut child, line);
        let is_finished = || server.get("/params").ok()["unfinished"] == 0;
        wait_for("the acknowledgement", || is_finished().then_some(()));
        server.restart();
    }
    assert_eq!(finish(child, "b\nc").ok(), "c\n");
}

#[test]
fn keys_that_were_not_printed_stay_unfinished() {
    for is_killed in [true, false] {
        let (folder, server) = (Folder::new(), Server::start());
        let mut child = folder.spawn(&format!("dedup --server {}", server.url()));
        send(&mut child, "printed\n");
        expect_output(&mut child, "printed\n");
        send(&mut child, "a\nb\n");
        let unfinished = || folder.run_at(server.url(), "export --state unfinished", "");
        wait_for("the claim", || {
            (unfinished().sorted() == ["a", "b"]).then_some(())
        });
        if is_killed {
            child.kill().unwrap();
            child.wait().unwrap();
        } else {
            drop(child.stdout.take());
            finish(child, "").exits(0).says("--state unfinished");
        }
        assert_eq!(unfinished().sorted(), ["a", "b"]);
    }
}

#[test]
fn a_set_is_made_only_with_keys_and_a_server_is_used_only_with_the_flag() {
    let (folder, server) = (Folder::new(), Server::start());
    let run = |args| folder.run_at(server.url(), args, "HTTP://a.example\nhttp://a.example/\n");
    run("dedup --set pages").exits(1).says("sets create pages");
    assert_eq!(
        run("dedup --set pages --keys url").ok(),
        "HTTP://a.example\n"
    );
    assert_eq!(run("dedup --set pages").ok(), "");
    run("dedup --set pages --keys bytes")
        .exits(1)
        .says("other settings");

    let local = folder
        .command("dedup")
        .env("FIRSTSEEN_SERVER", server.url())
        .spawn();
    assert_eq!(finish(local.unwrap(), "a\n").ok(), "a\n");
    assert_eq!(server.get("/params").ok()["count"], 0);
}
