use std::io::Write;
use std::net::TcpStream;

use serde_json::{Value, json};

use super::container::{Container, post};
use super::{in_parallel, url};
use crate::support::{Client, Server, setting};

/// Adds `batches` batches of `size` keys from four connections, and finds some again after a crash.
fn load(container: &Container, batches: usize, size: usize, key: fn(usize) -> String) {
    let mut server = container.server().start();
    let batch = |n: usize| json!({"keys": Vec::from_iter((n * size..(n + 1) * size).map(key))});
    let client = server.client();
    in_parallel(4, |thread| {
        for n in (thread..batches).step_by(4) {
            assert_eq!(post(&client, "/add", &batch(n)).ok()["added"], size);
        }
    });
    container.crash(&mut server);
    assert_eq!(server.get("/params").ok()["count"], batches * size);
    for n in (0..batches).step_by(batches / 10) {
        assert_eq!(post(&server, "/add", &batch(n)).ok()["added"], 0);
    }
    assert!(server.terminate().success());
}

#[test]
fn urls_load_into_128_mib() {
    let urls = setting("MEMORY_URLS", 300_000);
    load(&Container::of(128), urls / 1000, 1000, url);
}

#[test]
fn long_keys_that_differ_only_at_the_end_cost_no_more_memory() {
    let pairs = |n| format!("{}/{}{}", url(n / 2), "x".repeat(4000), n % 2);
    let keys = setting("MEMORY_LONG_KEYS", 30_000);
    load(&Container::of(64), keys / 100, 100, pairs);
}

/// Sends a batch of 100,000, and shorter ones until one is accepted.
fn largest(client: &Client, path: &str, body: impl Fn(usize) -> Value) -> (usize, Value) {
    let mut keys = 100_000;
    loop {
        match post(client, path, &body(keys)) {
            reply if reply.status == 413 => keys = keys * 2 / 3,
            reply => return (keys, reply.ok()),
        }
    }
}

#[test]
fn the_largest_batches_of_each_shape_are_served_at_once_in_128_mib() {
    let container = Container::of(128);
    let mut server = container.server().start();
    server.put("/sets/urls", json!({"keys": "url"})).ok();
    let client = server.client();
    in_parallel(4, |shape| {
        for round in 0..setting("MEMORY_ROUNDS", 1) {
            let keys = |count, key: fn(usize) -> String| {
                let first = (4 * round + shape) * 100_000;
                Vec::from_iter((first..first + count).map(key))
            };
            let path = ["/add", "/sets/urls/add"][shape / 3];
            let (sent, answer) = largest(&client, path, |count| match shape {
                0 => json!({"keys": keys(count, url)}),
                1 => json!({"keys": keys(count, |n| n.to_string()), "version": "v".repeat(256)}),
                2 => json!({"keys": keys(count / 100, url), "queue": true,
                    "payloads": vec!["p".repeat(8000); count / 100]}),
                _ => json!({"keys": keys(count / 4, |n| url(n) + &"é".repeat(50)), "queue": true}),
            });
            assert_eq!(answer["added"], sent / [1, 1, 100, 4][shape]);
        }
    });
    in_parallel(4, |thread| {
        let set = ["", "/sets/urls"][thread % 2];
        let lease = post(&client, &format!("{set}/leases"), &json!({"ttl": "1h"})).ok();
        let reclaim = json!({"lease": lease["lease"], "limit": 100_000});
        post(&client, &format!("{set}/reclaim"), &reclaim).ok();
        let keys = |count| json!({"keys": Vec::from_iter((0..count / 4).map(url))});
        let (sent, answer) = largest(&client, "/lookup", keys);
        assert_eq!(answer["entries"].as_array().unwrap().len(), sent / 4);
    });
    assert_eq!(server.get("/backup").status, 200);
    assert!(server.terminate().success());
}

#[test]
fn workers_fail_keys_with_long_payloads_at_once_in_64_mib() {
    let container = Container::of(64);
    let mut server = container.server().start();
    let client = server.client();
    let lease = &post(&client, "/leases", &json!({"ttl": "1h"})).ok()["lease"];
    let keys = |worker: usize| Vec::from_iter((worker * 48..(worker + 1) * 48).map(url));
    let payloads = vec!["p".repeat(65_000); 16];
    for worker in 0..16 {
        for keys in keys(worker).chunks(16) {
            let claim = json!({"keys": keys, "payloads": payloads, "lease": lease});
            post(&client, "/add", &claim).ok();
        }
    }
    in_parallel(16, |worker| {
        let failure = json!({"keys": keys(worker), "lease": lease});
        assert_eq!(post(&client, "/fail", &failure).ok()["failed"], 48);
    });
    assert!(server.terminate().success());
}

#[test]
fn clients_that_do_not_read_or_send_hold_up_nobody_in_128_mib() {
    let container = Container::of(128);
    let mut server = container.server().start();
    let keys = Vec::from_iter((0..50).map(url));
    let payloads = vec!["p".repeat(60_000); 50];
    for part in [0..25, 25..50] {
        let claim = json!({"keys": keys[part.clone()], "payloads": payloads[part], "queue": true});
        post(&server, "/add", &claim).ok();
    }
    let send = |body: &str, length: usize| {
        let mut stream = TcpStream::connect(server.addr()).unwrap();
        let head = "POST /lookup HTTP/1.1\r\nHost: localhost\r\nContent-Length";
        // The server may already have refused it.
        let _ = stream.write_all(format!("{head}: {length}\r\n\r\n{body}").as_bytes());
        stream
    };
    let lookup = json!({"keys": keys});
    let (text, spaces) = (lookup.to_string(), " ".repeat(50_000));
    let unread = Vec::from_iter((0..40).map(|_| send(&text, text.len())));
    assert_eq!(post(&server, "/lookup", &lookup).status, 200);
    let unsent = Vec::from_iter((0..500).map(|_| send(&spaces, 200_000)));
    drop((unread, unsent));
    assert_eq!(post(&server, "/add", &json!({"key": "a"})).ok()["added"], 1);
    assert!(server.terminate().success());
}

#[test]
fn the_limit_of_the_process_s_own_cgroup_is_seen() {
    // As under systemd, the whole tree of cgroups shows, and its root has no limit.
    let container = Container::of(200);
    let whole_tree = [
        "--cgroupns=host",
        "--volume=/sys/fs/cgroup:/sys/fs/cgroup:ro",
    ];
    let data = container.dir().join("data");
    let server = Server::builder()
        .data_dir(data)
        .wrapper(container.docker_run(&whole_tree));
    let server = server.args(["--memory", "1GiB"]).start();
    assert!(server.logs().contains("keeping to 200.0 MiB"));
}

#[test]
fn a_queue_of_the_largest_payloads_outgrows_128_mib_and_is_worked_off() {
    const PAGES: usize = 300;
    let container = Container::of(128);
    let server = container.server().args(["--max-payload-bytes", "1MiB"]);
    let mut server = server.start();
    let payload = |number: usize| format!("{number:08}").repeat(130_000);
    for number in 0..PAGES {
        let body = json!({"keys": [url(number)], "payloads": [payload(number)], "queue": true});
        assert_eq!(post(&server, "/add", &body).ok()["added"], 1);
    }
    container.crash(&mut server);

    let lease = server.post("/leases", json!({"ttl": "1h"})).ok();
    for number in 0..PAGES {
        let body = json!({"lease": lease["lease"], "limit": 1});
        let work = post(&server, "/reclaim", &body).ok();
        assert!(work["payloads"][0] == payload(number), "{}", work["keys"]);
        let done = post(&server, "/ack", &json!({"keys": work["keys"]}));
        assert_eq!(done.ok()["acked"], 1);
    }
}
