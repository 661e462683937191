//! What the tests of shared stores have in common.

use std::io::Write;

use serde_json::json;
use tempfile::NamedTempFile;

use crate::support::set::{Set, flags};
use crate::support::stores::{Store, server_on_store};
use crate::support::{Builder, Reply, Server, wait_for};

/// Returns all that the server said.
#[track_caller]
pub fn assert_refused(builder: Builder, remedy: &str) -> String {
    let refusal = builder.refused();
    assert_eq!(refusal.code, Some(1), "{refusal:?}");
    assert!(refusal.stderr.contains(remedy), "{refusal:?}");
    refusal.stderr
}

#[track_caller]
pub fn assert_unavailable(reply: Reply, cause: &str) {
    assert_eq!(reply.status, 503, "{}", reply.text());
    assert!(reply.text().contains(cause), "{}", reply.text());
}

pub fn at(url: &str) -> Builder {
    Server::builder().args(["--store", url, "--log-level", "debug"])
}

pub fn impatient(store: &Store) -> Builder {
    server_on_store(store).args(["--store-timeout", "3s"])
}

/// With so short a timeout, a loaded machine can fail a start.
pub fn start(builder: Builder) -> Server {
    wait_for("a start", || builder.clone().try_start().ok())
}

pub fn default_set(server: &Server) -> Set {
    Set::at(&[server], "default")
}

/// Retries until it is answered.
pub fn claim(set: &Set, request: &str, keys: &[String]) -> Vec<bool> {
    flags(&set.post_until_answered(request, "/check-and-add", json!({"keys": keys}))["new"])
}

pub fn back_up(server: &Server) -> NamedTempFile {
    let (reply, mut file) = (server.get("/backup"), NamedTempFile::new().unwrap());
    assert_eq!(reply.status, 200);
    file.write_all(&reply.body).unwrap();
    file
}
