//! `import` and `export`.

use std::net::TcpListener;

use serde_json::{Value, json};

use super::run::{Folder, finish, send, server_with_urls, urls};
use crate::support::{Server, proxy, wait_for};

fn count(server: &Server) -> Value {
    server.get("/params").ok()["count"].clone()
}

#[test]
fn what_export_writes_import_reads_back() {
    let (folder, server) = (Folder::new(), Server::start());
    let sets = [
        (
            "bytes",
            json!([" a ", " ", "\"q\\", "a\tb", "é😀", "b\u{feff}", "7"]),
        ),
        (
            "url",
            json!(["HTTP://a.example/%7e?é#x", "no url", "/#/cart"]),
        ),
        (
            "integer",
            json!([0, "007", u64::MAX, 9_007_199_254_740_993u64]),
        ),
    ];
    for (kind, keys) in sets {
        let create = |set: &str| {
            server
                .put(&format!("/sets/{set}"), json!({"keys": kind}))
                .ok()
        };
        create(kind);
        server
            .post(&format!("/sets/{kind}/add"), json!({"keys": keys}))
            .ok();
        for format in ["lines", "jsonl"] {
            let copy = format!("{kind}-{format}");
            create(&copy);
            let run = |command: &str, set: &str, input: &str| {
                let args = format!("{command} --set {set} --format {format}");
                folder.run_at(server.url(), &args, input).ok().to_owned()
            };
            let exported = run("export", kind, "");
            run("import", &copy, &exported);
            assert_eq!(run("export", &copy, ""), exported);
            let reply = server.post(&format!("/sets/{copy}/check"), json!({"keys": keys}));
            let all = vec![true; keys.as_array().unwrap().len()];
            assert_eq!(reply.ok(), json!({"present": all}), "{copy}");
        }
    }
}

#[test]
fn a_key_that_no_line_can_carry_fails_towards_jsonl() {
    let (folder, server) = (Folder::new(), Server::start());
    let cases = [
        ("bytes", r#""a\nb""#),
        ("bytes", r#""a\r""#),
        ("bytes", r#""a\u0000b""#),
        ("bytes", "\"\u{feff}a\""),
        ("bytes", r#"{"hex":"1f8b08"}"#),
        ("url", r#"" no url ""#),
    ];
    for (set, (kind, line)) in cases.into_iter().enumerate() {
        server
            .put(&format!("/sets/s{set}"), json!({"keys": kind}))
            .ok();
        let run = |args: &str| folder.run_at(server.url(), &format!("{args} --set s{set}"), line);
        run("import --format jsonl").exits(0).says("1 new");
        run("export").exits(1).says("--format jsonl");
        assert_eq!(run("export --format jsonl").ok(), format!("{line}\n"));
    }
}

#[test]
fn bad_lines_are_named_whoever_finds_them() {
    let (folder, server) = (Folder::new(), Server::start());
    let past_the_servers_limit = [b'x'; 20_000];
    folder.write(
        "in",
        [b"a\n\ncaf\xe9\n", &past_the_servers_limit[..], b"\nb\na\n"].concat(),
    );
    let ran = folder.run_at(server.url(), "import in", "");
    ran.exits(3)
        .says("in:3: the line is not UTF-8")
        .says("in:4: the key is too long")
        .says("read 3 keys: 2 new, 1 duplicate, and left out 2 bad lines");
    (folder.run_at(server.url(), "import --encoding latin1", b"caf\xe9")).exits(0);
    assert_eq!(
        folder.run_at(server.url(), "export", "").sorted(),
        ["a", "b", "café"]
    );
}

#[test]
fn an_unknown_set_is_an_error_and_is_not_created() {
    let (folder, server) = (Folder::new(), Server::start());
    for command in ["import", "export"] {
        let ran = folder.run_at(server.url(), &format!("{command} --set typo"), "a\n");
        ran.exits(1).says(r#"no set named "typo""#);
        let ran = folder.run_at(server.url(), &format!("{command} --set ../a"), "a\n");
        ran.exits(1).says("a set's name is");
    }
    assert_eq!(server.get("/sets/typo/params").status, 404);
}

#[test]
fn batches_shrink_to_the_servers_limits() {
    let limits = [
        ("FIRSTSEEN_MAX_KEYS", "300"),
        ("FIRSTSEEN_MAX_BODY_BYTES", "20kB"),
    ];
    for (name, limit) in limits {
        let (folder, server) = (Folder::new(), Server::builder().env(name, limit).start());
        let too_many = json!({"keys": urls(0..1000).lines().collect::<Vec<_>>()});
        assert_eq!(server.post("/add", too_many).status, 413);
        folder.write("in", urls(0..5000) + &"x".repeat(30_000));
        let ran = folder.run_at(server.url(), "import in", "");
        ran.exits(3).says("in:5001: ").says("5,000 new");
        assert_eq!(count(&server), 5000);
    }
}

#[test]
fn a_lost_answer_is_asked_for_again_and_counted_once() {
    let (folder, server) = (Folder::new(), Server::start());
    let mut losses = 2;
    let url = proxy::start(server.addr(), move |piece| {
        let lose = losses > 0 && proxy::find(piece, r#""added""#).is_some();
        if lose {
            losses -= 1;
            piece.clear();
        }
        lose
    });
    let ran = folder.run_at(&url, "import", urls(0..100));
    ran.exits(0)
        .says("trying again")
        .says("100 new, 0 duplicates");
}

#[test]
fn an_import_outlasts_a_crash_of_the_server() {
    let (folder, mut server) = (Folder::new(), Server::start());
    let mut child = folder.spawn(&format!("import --server {}", server.url()));
    send(&mut child, &urls(0..10));
    wait_for("the first keys", || (count(&server) == 10).then_some(()));
    server.kill();
    send(&mut child, &urls(10..20));
    server.restart();
    finish(child, urls(20..30)).exits(0).says("30 new");
    assert_eq!(count(&server), 30);
}

#[test]
fn a_server_that_never_answers_is_named() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", silent.local_addr().unwrap());
    std::thread::spawn(move || silent.incoming().for_each(drop));
    let ran = Folder::new().run_at(&url, "import --retry-for 200ms", "a\n");
    ran.exits(1).says(&format!("no answer from {url}"));
}

#[test]
fn an_export_that_is_cut_anywhere_fails() {
    let (folder, server) = server_with_urls(5000);
    let mid_line = proxy::cutting_after(server.addr(), 50_000);
    let before_the_last_chunk = proxy::start(server.addr(), |piece| {
        let end = piece.ends_with(b"0\r\n\r\n");
        piece.truncate(piece.len() - if end { 5 } else { 0 });
        end
    });
    for url in [mid_line, before_the_last_chunk] {
        folder.run_at(&url, "export", "").exits(1).says("cut short");
    }
}

#[test]
fn an_export_ends_quietly_on_a_closed_pipe() {
    let (folder, server) = server_with_urls(5000);
    let mut child = folder.spawn(&format!("export --server {}", server.url()));
    child.stdout.take();
    assert_eq!(finish(child, "").exits(0).stderr, "");
}
