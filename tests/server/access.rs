use serde_json::json;

use super::wire::Wire;
use super::{ADMIN, WORKER, assert_problem, with_tokens};
use crate::support::{Server, wait_for};

#[test]
fn with_tokens_only_probes_and_static_pages_are_open() {
    let server = with_tokens().start();
    let open = [
        "/",
        "/status.js",
        "/status.css",
        "/openapi.json",
        "/healthz",
        "/readyz",
    ];
    for path in open {
        assert_eq!(server.get(path).status, 200, "{path}");
    }
    let near_misses =
        [&WORKER[1..], &format!("{ADMIN}x"), ""].map(|token| server.with_token(token));
    let document = server.get("/openapi.json").ok();
    let paths = document["paths"].as_object().unwrap();
    assert!(paths.len() > 30);
    for (path, methods) in paths
        .iter()
        .filter(|(path, _)| !open.contains(&path.as_str()))
    {
        let path = path.replace("{name}", "default").replace("{id}", "1");
        for method in methods.as_object().unwrap().keys() {
            for client in near_misses.iter().chain([&*server]) {
                let reply = client.send(&method.to_uppercase(), &path, b"{}");
                assert_eq!(reply.header("www-authenticate"), Some("Bearer"), "{path}");
                assert_problem(reply, 401, "unauthorized", "token");
            }
        }
    }
}

#[test]
fn a_worker_works_and_only_an_admin_destroys_or_reads_it_all() {
    let server = with_tokens().start();
    let worker = server.with_header("authorization", &format!("bearer {WORKER}"));
    for path in [
        "/check-and-add",
        "/add",
        "/check",
        "/lookup",
        "/ack",
        "/remove",
    ] {
        worker.post(path, json!({"key": "a"})).ok();
    }
    let lease = worker.post("/leases", json!({})).ok();
    worker.post("/reclaim", lease).ok();
    for path in ["/params", "/sets", "/sets/default", "/metrics"] {
        assert_eq!(worker.get(path).status, 200, "{path}");
    }
    assert_eq!(
        worker.put("/sets/own", json!({"capacity": 100})).status,
        201
    );
    assert_eq!(
        worker.put("/sets/own", json!({"capacity": 100})).status,
        200
    );
    assert_eq!(worker.put("/sets/own", json!({"fpr": 0.01})).status, 200);

    let guarded = [
        ("POST", "/remove", r#"{"prefix": "a"}"#),
        ("POST", "/rebuild", ""),
        ("GET", "/export", ""),
        ("GET", "/sets/own/export", ""),
        ("GET", "/count", ""),
        ("GET", "/hosts", ""),
        ("GET", "/set-aside", ""),
        ("GET", "/backup", ""),
        ("PUT", "/sets/own", r#"{"ttl": "1s"}"#),
        ("DELETE", "/sets/own", ""),
    ];
    for (method, path, body) in guarded {
        assert_problem(
            worker.send(method, path, body.as_bytes()),
            403,
            "forbidden",
            "admin token",
        );
        let reply = server.with_token(ADMIN).send(method, path, body.as_bytes());
        assert!(reply.status < 300, "{path}: {}", reply.text());
    }
}

#[test]
fn a_worker_token_alone_leaves_nobody_an_admin() {
    let server = Server::builder()
        .env("FIRSTSEEN_WORKER_TOKEN", WORKER)
        .start();
    assert_eq!(server.get("/export").status, 401);
    assert_eq!(server.with_token("").get("/export").status, 401);
    assert_eq!(server.with_token(WORKER).get("/export").status, 403);
}

#[test]
fn a_hangup_reloads_the_tokens_and_a_bad_file_changes_nothing() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "old\n").unwrap();
    let builder = Server::builder().env("FIRSTSEEN_WORKER_TOKEN_FILE", file.path());
    let mut server = builder.env("FIRSTSEEN_ADMIN_TOKEN", ADMIN).start();
    for (round, (text, statuses)) in [
        ("old\r\n\r\nnew\r\n", [200, 200]),
        ("", [200, 200]),
        (ADMIN, [200, 200]),
        ("new", [401, 200]),
    ]
    .into_iter()
    .enumerate()
    {
        std::fs::write(&file, text).unwrap();
        server.signal(rustix::process::Signal::HUP);
        let reloads = || {
            let logs = server.logs();
            logs.matches("reloaded the tokens").count() + logs.matches("the old tokens").count()
        };
        wait_for("the reload", || (reloads() > round).then_some(()));
        let status = |token| server.with_token(token).get("/status.json").status;
        assert_eq!(["old", "new"].map(status), statuses, "{text:?}");
    }
    assert_eq!(server.get("/status.json").status, 401);
    let page = format!("the status page is at {}/", server.url());
    assert!(server.logs().contains(&page));
}

#[test]
fn token_files_may_be_saved_as_editors_save_them() {
    let dir = tempfile::tempdir().unwrap();
    let (worker, admin) = (dir.path().join("worker"), dir.path().join("admin"));
    std::fs::write(&worker, "\u{feff}from-file\r\n").unwrap();
    let utf16 = "\u{feff}wide\r\n".encode_utf16().flat_map(u16::to_le_bytes);
    std::fs::write(&admin, utf16.collect::<Vec<_>>()).unwrap();
    let server = Server::builder()
        .env("FIRSTSEEN_WORKER_TOKEN", "from-variable")
        .args(["--worker-token-file".as_ref(), worker.as_os_str()])
        .env("FIRSTSEEN_ADMIN_TOKEN_FILE", &admin)
        .start();
    let status = |token| server.with_token(token).get("/export").status;
    assert_eq!(
        ["from-variable", "from-file", "wide"].map(status),
        [401, 403, 200]
    );

    std::fs::write(&admin, "\n").unwrap();
    let refusal = Server::builder()
        .env("FIRSTSEEN_ADMIN_TOKEN_FILE", &admin)
        .refused();
    assert!(refusal.stderr.contains("admin_token_file"), "{refusal:?}");
}

#[test]
fn a_page_of_another_origin_is_refused() {
    let server = Server::builder()
        .args(["--allowed-origins", "https://proxy.example"])
        .start();
    let from = |origin: &str| {
        server
            .with_header("origin", origin)
            .post("/add", json!({"key": origin}))
    };
    for origin in [
        "https://hostile.example",
        "null",
        "http://127.0.0.1",
        &format!("{}0", server.url()),
    ] {
        assert_problem(from(origin), 403, "forbidden", "Origin");
    }
    assert_eq!(server.get("/params").ok()["count"], 0);
    from(server.url()).ok();
    from("https://proxy.example").ok();
    let embedded = server.with_header("sec-fetch-site", "cross-site");
    assert_eq!(
        (embedded.get("/backup").status, embedded.get("/").status),
        (403, 200)
    );
}

#[test]
fn without_tokens_a_dotted_host_must_be_listed() {
    let status = |server: &Server, host: &str| {
        let request = format!("GET /healthz HTTP/1.1\r\nHost: {host}\r\n\r\n");
        Wire::to(server).send(request).reply().status
    };
    let server = Server::builder()
        .env("FIRSTSEEN_ALLOWED_HOSTS", "a.example, b.example")
        .start();
    for host in [
        "localhost:7331",
        "firstseen",
        "127.0.0.1:1",
        "[::1]:7331",
        "B.example:80",
        "a.example.",
    ] {
        assert_eq!(status(&server, host), 200, "{host}");
    }
    for host in [
        "hostile.example",
        "x.a.example:7331",
        "127.0.0.1.hostile.example",
        "tld.",
    ] {
        assert_eq!(status(&server, host), 403, "{host}");
    }
    assert_eq!(status(&with_tokens().start(), "any.example"), 200);
}

#[test]
fn an_open_address_needs_tokens_or_consent() {
    let open = ["--listen", "0.0.0.0:0"];
    for builder in [
        Server::builder(),
        Server::builder().env("FIRSTSEEN_ADMIN_TOKEN", ""),
    ] {
        let refusal = builder.args(open).refused();
        assert!(refusal.stderr.contains("--allow-anonymous"), "{refusal:?}");
    }
    for builder in [Server::builder().args(["--allow-anonymous"]), with_tokens()] {
        assert!(builder.args(open).start().addr().ip().is_unspecified());
    }
}
