//! Retry ids are stored, so a request must hash to the same one in every release: otherwise a retry
//! that straddles an upgrade would hear "duplicate". These values must never change.

use std::collections::BTreeMap;
use std::time::Duration;

use firstseen::internals::backup::{BackupReader, encode};
use firstseen::internals::model::{KeyKind, Record, SetChange};
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use serde_json::json;

use crate::support::{Server, firstseen};

const LEASE: &str = "00000000000000a1";
const TAKER: &str = "00000000000000b2";

/// A server with one set of each kind. Their seeds and leases are fixed, as ids depend on both.
fn server_in(dir: &std::path::Path) -> Server {
    let mut records = Vec::new();
    for (name, kind) in [
        ("bytes", KeyKind::Bytes),
        ("urls", KeyKind::Url),
        ("numbers", KeyKind::Integer),
    ] {
        let change = SetChange {
            keys: Some(kind),
            ..SetChange::default()
        };
        let mut settings = change.create(name).unwrap();
        settings.rules.seed = 0x0123_4567_89ab_cdef;
        records.push(Record::Set(settings));
        records.extend(
            [LEASE, TAKER].map(|id| Record::Lease(id.parse().unwrap(), Duration::from_secs(3600))),
        );
    }
    let pieces = encode(stream::iter([Ok(records)]).boxed()).try_collect::<Vec<_>>();
    let (backup, data) = (dir.join("backup"), dir.join("data"));
    std::fs::write(&backup, pieces.now_or_never().unwrap().unwrap().concat()).unwrap();
    let mut restore = firstseen();
    restore.args(["restore", "--quiet"]).arg(backup);
    assert!(
        restore
            .arg("--data-dir")
            .arg(&data)
            .status()
            .unwrap()
            .success()
    );
    let builder = Server::builder().data_dir(data);
    builder.args(["--max-payload-bytes", "20"]).start()
}

#[test]
fn a_request_has_the_same_retry_id_in_every_release() {
    let dir = tempfile::tempdir().unwrap();
    let server = server_in(dir.path());
    let client = server.with_header("idempotency-key", "request-1");
    let too_long = "x".repeat(30);
    let leased = json!({
        "keys": ["leased", "refused", "bare", "leased"], "lease": LEASE, "ttl": "36000d",
        "payloads": [{"depth": 1}, too_long, null, 2],
    });
    let spelled = json!({"urls": ["HTTP://A.example/#x", "http://a.example/"]});
    for (path, body) in [
        ("bytes/check-and-add", json!({"key": "single"})),
        ("bytes/add", json!({"keys": ["added", "", 7, "added"]})),
        ("bytes/check-and-add", leased),
        ("bytes/ack", json!({"key": "leased"})),
        ("urls/check-and-add", spelled),
        ("numbers/check-and-add", json!({"keys": [97, "97"]})),
    ] {
        client.post(&format!("/sets/{path}"), body).ok();
    }
    client.delete(&format!("/sets/bytes/leases/{LEASE}")).ok();
    let reclaim = json!({"lease": TAKER, "limit": 500_000});
    client.post("/sets/bytes/reclaim", reclaim).ok();

    let backup = server.get("/backup").body;
    let mut ids = BTreeMap::new();
    for record in BackupReader::new(&backup[..])
        .unwrap()
        .flat_map(Result::unwrap)
    {
        if let Record::Key(key, row, _) = record {
            let id = format!("{:016x}", row.retry_id.unwrap().0);
            ids.insert(String::from_utf8(key).unwrap(), id);
        }
    }
    let expected = json!({
        "\0\0\0\0\0\0\0a": "f89d9f747cfd4dfc",
        "added": "80f78cae18a86bb8",
        "bare": "abca5e52510a80b4",
        "http://a.example/": "68f9efec32f1e3cf",
        "leased": "40a165bdc68cb7b0",
        "single": "fff031d2033fcf1e",
    });
    assert_eq!(json!(ids), expected);
}
