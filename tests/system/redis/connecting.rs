//! URLs, logins, permissions and TLS, and secrets that must not be shown.

use std::fs;
use std::path::Path;

use serde_json::json;
use tempfile::TempDir;

use super::helpers::{assert_refused, assert_unavailable, at, default_set};
use crate::support::sample::Sample;
use crate::support::set::{Set, keys};
use crate::support::stores::{Kind, Node, Store, server_on_store};
use crate::support::wait_for;

#[test]
fn a_url_that_does_not_fit_the_store_is_refused() {
    let store = Store::builder(Kind::Valkey).replicas(1).start();
    let replica = format!("redis://127.0.0.1:{}", store.nodes[1].port);
    assert_refused(at(&replica), "is a replica");
    let cluster = store.url.replace("redis:", "redis+cluster:");
    assert_refused(at(&cluster), "is not a cluster");

    let kvrocks = Store::lone(Kind::Kvrocks);
    assert_refused(at(&format!("{}/1", kvrocks.url)), "namespace");
}

#[test]
fn a_sentinel_is_named_as_one() {
    for kind in [Kind::Redis, Kind::Valkey] {
        let store = Store::lone(kind);
        let primary = store.nodes[0].address();
        let monitor = format!("monitor crawl 127.0.0.1 {} 1", primary.port());
        let sentinel = Store::builder(kind).set("sentinel", &monitor).start();
        for scheme in ["redis:", "redis+cluster:"] {
            let said = assert_refused(at(&sentinel.url.replace("redis:", scheme)), "is a Sentinel");
            assert!(said.contains(&primary.to_string()), "{said}");
        }
    }
}

#[test]
fn a_password_is_used_and_never_shown() {
    for kind in [Kind::Valkey, Kind::Kvrocks] {
        let mut store = Store::builder(kind).password("hunter2").start();
        let wrong = store.url.replace("hunter2", "hunter3");
        let mut shown = assert_refused(at(&wrong), "password");
        shown += &assert_refused(at(&store.url.replace(":hunter2@", "")), "password");

        let mut server = at(&store.url).args(["--store-timeout", "4s"]).start();
        let (set, body) = (Set::at(&[&server], "default"), json!({"key": "a"}));
        let answer = set.post_until_answered("r", "/check-and-add", body.clone());
        assert_eq!(answer["new"], true);
        store.nodes[0].kill();
        let failure = set.post("/check-and-add", body);
        assert_eq!(failure.status, 503);
        server.terminate();
        shown += &(failure.text() + &server.logs());
        shown += &assert_refused(at(&store.url), "127.0.0.1");
        assert!(!shown.contains("hunter"), "{shown}");
    }
}

/// Makes the user that the manual describes, with some changes, and returns the URL to log in with.
fn user_on(store: &Store, changes: &str) -> String {
    let manual = include_str!("../../../docs/scaling.md");
    let line = manual.lines().find(|line| line.starts_with("ACL SETUSER"));
    let command = format!("{} {changes}", line.unwrap());
    let make = |node: &Node| node.run(command.trim_end());
    store.nodes.iter().for_each(make);
    store.url.replace("://", "://firstseen:PASSWORD@")
}

#[test]
fn the_manuals_permissions_are_enough() {
    for store in [
        Store::builder(Kind::Redis).replicas(1).start(),
        Store::builder(Kind::Valkey).cluster(1).start(),
    ] {
        let mut server = at(&user_on(&store, "")).start();
        let sample = Sample::write(&server);
        assert!(server.terminate().success());
        server.restart();
        sample.verify(&server);
        sample.finish_its_work(&server);
        assert_eq!(store.nodes[0].ask::<Vec<redis::Value>>(&["ACL", "LOG"]), []);
    }
}

#[test]
fn a_missing_permission_is_shown_and_no_safety_is_offered_for_it() {
    let store = Store::builder(Kind::Redis).replicas(1).start();
    for command in [
        "wait",
        "config|get",
        "info",
        "script|load",
        "evalsha",
        "hset",
    ] {
        let said = assert_refused(at(&user_on(&store, &format!("-{command}"))), "permission");
        assert!(said.contains(&format!("'{command}' command")), "{said}");
        assert!(!said.contains("--store-"), "{said}");
    }
}

#[test]
fn a_script_that_is_cut_short_is_not_taken_for_a_loss() {
    let store = Store::lone(Kind::Redis);
    let server = at(&user_on(&store, "-zrem")).start();
    let set = default_set(&server);
    set.claim(["a", "b"]);
    assert_unavailable(set.post("/remove", json!({"key": "a"})), "'zrem' command");
    assert_eq!(set.claim(["b"]), [false]);
}

#[test]
fn a_replica_that_may_not_be_waited_for_stops_claims() {
    let [store, later] = [(); 2].map(|()| Store::lone(Kind::Valkey));
    let server = at(&user_on(&store, "-wait")).start();
    later.nodes[0].follow(&store.nodes[0]);
    let claim = || server.post("/check-and-add", json!({"key": "a"}));
    let refusal = wait_for("a 503", || Some(claim()).filter(|r| r.status != 200));
    assert_unavailable(refusal, "'wait' command");
}

#[test]
fn a_kvrocks_namespace_needs_the_operators_word() {
    let store = Store::builder(Kind::Kvrocks).password("admin").start();
    let [one, other] = ["one", "other"].map(|name| {
        store.nodes[0].run(&format!("NAMESPACE ADD {name} {name}-token"));
        at(&store.url.replace("admin", &format!("{name}-token")))
    });
    assert_refused(one.clone(), "admin permission required");
    for deployment in [one, other] {
        let server = deployment.args(["--store-assume-durable"]).start();
        assert_eq!(default_set(&server).claim(["a"]), [true]);
    }
}

#[test]
fn tls_needs_a_certificate_that_is_trusted() {
    for nodes in [
        Store::builder(Kind::Redis),
        Store::builder(Kind::Valkey).cluster(2),
    ] {
        let store = nodes.tls("127.0.0.1").password("pw").start();
        assert_refused(server_on_store(&store), "certificate in SSL_CERT_FILE");
        let trusting = server_on_store(&store).env("SSL_CERT_FILE", store.certificates());
        let server = trusting.start();
        let set = Set::at(&[&server], "default");
        assert_eq!(set.claim(keys("k", 100)), [true; 100]);
    }
}

#[test]
fn a_client_certificate_is_presented_and_may_be_renewed() {
    let dir = TempDir::new().unwrap();
    let [cert, key, trusted] = ["cert", "key", "trusted"].map(|name| dir.path().join(name));
    let issue = || {
        let made = rcgen::generate_simple_self_signed(["crawler".to_owned()]).unwrap();
        fs::write(&key, made.signing_key.serialize_pem()).unwrap();
        fs::write(&cert, made.cert.pem()).unwrap();
        fs::copy(&cert, &trusted).unwrap();
    };
    issue();
    let asking = (Store::builder(Kind::Redis).tls("127.0.0.1"))
        .set("tls-auth-clients", "yes")
        .set("tls-ca-cert-file", trusted.to_str().unwrap());
    let mut store = asking.start();
    let anonymous = server_on_store(&store).env("SSL_CERT_FILE", store.certificates());
    assert_refused(anonymous.clone(), "`store_tls_cert`");
    let with_cert = anonymous.env("FIRSTSEEN_STORE_TLS_CERT", &cert);
    assert_refused(with_cert.clone(), "go together");
    let mixed_up = with_cert.clone().env("FIRSTSEEN_STORE_TLS_KEY", &cert);
    assert_refused(mixed_up, "does not hold an unencrypted private key");
    let identified = with_cert.env("FIRSTSEEN_STORE_TLS_KEY", &key);
    let plain = at(&format!("redis://{}", store.nodes[0].address()));
    let plain = plain.args([
        Path::new("--store-tls-cert"),
        &cert,
        "--store-tls-key".as_ref(),
        &key,
    ]);
    assert_refused(plain, "does not use TLS");

    let server = identified.start();
    let set = default_set(&server);
    assert_eq!(set.claim(["a"]), [true]);
    issue();
    store.nodes[0].restart();
    let answer = set.post_until_answered("r", "/check-and-add", json!({"key": "a"}));
    assert_eq!(answer["new"], false);
}

#[test]
fn a_certificate_may_be_for_the_announced_name_or_for_the_address() {
    for (kind, certified, announced, preferred) in [
        (Kind::Redis, "localhost", "localhost", "ip"),
        (Kind::Valkey, "localhost", "localhost", "hostname"),
        (Kind::Valkey, "127.0.0.1", "localhost", "ip"),
        (Kind::Redis, "127.0.0.1", "\"\"", "hostname"),
    ] {
        let cluster = (Store::builder(kind).cluster(2).tls(certified))
            .set("cluster-announce-hostname", announced)
            .set("cluster-preferred-endpoint-type", preferred);
        let store = cluster.start();
        let trusting = server_on_store(&store).env("SSL_CERT_FILE", store.certificates());
        let claimed = default_set(&trusting.start()).claim(keys("k", 100));
        assert_eq!(claimed, [true; 100], "{certified}, {preferred}");
    }
}
