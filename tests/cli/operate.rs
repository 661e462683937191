//! `sets`, `check`, `hosts`, `remove` and `requeue`

use std::os::unix::fs::FileExt;

use serde_json::json;

use super::run::{Folder, server_with_urls, urls};
use crate::support::set::Set;
use crate::support::{Server, wait_for};

#[test]
fn a_set_is_created_shown_listed_and_deleted() {
    let (folder, server) = (Folder::new(), Server::start());
    let run = |args| folder.run_at(server.url(), args, "https://a.example/?sid=1\n");
    let create = "sets create pages --keys url --ttl 1h --drop-params utm_*,sid";
    run(create).exits(0).says("created");
    run(create).exits(0).says("found");
    run("sets create pages").exits(1).says("other settings");
    run("import --set pages").exits(0);
    assert_eq!(run("export --set pages").ok(), "https://a.example/\n");
    assert_eq!(
        run("sets list").ok(),
        "default\tbytes\t0\t0\t0\t-\npages\turl\t1\t0\t0\t1h\n"
    );
    assert!(
        run("sets show pages")
            .ok()
            .starts_with("name\tpages\nkeys\turl\ncount\t1\nttl\t1h\n")
    );
    run("sets delete pages").exits(0).says("its 1 key");
    run("sets show pages").exits(1).says("no set named");
}

#[test]
fn check_prints_unseen_or_seen_keys_and_changes_nothing() {
    let (folder, server) = server_with_urls(5);
    let run = |args| folder.run_at(server.url(), args, urls(3..7));
    assert_eq!(run("check").says("2 stored, 2 not stored").ok(), urls(5..7));
    assert_eq!(run("check --seen").ok(), urls(3..5));
    assert_eq!(run("hosts").ok(), "shop.example\t5\n");
    let json = folder.run_at(server.url(), "check --format jsonl", r#""a\nb""#);
    assert_eq!(json.ok(), "\"a\\nb\"\n");
}

#[test]
fn remove_takes_files_or_a_prefix_and_a_dry_run_takes_nothing() {
    let (folder, server) = server_with_urls(30);
    let run = |args: &str| folder.run_at(server.url(), args, urls(27..32));
    let prefix = "--prefix https://shop.example/item/000001";
    run("remove --dry-run").exits(0).says("3 would be removed");
    run(&format!("remove {prefix} --dry-run"))
        .exits(0)
        .says("would remove 10 keys");
    assert_eq!(run(&format!("export {prefix}")).ok(), urls(10..20));
    run("remove").exits(0).says("3 removed, 2 not stored");
    run(&format!("remove {prefix}"))
        .exits(0)
        .says("removed 10 keys");
    assert_eq!(run("export").ok(), urls(0..10) + &urls(20..27));
}

#[test]
fn on_a_terminal_a_loss_is_asked_about_and_keys_stay_text() {
    let (folder, server) = server_with_urls(3);
    server.post("/add", json!({"key": "\u{1b}[2J\u{9b}é"})).ok();
    let run = |args, typed| folder.run_on_terminal(server.url(), args, typed);
    for (args, loss) in [
        ("remove --prefix https:", "3 keys"),
        ("sets delete default", "4 keys"),
    ] {
        let (code, shown) = run(args, "\n");
        assert!(
            code == 1 && shown.contains(loss) && shown.contains("[y/N]"),
            "{shown}"
        );
    }
    assert_eq!(run("import -q", "\u{4}"), (0, String::new()));
    assert_eq!(run("remove --prefix https:", "y\n").0, 0);
    assert_eq!(run("export -q", ""), (0, "\\u{1b}[2J\\u{9b}é\r\n".into()));
    assert_eq!(run("sets delete default --yes", "").0, 0);
    assert_eq!(server.get("/params").status, 404);
}

#[test]
fn requeue_takes_files_reasons_or_all() {
    let (folder, server) = (Folder::new(), Server::start());
    let set = Set::at(&[&server], "default");
    let lease = set.lease("1h");
    for key in ["a", "b", "c", "d"] {
        set.claim_under(&lease, [key]);
        set.fail(
            &lease,
            json!({"key": key, "reason": format!("why_{key}"), "retry": false}),
        );
    }
    let run = |args| folder.run_at(server.url(), args, "a\nz\n");
    run("requeue").exits(0).says("1 requeued, 1 not set aside");
    run("requeue --reason why_b --reason why_c")
        .exits(0)
        .says("requeued 2 keys");
    assert_eq!(run("export --state set_aside").ok(), "d\n");
    run("requeue --all").exits(0).says("requeued 1 key");
    assert_eq!(set.work_counts(), [4, 4, 0]);
}

#[test]
fn a_later_file_that_would_be_misread_stops_the_run_before_it_sends() {
    let (folder, server) = (Folder::new(), Server::start());
    folder.write("urls.txt", urls(0..3));
    folder.write(
        "report.csv",
        "Top pages,Clicks\nhttps://shop.example/tea,41\n",
    );
    let ran = folder.run_at(server.url(), "import urls.txt report.csv", "");
    ran.exits(1).says("report.csv").says("--column");
    assert_eq!(server.get("/params").ok()["count"], 0);
}

#[test]
fn a_stream_that_meets_damage_gives_the_servers_reason() {
    for command in ["export", "backup crawl.backup", "hosts"] {
        let (folder, server) = (
            Folder::new(),
            Server::builder().args(["--write-buffer", "1MiB"]).start(),
        );
        folder
            .run_at(server.url(), "import", urls(0..30_000))
            .exits(0);
        let with_extension = |extension: &'static str| {
            let files = std::fs::read_dir(server.data_dir()).unwrap().flatten();
            files
                .map(|file| file.path())
                .filter(move |path| path.extension() == Some(extension.as_ref()))
        };
        wait_for("the flush", || {
            (with_extension("log").count() == 1).then_some(())
        });
        // Harmed while the server runs, so that the stream is the first to meet it.
        for table in with_extension("table") {
            if let Ok(file) = std::fs::File::options().write(true).open(table) {
                let middle = file.metadata().unwrap().len() / 2;
                file.write_all_at(&[7; 64], middle).unwrap();
            }
        }
        let ran = folder.run_at(server.url(), command, "");
        ran.exits(1)
            .says(".table is damaged")
            .says("firstseen repair");
    }
}
