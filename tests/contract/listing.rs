use serde_json::json;

use crate::support::set::{Set, keys, sorted};

pub fn a_prefix_is_counted_and_exported(set: &Set) {
    let shop = keys("https://shop.example/a+b&", 6000);
    set.create(json!({"keys": "url"})).claim(&shop);
    set.claim([
        "https://shop.example.org/",
        "http://shop.example/",
        "/relative",
    ]);
    let brief = json!({"key": "https://shop.example/brief", "ttl": "1ms"});
    set.post("/add", brief).ok();
    set.wait_until_absent("https://shop.example/brief");

    let count = |query: &str| set.get(&format!("/count{query}")).ok()["count"].clone();
    assert_eq!(count("?prefix=HTTPS://Shop.example"), 6000);
    assert_eq!(count("?prefix=https://shop.example/a%2Bb%26599"), 11);
    assert_eq!(count("?prefix=https://other.example"), 0);
    assert_eq!((count("?prefix=/rel"), count("")), (json!(1), json!(6003)));
    assert!(set.export_where("?prefix=https://shop.example") == sorted(&shop));

    for prefix in [
        "shop.example",
        "shop.example:443/a",
        "shop.example/to/http://",
    ] {
        let counted = set.get(&format!("/count?prefix={prefix}"));
        for reply in [counted, set.post("/remove", json!({"prefix": prefix}))] {
            assert_eq!(reply.status, 422);
            assert!(reply.text().contains("https://shop.example/"));
        }
    }
    assert_eq!(set.get("/count?prefix=").status, 422);
}

pub fn an_export_keeps_to_a_state(set: &Set) {
    let (queued, lease) = (keys("q/", 700), set.create(json!({})).lease("1h"));
    set.claim(["a/finished"]);
    set.queue(&queued);
    set.claim_under(&lease, ["a/held", "a/waiting", "a/failed", "b/failed"]);
    set.fail(&lease, json!({"key": "a/waiting", "retry_after": "1h"}));
    set.fail(
        &lease,
        json!({"keys": ["a/failed", "b/failed"], "retry": false}),
    );
    let brief = json!({"key": "a/brief", "lease": lease, "ttl": "1ms"});
    set.post("/add", brief).ok();
    set.fail(&lease, json!({"key": "a/brief", "retry": false}));
    set.wait_until_absent("a/brief");

    let unfinished = sorted(
        queued
            .iter()
            .map(String::as_str)
            .chain(["a/held", "a/waiting"]),
    );
    assert!(set.export_where("?state=unfinished") == unfinished);
    assert_eq!(
        set.export_where("?state=set_aside"),
        ["a/failed", "b/failed"]
    );
    assert_eq!(set.export_where("?state=set_aside&prefix=a"), ["a/failed"]);
    assert_eq!(
        set.export_where("?state=unfinished&prefix=a"),
        ["a/held", "a/waiting"]
    );
    assert_eq!(set.get("/export?state=done").status, 400);
}

pub fn hosts_are_counted_over_schemes_ports_and_spellings(set: &Set) {
    set.create(json!({}))
        .claim(keys("https://big.example/", 5000));
    set.claim([
        "http://big.example:8080/",
        "HTTPS://user@Big.Example?q",
        "https://big.example.org",
        "https://bücher.example/",
        "https://xn--bcher-kva.example/2",
        "http://[::1]:80/",
        "https://removed.example/",
        "big.example/no-scheme",
        "/out?to=https://big.example/",
        "mailto:a@big.example",
    ]);
    set.remove(["https://removed.example/"]);
    let hosts = [
        ("big.example", 5002),
        ("xn--bcher-kva.example", 2),
        ("[::1]", 1),
        ("big.example.org", 1),
    ];
    let hosts = hosts.map(|(host, count)| json!({"host": host, "count": count}));
    assert_eq!(set.get("/hosts").ok(), json!({"hosts": hosts}));
    assert_eq!(set.get("/hosts?limit=3").ok(), json!({"hosts": hosts[..3]}));
    assert_eq!(set.get("/hosts?limit=0").status, 400);
}
