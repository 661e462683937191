use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::json;

use super::browser::Browser;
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
        ("capacity", "78.3% of its capacity of 100,000 keys"),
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
        let shown = browser.eval(&format!(
            "document.querySelector('{}').innerText",
            field("default", "duplicates")
        ));
        (shown == "90% of keys sent").then_some(())
    });
    assert_ne!(browser.wait_to_see(&field("default", "new"), ""), "0");
    browser.wait_to_see("#totals [data-field=disk]", "iB");
    let failed =
        json!({"keys": urls(78_000, 78_002), "lease": lease, "reason": "http_503", "retry": false});
    server.post("/fail", failed).ok();
    browser.wait_to_see("#totals [data-field=aside]", "2");
    browser.click("[data-set=default] [data-action=aside]");
    browser.wait_to_see("[data-panel=aside]", "http_503");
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
fn an_admin_sees_hosts_and_requeues_what_was_set_aside() {
    let builder = Server::builder().env("FIRSTSEEN_WORKER_TOKEN", "worker");
    let server = builder.env("FIRSTSEEN_ADMIN_TOKEN", "admin").start();
    let (admin, html) = (
        server.with_token("admin"),
        r#"<img src=x onerror="window.hacked=1">"#,
    );
    admin.put("/sets/ids", json!({"keys": "integer"})).ok();
    let pages = json!([html, "https://a.example/1", "https://a.example/2"]);
    for (set, keys) in [("default", pages), ("ids", json!([u64::MAX - 1]))] {
        let post = |path: &str, body| admin.post(&format!("/sets/{set}{path}"), body).ok();
        let lease = post("/leases", json!({"ttl": "1h"}))["lease"].clone();
        post("/add", json!({"keys": keys, "lease": lease}));
        post(
            "/fail",
            json!({"keys": keys, "lease": lease, "reason": html, "retry": false}),
        );
    }

    let mut browser = Browser::open(server.url());
    browser.submit("token", "worker");
    browser.click("[data-set=default] [data-action=hosts]");
    browser.wait_to_see("[data-panel=hosts]", "admin token");
    browser.click("#change-token");
    browser.submit("token", "admin");
    browser.click("[data-set=default] [data-action=hosts]");
    browser.wait_to_see("[data-panel=hosts]", "a.example\t2");

    browser.click("[data-set=default] [data-action=aside]");
    browser.wait_to_see("[data-panel=aside]", &format!("{html}\t{html}"));
    assert_eq!(
        browser.eval("'hacked' in window || document.images.length > 0"),
        false
    );
    browser.click("[data-panel=aside] td button");
    browser.wait_to_see("[data-panel=aside]", "Requeued 1 key.");
    browser.click("[data-panel=aside] p button:last-child");
    browser.wait_to_see("[data-panel=aside]", "Requeued 2 keys.");
    assert_eq!(admin.get("/params").ok()["reclaimable"], 3);

    browser.click("[data-set=ids] [data-action=aside]");
    browser.wait_to_see("[data-set=ids] [data-panel=aside]", "18446744073709551614");
    browser.click("[data-set=ids] td button");
    browser.wait_to_see("[data-set=ids] [data-panel=aside]", "Requeued 1 key.");
    assert_well_behaved(&browser, &server);
}

#[test]
fn with_many_sets_a_refresh_is_two_requests_and_any_set_can_be_found() {
    let server = Server::start();
    for number in 0..200 {
        server.put(&format!("/sets/job-{number}"), json!({})).ok();
    }
    server.post("/sets/job-77/add", json!({"key": "a"})).ok();
    let mut browser = Browser::open(server.url());
    browser.wait_to_see("#shown", "Showing 20 of 201");
    browser.wait_to_see("[data-set=job-77] [data-field=count]", "1");
    browser.eval("document.getElementById('find').focus()");
    browser.call("Input.insertText", json!({"text": "job-199"}));
    browser.wait_to_see("#shown", "Found 1 set");
    browser.wait_to_see("#sets", "job-199");
    let requests = browser
        .events
        .iter()
        .filter_map(|event| event["params"]["request"]["url"].as_str());
    assert_eq!(requests.filter(|url| url.contains("/sets")).count(), 0);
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
    let window = json!({"width": 1080, "height": 760, "deviceScaleFactor": 1.5, "mobile": false});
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
