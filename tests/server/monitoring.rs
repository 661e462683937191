use serde_json::{Value, json};

use super::{ADMIN, WORKER, metric, with_tokens};
use crate::support::{Server, wait_for};

#[test]
fn metrics_count_keys_requests_and_errors() {
    let server = Server::start();
    server
        .post("/check-and-add", json!({"keys": ["a", "b", "a"]}))
        .ok();
    server
        .post("/sets/default/check-and-add", json!({"key": "a"}))
        .ok();
    server.get("/sets/missing/params");
    let exact = [
        (
            r#"firstseen_claimed_keys_total{set="default",outcome="new"}"#,
            2.0,
        ),
        (
            r#"firstseen_claimed_keys_total{set="default",outcome="duplicate"}"#,
            2.0,
        ),
        (r#"firstseen_stored_keys{set="default"}"#, 2.0),
        (r#"firstseen_filter_target_fpr{set="default"}"#, 0.01),
        (
            r#"firstseen_http_request_duration_seconds_count{operation="check-and-add"}"#,
            2.0,
        ),
        (
            r#"firstseen_http_errors_total{operation="params",status="404"}"#,
            1.0,
        ),
        ("firstseen_ready", 1.0),
    ];
    for (series, value) in exact {
        assert_eq!(metric(&server, series), value, "{series}");
    }
    let positive = [
        "firstseen_commit_duration_seconds_count",
        "firstseen_filters_memory_bytes",
        "firstseen_disk_free_bytes",
        "process_resident_memory_bytes",
    ];
    for series in positive {
        assert!(metric(&server, series) > 0.0, "{series}");
    }
}

#[test]
fn the_alerts_and_the_manual_agree_with_the_metrics() {
    let server = Server::start();
    server.post("/add", json!({"key": "a"})).ok();
    let metrics = server.get("/metrics").text();
    let words =
        include_str!("../../config/alerts.yml").split(|c: char| !c.is_alphanumeric() && c != '_');
    for name in words.filter(|word| word.starts_with("firstseen_")) {
        let has = |after| metrics.contains(&format!("\n{name}{after}"));
        assert!(has(' ') || has('{'), "no {name}");
    }
    for line in metrics
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE firstseen_"))
    {
        let name = line.split(' ').next().unwrap();
        assert!(
            include_str!("../../docs/api.md").contains(&format!("`{name}`")),
            "{name}"
        );
    }
}

#[test]
fn keys_and_tokens_stay_out_of_logs_and_metrics() {
    let mut server = with_tokens().args(["--log-level", "trace"]).start();
    let (admin, key) = (server.with_token(ADMIN), "https://a.example/?secret");
    for path in [
        "/add",
        "/check",
        "/lookup",
        "/ack",
        "/remove",
        "/secret",
        "/add?secret",
    ] {
        for body in [
            json!({"key": key}),
            json!({"keys": key}),
            json!({key: 1}),
            json!({"prefix": key}),
        ] {
            admin.post(path, body.clone());
            server.with_token("wrong-secret").post(path, body);
        }
    }
    admin
        .with_header("x-request-id", key)
        .get("/sets/secret/params");
    let metrics = server.with_token(WORKER).get("/metrics").text();
    server.terminate();
    assert!(server.logs().contains("status=422"), "{}", server.logs());
    for text in [server.logs(), metrics] {
        assert!(!text.to_lowercase().contains("secret"), "{text}");
    }
}

#[test]
fn json_logs_have_a_line_for_each_error_under_its_request_id() {
    let server = Server::builder()
        .env("FIRSTSEEN_LOG_FORMAT", "json")
        .start();
    let quiet = server
        .with_header("x-request-id", "mine-1")
        .post("/add", json!({"key": "a"}));
    assert_eq!(quiet.header("x-request-id"), Some("mine-1"));
    let refused = server.post("/add", json!({}));
    let id = refused.header("x-request-id").unwrap();
    let line = wait_for("the error's line", || {
        let logs = server.logs();
        let mut lines = logs
            .lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap());
        lines.find(|line| line["request_id"] == id)
    });
    assert_eq!(
        (&line["status"], &line["operation"]),
        (&json!(422), &json!("add"))
    );
    assert!(!server.logs().contains("mine-1"));
}

#[test]
fn the_openapi_document_has_no_loose_ends() {
    let reply = Server::start().get("/openapi.json");
    let (document, text) = (reply.ok(), reply.text());
    for reference in text.split(r##""$ref":"#"##).skip(1) {
        let pointer = reference.split('"').next().unwrap();
        assert!(document.pointer(pointer).is_some(), "{pointer}");
    }
    let ids = text.split(r#""operationId":""#).skip(1);
    let ids: Vec<_> = ids.map(|rest| rest.split('"').next().unwrap()).collect();
    assert_eq!(
        ids.len(),
        ids.iter().collect::<std::collections::BTreeSet<_>>().len()
    );
    assert!(document["paths"]["/sets/{name}/leases/{id}/renew"]["post"].is_object());
}
