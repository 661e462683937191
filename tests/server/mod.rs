//! The HTTP API, configuration and `serve`, on the real binary.

mod access;
mod configuration;
mod keys;
mod leases;
mod lifecycle;
mod limits;
mod memory;
mod merged;
mod monitoring;
mod retry_ids;
mod sets;
mod tls;
mod wire;

use crate::support::{Builder, Client, Reply, Server};

const WORKER: &str = "worker-secret";
const ADMIN: &str = "admin-secret";

fn with_tokens() -> Builder {
    Server::builder()
        .env("FIRSTSEEN_WORKER_TOKEN", WORKER)
        .env("FIRSTSEEN_ADMIN_TOKEN", ADMIN)
}

/// Checks that a reply is a whole problem document whose detail says `words`.
#[track_caller]
fn assert_problem(reply: Reply, status: u16, code: &str, words: &str) {
    let (problem, text) = (reply.json(), reply.text());
    assert_eq!(
        (reply.status, problem["code"].as_str()),
        (status, Some(code)),
        "{text}"
    );
    assert_eq!(
        reply.header("content-type"),
        Some("application/problem+json")
    );
    assert_eq!(problem["status"], status);
    assert!(
        problem["type"].is_string() && problem["title"].is_string(),
        "{text}"
    );
    assert!(
        problem["detail"].as_str().unwrap().contains(words),
        "{text}"
    );
    assert_eq!(reply.header("retry-after").is_some(), status == 503);
}

/// The value of one series, named with its labels.
#[track_caller]
fn metric(client: &Client, series: &str) -> f64 {
    let text = client.get("/metrics").text();
    let value = text
        .lines()
        .find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
    value
        .unwrap_or_else(|| panic!("no {series} in {text}"))
        .parse()
        .unwrap()
}

fn urls(range: std::ops::Range<usize>) -> Vec<String> {
    let url = |n| format!("https://shop.example/catalogue/department/aisle/shelf/item-{n:012}");
    range.map(url).collect()
}
