use std::io::{Seek, Write};
use std::process::{Command, Stdio};

use serde_json::json;

use crate::support::Server;

fn promtool(args: &[&str], input: Stdio) {
    let output = Command::new("promtool")
        .args(args)
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .stdin(input)
        .output()
        .expect("promtool should be on PATH: install Debian's `prometheus`");
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{said}");
}

#[test]
fn the_alert_rules_are_valid_and_fire_when_they_should() {
    promtool(&["check", "rules", "config/alerts.yml"], Stdio::null());
    promtool(&["test", "rules", "config/alerts.test.yml"], Stdio::null());
}

#[test]
fn the_metrics_pass_the_linter() {
    let server = Server::start();
    server.put("/sets/ids", json!({"keys": "integer"})).ok();
    server.post("/add", json!({"key": "a"})).ok();
    let mut scrape = tempfile::tempfile().unwrap();
    scrape.write_all(&server.get("/metrics").body).unwrap();
    scrape.rewind().unwrap();
    promtool(&["check", "metrics"], scrape.into());
}
