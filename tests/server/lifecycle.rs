use std::net::TcpStream;

use rustix::process::Signal;
use serde_json::json;

use super::wire::Wire;
use super::{metric, urls};
use crate::support::{Server, firstseen, wait_for};

/// Starts a claim, and returns once the server is waiting for its body.
fn begin_claim(server: &Server, length: usize) -> Wire {
    let mut wire = Wire::to(server);
    wire.send(format!(
        "POST /check-and-add HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: {length}\r\n\r\n"
    ));
    assert_eq!(wire.reply().status, 100);
    wire
}

#[test]
fn sigterm_finishes_the_requests_under_way_and_exits_with_0() {
    let mut server = Server::builder().args(["--shutdown-timeout", "1h"]).start();
    let body = r#"{"key": "a"}"#;
    let (mut silent, mut idle) = (Wire::to(&server), Wire::to(&server));
    idle.get("/healthz").reply().ok();
    let mut busy = begin_claim(&server, body.len());

    server.signal(Signal::TERM);
    assert_eq!((silent.rest(), idle.rest()), (vec![], vec![]));
    assert!(TcpStream::connect(server.addr()).is_err());
    assert_eq!(busy.send(body).reply().ok(), json!({"new": true}));
    assert_eq!(server.wait().code(), Some(0));
    server.restart();
    assert_eq!(
        server.post("/check", json!({"key": "a"})).ok(),
        json!({"present": true})
    );
}

#[test]
fn a_stuck_client_cannot_hold_up_a_stop() {
    let flags = ["--shutdown-timeout", "100ms", "--body-timeout", "1h"];
    let mut server = Server::builder().args(flags).start();
    let _stuck = begin_claim(&server, 100);
    server.signal(Signal::INT);
    assert_eq!(server.wait().code(), Some(0));
}

#[test]
fn a_second_server_on_the_same_folder_or_port_is_refused() {
    let first = Server::start();
    let refusal = Server::builder().data_dir(first.data_dir()).refused();
    assert!(
        refusal.stderr.contains(first.data_dir().to_str().unwrap()),
        "{refusal:?}"
    );

    let dir = tempfile::tempdir().unwrap();
    let (unused, address) = (dir.path().join("data"), first.addr().to_string());
    let refusal = Server::builder()
        .data_dir(&unused)
        .args(["--listen", &address])
        .refused();
    assert!(
        refusal.stderr.contains(&address) && !unused.exists(),
        "{refusal:?}"
    );
    first.post("/add", json!({"key": "a"})).ok();
}

#[test]
fn a_vanished_client_s_retry_owns_its_keys_and_nothing_stays_held() {
    let server = Server::start();
    let mut rng = fastrand::Rng::with_seed(7);
    for round in 0..40 {
        let body = json!({"keys": urls(round * 1000..(round + 1) * 1000)});
        let text = body.to_string();
        let request = format!(
            "POST /add HTTP/1.1\r\nIdempotency-Key: {round}\r\nContent-Length: {}\r\n\r\n{text}",
            text.len()
        );
        let cut = [
            request.len(),
            request.len() - 1,
            rng.usize(..60),
            rng.usize(..request.len()),
        ];
        Wire::to(&server).send(&request[..cut[round % 4]]);
        let retry = server.with_header("idempotency-key", &round.to_string());
        assert_eq!(retry.post("/add", body).ok(), json!({"added": 1000}));
    }
    wait_for("all that the clients held to be free", || {
        let connections = metric(&server, "firstseen_http_connections");
        (connections == 1.0 && metric(&server, "firstseen_http_in_flight_bytes") == 0.0)
            .then_some(())
    });
    assert_eq!(server.get("/params").ok()["count"], 40_000);
}

#[test]
fn the_health_command_follows_the_server() {
    let mut server = super::with_tokens().start();
    let mut health = firstseen();
    health.arg("health").env(
        "FIRSTSEEN_LISTEN",
        format!("0.0.0.0:{}", server.addr().port()),
    );
    assert!(health.output().unwrap().status.success());
    server.kill();
    let output = health.output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(
        String::from_utf8(output.stderr)
            .unwrap()
            .contains("no answer from 127.0.0.1")
    );
}

#[test]
fn completions_name_the_flags_and_end_quietly_on_a_closed_pipe() {
    let output = firstseen().args(["completions", "bash"]).output().unwrap();
    assert!(
        String::from_utf8(output.stdout)
            .unwrap()
            .contains("--allow-anonymous")
    );
    let (_, writer) = std::io::pipe().unwrap();
    let output = firstseen()
        .args(["completions", "zsh"])
        .stdout(writer)
        .output()
        .unwrap();
    assert!(
        output.status.success() && output.stderr.is_empty(),
        "{output:?}"
    );
}
