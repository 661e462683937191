use std::thread;

use serde_json::json;

use super::wire::Wire;
use super::{assert_problem, metric, urls};
use crate::support::{Reply, Server, wait_for};

const MIB: usize = 1 << 20;

/// The most memory that the process has ever had resident.
#[cfg(target_os = "linux")]
fn peak_memory(server: &Server) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    line.unwrap()
        .trim_end_matches("kB")
        .trim()
        .parse::<usize>()
        .unwrap()
        << 10
}

#[test]
fn a_request_past_a_limit_is_refused_whole() {
    let flags = [
        "--max-keys",
        "3",
        "--max-body-bytes",
        "100KB",
        "--max-key-bytes",
        "2",
    ];
    let server = Server::builder().args(flags).start();
    let four = server.post("/add", json!({"keys": ["a", "b", "c", "d"]}));
    assert_problem(four, 413, "too_large", "`max_keys`");
    let big = json!({"keys": ["a", "x".repeat(8 * MIB)]}).to_string();
    let replies = [
        Wire::to(&server).head("/add", usize::MAX / 4).reply(),
        // A client that sends it all before it reads must still get the answer.
        Wire::to(&server).post("/add", &big).reply(),
        Wire::to(&server).post_chunked("/add", &big).reply(),
    ];
    for reply in replies {
        assert_eq!(reply.header("connection"), Some("close"));
        assert_problem(reply, 413, "too_large", "`max_body_bytes`");
    }
    let answer = server
        .post("/check-and-add", json!({"keys": ["a", "bb", "ccc"]}))
        .ok();
    assert_eq!(answer["new"], json!([true, true, null]));
}

#[test]
fn slow_headers_and_bodies_time_out() {
    let server = Server::builder()
        .args(["--header-timeout", "2s", "--body-timeout", "1s"])
        .start();
    let [mut silent, mut header, mut body] = [(); 3].map(|()| Wire::to(&server));
    header.send("POST /add HTTP/1.1\r\nHost: loc");
    assert_problem(
        body.head("/add", 100).send("{").reply(),
        408,
        "timeout",
        "`body_timeout`",
    );
    assert_eq!([silent.rest(), header.rest(), body.rest()], [b""; 3]);
}

#[test]
fn an_idle_connection_outlasts_the_header_timeout_but_slow_headers_do_not() {
    let flags = ["--header-timeout", "1s", "--idle-timeout", "1h"];
    let server = Server::builder().args(flags).start();
    let [mut idle, mut slow] = [(); 2].map(|()| Wire::to(&server));
    for wire in [&mut idle, &mut slow] {
        wire.post("/add", r#"{"key": "a"}"#).reply().ok();
    }
    assert_eq!(slow.send("GET /healthz HT").rest(), b"");
    idle.get("/healthz").reply().ok();

    let flags = ["--header-timeout", "1s", "--idle-timeout", "2s"];
    let server = Server::builder().args(flags).start();
    let mut idle = Wire::to(&server);
    idle.get("/healthz").reply().ok();
    assert_eq!(idle.rest(), b"");
}

#[test]
fn a_reader_that_stalls_is_cut_off_and_sees_a_cut_stream() {
    let server = Server::builder().args(["--write-timeout", "1s"]).start();
    for round in 0..4 {
        // Control characters are six times as long in the export, which must outgrow the buffers.
        let keys: Vec<_> = (0..128)
            .map(|n| format!("{round} {n}{}", "\u{1}".repeat(16_000)))
            .collect();
        server.post("/add", json!({"keys": keys})).ok();
    }
    let mut stalled = Wire::to(&server);
    assert_eq!(stalled.get("/export").reply().status, 200);
    wait_for("the reader to be cut off", || {
        (metric(&server, "firstseen_http_connections") == 1.0).then_some(())
    });
    assert!(!stalled.rest().ends_with(b"\r\n0\r\n\r\n"));
}

#[test]
fn past_the_connection_cap_only_monitoring_is_served() {
    let server = Server::builder()
        .args(["--max-connections", "2", "--header-timeout", "1h"])
        .start();
    let mut seated = [(); 2].map(|()| Wire::to(&server));
    for wire in &mut seated {
        wire.get("/healthz").reply().ok();
    }
    let claim = || server.post("/add", json!({"key": "a"}));
    assert_problem(claim(), 503, "overloaded", "`max_connections`");
    for path in [
        "/healthz",
        "/readyz",
        "/metrics",
        "/",
        "/sets",
        "/sets/default/params",
    ] {
        assert_eq!(server.get(path).status, 200, "{path}");
    }
    drop(seated);
    let answer = wait_for("a free seat", || {
        Some(claim()).filter(|reply| reply.status != 503)
    });
    assert_eq!(answer.ok(), json!({"added": 1}));
}

#[test]
fn silent_connections_make_way_and_no_request_is_cut() {
    let server = Server::builder()
        .args(["--max-connections", "4"])
        .args(["--header-timeout", "1h", "--body-timeout", "1h"])
        .args(["--idle-timeout", "1h"])
        .start();
    let [mut idle, mut in_head, mut in_body] = [(); 3].map(|()| Wire::to(&server));
    idle.get("/healthz").reply().ok();
    in_head.send("GET /count HT");
    let body = r#"{"key": "a"}"#;
    in_body.head("/add", body.len()).send(&body[..5]);

    let mut silent: Vec<_> = (0..400).map(|_| Wire::to(&server)).collect();
    // Silent connections leave the last place within the cap free.
    let mut newcomer = Wire::to(&server);
    let claimed = newcomer.post("/add", r#"{"key": "b"}"#).reply();
    assert_eq!(claimed.ok(), json!({"added": 1}));
    assert_eq!(server.get("/healthz").status, 200);

    assert_eq!(silent[0].rest(), b"");
    silent[399].get("/healthz").reply().ok();
    idle.get("/count").reply().ok();
    in_head.send("TP/1.1\r\nHost: localhost\r\n\r\n");
    in_head.reply().ok();
    assert_eq!(in_body.send(&body[5..]).reply().ok(), json!({"added": 1}));
}

#[test]
fn slow_senders_starve_nobody() {
    let flags = [
        "--max-in-flight-bytes",
        "8MiB",
        "--body-timeout",
        "1h",
        "--overload-timeout",
        "1m",
    ];
    let server = Server::builder().args(flags).start();
    // Some promise much and send little, and some fill the memory for bodies and then stop.
    let senders = [
        (16 * MIB, 1, 50),
        (200_000, 1, 50),
        (200_000, 60_000, 8),
        (16 * MIB, 60_000, 12),
    ];
    let mut stalled = Vec::new();
    for (declared, sent, count) in senders {
        for _ in 0..count {
            stalled.push(Wire::to(&server));
            stalled
                .last_mut()
                .unwrap()
                .head("/add", declared)
                .send(" ".repeat(sent));
        }
    }
    for keys in [0..1, 1..1001, 1001..21_001] {
        let answer = server
            .post("/add", json!({"keys": urls(keys.clone())}))
            .ok();
        assert_eq!(answer, json!({"added": keys.len()}));
    }
}

/// Leaves unread an answer that is far larger than a socket's buffers.
fn leave_unread(server: &Server) -> Wire {
    server.put("/sets/n", json!({"keys": "integer"})).ok();
    let mut unread = Wire::to(server);
    unread.post(
        "/sets/n/check",
        &json!({"keys": vec![-1; 100_000]}).to_string(),
    );
    let checks = r#"firstseen_http_request_duration_seconds_count{operation="check"}"#;
    wait_for("the answer", || {
        (metric(server, checks) == 1.0).then_some(())
    });
    unread
}

fn large_claim(server: &Server) -> Reply {
    server.post("/add", json!({"keys": vec!["a"; 100_000]}))
}

#[test]
fn an_unread_answer_waits_for_its_reader_and_holds_up_nobody() {
    let server = Server::builder()
        .args(["--overload-timeout", "50ms"])
        .start();
    let mut unread = leave_unread(&server);
    assert_eq!(large_claim(&server).ok(), json!({"added": 1}));
    assert_eq!(unread.reply().ok()["rejected"][99_999]["index"], 99_999);
}

#[test]
fn with_no_room_for_its_answer_a_client_that_does_not_read_is_cut_off() {
    let flags = ["--max-in-flight-bytes", "4MiB", "--write-timeout", "1h"];
    let server = Server::builder().args(flags).start();
    // The answer has no room to wait in, but a client that reads gets all of it.
    let whole = leave_unread(&server).reply();
    assert_eq!(whole.ok()["rejected"][99_999]["index"], 99_999);

    let server = Server::builder()
        .args(flags)
        .args(["--overload-timeout", "200ms"])
        .start();
    let mut unread = leave_unread(&server);
    assert_eq!(server.post("/add", json!({"key": "a"})).ok()["added"], 1);
    for path in ["/healthz", "/readyz", "/metrics", "/", "/params"] {
        assert_eq!(server.get(path).status, 200, "{path}");
    }
    wait_for("room", || match large_claim(&server) {
        reply if reply.status == 200 => Some(()),
        refusal => {
            assert_problem(refusal, 503, "overloaded", "`max_in_flight_bytes`");
            None
        }
    });
    assert!(unread.rest().len() < whole.body.len());
}

#[cfg(target_os = "linux")]
#[test]
fn hostile_bodies_stay_within_the_stated_memory() {
    let server = Server::builder().args(["--overload-timeout", "1m"]).start();
    let before = peak_memory(&server);
    let nested = "[".repeat(7 * MIB) + &"]".repeat(7 * MIB);
    let bodies = [
        (
            "/add",
            format!(r#"{{"keys": {}"#, "[".repeat(15 * MIB)),
            400,
        ),
        ("/add", r#"{"a":"#.repeat(3 * MIB), 422),
        ("/add", format!(r#"{{"key": {nested}}}"#), 422),
        (
            "/add",
            format!(r#"{{"key": "a", "lease": "1", "payloads": [{nested}]}}"#),
            422,
        ),
        (
            "/add",
            format!(r#"{{"keys": [{}0]}}"#, "0,".repeat(7 * MIB)),
            413,
        ),
        (
            "/add",
            format!(r#"{{"key": "a", "payloads": [{}0]}}"#, "0,".repeat(7 * MIB)),
            413,
        ),
        (
            "/add",
            format!(r#"{{"keys": "{}"}}"#, "\u{7f}".repeat(15 * MIB)),
            422,
        ),
        (
            "/add",
            format!(r#"{{"key": "a", "ttl": "{}"}}"#, "\u{7f}".repeat(15 * MIB)),
            422,
        ),
        ("/add", format!(r#"{{"{}": 1}}"#, "k".repeat(15 * MIB)), 422),
        ("/add", " ".repeat(17 * MIB), 413),
        ("/leases", format!(r#"{{"ttl": {nested}}}"#), 413),
    ];
    thread::scope(|scope| {
        for (path, body, status) in &bodies {
            let server = &server;
            scope.spawn(move || {
                // On a busy machine a sender can be slow enough to be sent away.
                let reply = wait_for("room", || {
                    let reply = server.try_send("POST", path, body.as_bytes()).ok();
                    reply.filter(|reply| reply.status != 503)
                });
                assert_eq!(reply.status, *status, "{}", reply.text());
                assert!(reply.body.len() < 8000);
            });
        }
    });
    let grown = peak_memory(&server) - before;
    println!("grew by {} MiB", grown / MIB);
    assert!(grown < (64 + 5 * 16) * MIB, "grew by {} MiB", grown / MIB);
    assert_eq!(server.get("/params").ok()["count"], 0);
}

#[cfg(target_os = "linux")]
#[test]
fn a_thousand_busy_connections_stay_within_the_stated_memory() {
    assert_eq!(
        firstseen::internals::server::connections_that_fit(1100),
        1100,
        "raise `ulimit -Hn`"
    );
    let patient = [
        "--overload-timeout",
        "5m",
        "--header-timeout",
        "5m",
        "--body-timeout",
        "5m",
    ];
    let server = Server::builder()
        .args(["--max-connections", "1100"])
        .args(patient)
        .args(["--capacity", "1k"])
        .start();
    let before = peak_memory(&server);
    let keys = Vec::from_iter((0..100).map(|n| format!("{n:02400}")));
    let body = json!({"keys": keys}).to_string();
    let mut wires: Vec<_> = (0..1000).map(|_| Wire::to(&server)).collect();
    wait_for("every connection", || {
        (metric(&server, "firstseen_http_connections") == 1001.0).then_some(())
    });
    // Every body is begun before any is finished, so the server cannot keep up by being quick.
    let (begun, rest) = body.split_at(50_000);
    for wire in &mut wires {
        wire.head("/check-and-add", body.len()).send(begun);
    }
    thread::scope(|scope| {
        for wire in &mut wires {
            scope.spawn(|| wire.try_send(rest));
        }
    });
    // On a busy machine the pause in a body can be long enough to lose its place.
    let served: Vec<_> = wires
        .iter_mut()
        .map(Wire::reply)
        .filter(|reply| reply.status != 503)
        .collect();
    let new = served
        .iter()
        .map(|reply| reply.ok().to_string().matches("true").count());
    assert_eq!(new.sum::<usize>(), 100);
    let grown = peak_memory(&server) - before;
    println!("served {}, and grew by {} MiB", served.len(), grown / MIB);
    assert!(
        grown < 64 * MIB + 1000 * (128 << 10),
        "grew by {} MiB",
        grown / MIB
    );
}
