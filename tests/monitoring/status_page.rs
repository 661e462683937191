use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::json;

use crate::browser::Browser;
use crate::support::{Server, wait_for};

/// Nothing was loaded from elsewhere, broke the content policy, threw or opened a dialog.
fn assert_well_behaved(browser: &Browser, server: &Server) {
    for event in &browser.events {
        match event["method"].as_str().unwrap() {
            "Network.requestWillBeSent" => {
                let url = event["params"]["request"]["url"].as_str().unwrap();
                assert!(
                    url.starts_with(server.url()) || url.starts_with("data:"),
                    "{url}"
                );
            }
            "Log.entryAdded" => {
                assert_ne!(event["params"]["entry"]["source"], "security", "{event}")
            }
            method => assert_ne!(method, "Runtime.exceptionThrown", "{event}"),
        }
    }
}

/// With `STATUS_SCREENSHOT=docs/images/status.png`, this also takes the manual's picture.
#[test]
fn the_page_shows_each_set_and_its_live_traffic() {
    let server = Server::builder().args(["--capacity", "100k"]).start();
    server
        .put(
            "/sets/product-ids",
            json!({"keys": "integer", "capacity": "50k", "filter": "cuckoo", "ttl": "7d"}),
        )
        .ok();
    let lease = server.post("/leases", json!({"ttl": "1h"})).ok()["lease"].clone();
    let urls =
        |from, to| Vec::from_iter((from..to).map(|n| format!("https://shop.example/item/{n}")));
    for from in (0..78_000).step_by(3000) {
        server
            .post("/add", json!({"keys": urls(from, from + 3000)}))
            .ok();
    }
    server
        .post(
            "/add",
            json!({"keys": urls(78_000, 78_250), "lease": lease}),
        )
        .ok();
    server
        .post(
            "/sets/product-ids/add",
            json!({"keys": Vec::from_iter(0..21_000)}),
        )
        .ok();

    let mut browser = Browser::open(server.url());
    let field = |set: &str, name: &str| format!("[data-set={set}] [data-field={name}]");
    browser.wait_to_see("#health", "ready");
    let shown = [
        ("count", "78,250"),
        ("capacity", "of a capacity of 100,000 (78.3%)"),
        ("k", "7"),
        ("leases", "1"),
        ("unfinished", "250"),
    ];
    for (name, text) in shown {
        assert_eq!(browser.wait_to_see(&field("default", name), text), text);
    }
    let bits = browser
        .wait_to_see(&field("default", "m"), ",")
        .replace(',', "");
    assert_eq!(bits, server.get("/params").ok()["m"].to_string());
    browser.wait_to_see(&field("product-ids", "kind"), "integer keys, cuckoo filter");
    browser.wait_until(
        "[...document.querySelectorAll('svg')].every(svg => {
            const dot = svg.querySelector('circle'), curve = svg.querySelector('.curve');
            const near = dy => new DOMPoint(dot.cx.baseVal.value, dot.cy.baseVal.value + dy);
            return [-6, -4, -2, 0, 2, 4, 6].some(dy => curve.isPointInStroke(near(dy)));
        })",
    );

    let mut next = 78_250;
    wait_for("the live duplicate share", || {
        server
            .post("/add", json!({"keys": urls(next - 90, next + 10)}))
            .ok();
        next += 10;
        (browser.wait_to_see(&field("default", "duplicates"), "") == "90%").then_some(())
    });
    assert_ne!(browser.wait_to_see(&field("default", "speed"), ""), "0");
    browser.submit("key", "https://shop.example/item/42");
    browser.wait_to_see("#found", "first seen 20");
    if let Some(path) = std::env::var_os("STATUS_SCREENSHOT") {
        screenshot(&mut browser, path.as_ref());
    }

    server.delete("/sets/product-ids").ok();
    server.put("/sets/bits", json!({"keys": "integer"})).ok();
    browser.wait_to_see(&field("bits", "caption"), "no false positives");
    assert_eq!(browser.eval("document.querySelectorAll('.set').length"), 2);
    assert_eq!(
        browser.eval("/NaN|undefined|null/.test(document.body.innerHTML)"),
        false
    );
    assert_well_behaved(&browser, &server);
}

#[test]
fn the_page_asks_for_a_token_keeps_html_as_text_and_notices_an_outage() {
    let mut server = Server::builder()
        .env("FIRSTSEEN_WORKER_TOKEN", "right")
        .start();
    let worker = server.with_token("right");
    let html = r#"<img src=x onerror="window.hacked=1"><script>window.hacked=1</script>"#;
    let lease = worker.post("/leases", json!({"ttl": "1h"})).ok()["lease"].clone();
    worker
        .post(
            "/add",
            json!({"key": html, "lease": lease, "payloads": ["<i>x</i>"]}),
        )
        .ok();
    let policy = server
        .get("/")
        .header("content-security-policy")
        .unwrap()
        .to_owned();
    assert!(policy.starts_with("default-src 'none'") && !policy.contains("unsafe"));

    let mut browser = Browser::open(server.url());
    browser.submit("token", "wrong");
    browser.wait_to_see("#login-error", "wrong");
    browser.submit("token", "right");
    browser.submit("key", html);
    let found = browser.wait_to_see("#found", "unfinished");
    assert!(
        found.starts_with(html) && found.contains("<i>x</i>"),
        "{found}"
    );
    let harm = "'hacked' in window || document.querySelector('#found :not(code)') !== null";
    assert_eq!(browser.eval(harm), false);
    browser.submit("key", "absent");
    browser.wait_to_see("#found", "not stored");

    server.kill();
    browser.wait_to_see("#health", "no answer");
    server.restart();
    browser
        .wait_until("document.querySelector('#health.good') && !document.querySelector('.stale')");
    assert_well_behaved(&browser, &server);
}

#[test]
fn the_page_names_a_damaged_table() {
    let mut server = Server::builder().args(["--write-buffer", "1MiB"]).start();
    let keys = crate::support::script::keys("default", 0..6000);
    keys.chunks(1000)
        .for_each(|keys| _ = server.post("/add", json!({"keys": keys})).ok());
    // The second table has rows only.
    let table = server.data_dir().join("0000000000000002.table");
    let logs = || {
        std::fs::read_dir(server.data_dir())
            .unwrap()
            .flatten()
            .filter(|file| file.path().extension() == Some("log".as_ref()))
    };
    wait_for("the flush", || (logs().count() == 1).then_some(()));
    server.kill();
    let mut bytes = std::fs::read(&table).unwrap();
    bytes[5000] ^= 1;
    std::fs::write(table, bytes).unwrap();
    server.restart();

    let mut browser = Browser::open(server.url());
    let notice = browser.wait_to_see("[data-field=damage]", "0000000000000002.table");
    assert!(notice.contains("firstseen repair"), "{notice}");
    browser.wait_until("document.querySelector('#health.good')");
    assert_well_behaved(&browser, &server);
}

fn screenshot(browser: &mut Browser, path: &std::path::Path) {
    let window = json!({"width": 1080, "height": 720, "deviceScaleFactor": 1.5, "mobile": false});
    browser.call("Emulation.setDeviceMetricsOverride", window);
    let picture = browser.call("Page.captureScreenshot", json!({}));
    let mut decoder = Command::new("base64")
        .arg("-d")
        .stdin(Stdio::piped())
        .stdout(std::fs::File::create(path).unwrap())
        .spawn()
        .unwrap();
    let text = picture["data"].as_str().unwrap();
    decoder
        .stdin
        .take()
        .unwrap()
        .write_all(text.as_bytes())
        .unwrap();
    assert!(decoder.wait().unwrap().success());
}
