//! One set's HTTP interface, in the terms that the tests think in.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use serde::Serialize;
use serde_json::{Value, json};

use super::{Client, Reply, Server, wait_for};

pub fn keys(prefix: &str, count: usize) -> Vec<String> {
    (0..count).map(|n| format!("{prefix}{n}")).collect()
}

pub fn sorted<T: Serialize>(values: impl IntoIterator<Item = T>) -> Vec<Value> {
    let mut values: Vec<_> = values.into_iter().map(|value| json!(value)).collect();
    values.sort_by_cached_key(Value::to_string);
    values
}

pub fn flags(answers: &Value) -> Vec<bool> {
    serde_json::from_value(answers.clone()).unwrap()
}

/// Each request goes to the next server in turn.
pub struct Set {
    clients: Vec<Client>,
    turn: AtomicUsize,
    pub name: String,
}

impl Set {
    pub fn at(servers: &[&Server], name: &str) -> Self {
        Self {
            clients: servers.iter().map(|server| server.client()).collect(),
            turn: AtomicUsize::new(0),
            name: name.to_owned(),
        }
    }

    pub fn client(&self) -> &Client {
        &self.clients[self.turn.fetch_add(1, Relaxed) % self.clients.len()]
    }

    pub fn path(&self, rest: &str) -> String {
        format!("/sets/{}{rest}", self.name)
    }

    pub fn put(&self, settings: Value) -> Reply {
        self.client().put(&self.path(""), settings)
    }

    /// Creates the set, with a small filter unless `settings` size it.
    #[track_caller]
    pub fn create(&self, mut settings: Value) -> &Self {
        if settings["capacity"].is_null() {
            settings["capacity"] = json!(10_000);
        }
        let reply = self.put(settings);
        assert_eq!(reply.status, 201, "{}", reply.text());
        self
    }

    pub fn get(&self, path: &str) -> Reply {
        self.client().get(&self.path(path))
    }

    pub fn delete(&self, path: &str) -> Reply {
        self.client().delete(&self.path(path))
    }

    pub fn post(&self, path: &str, body: Value) -> Reply {
        self.client().post(&self.path(path), body)
    }

    /// With an `Idempotency-Key`.
    pub fn post_as(&self, request: &str, path: &str, body: Value) -> Reply {
        let client = self.client().with_header("idempotency-key", request);
        client.post(&self.path(path), body)
    }

    /// Repeats a request for as long as it gets a 503 or no answer.
    pub fn post_until_answered(&self, request: &str, path: &str, body: Value) -> Value {
        wait_for("an answer", || {
            let client = self.client().with_header("idempotency-key", request);
            let reply = client.try_post(&self.path(path), body.clone()).ok()?;
            (reply.status != 503).then(|| reply.ok())
        })
    }

    #[track_caller]
    fn field(&self, path: &str, keys: impl Serialize, field: &str) -> Value {
        self.post(path, json!({"keys": keys})).ok()[field].take()
    }

    #[track_caller]
    pub fn claim(&self, keys: impl Serialize) -> Vec<bool> {
        flags(&self.field("/check-and-add", keys, "new"))
    }

    #[track_caller]
    pub fn claim_as(&self, request: &str, body: Value) -> Vec<bool> {
        flags(&self.post_as(request, "/check-and-add", body).ok()["new"])
    }

    #[track_caller]
    pub fn claim_under(&self, lease: &str, keys: impl Serialize) -> Vec<bool> {
        let body = json!({"keys": keys, "lease": lease});
        flags(&self.post("/check-and-add", body).ok()["new"])
    }

    #[track_caller]
    pub fn check(&self, keys: impl Serialize) -> Vec<bool> {
        flags(&self.field("/check", keys, "present"))
    }

    #[track_caller]
    pub fn maybe(&self, keys: impl Serialize) -> Vec<bool> {
        flags(&self.field("/check?confirm=false", keys, "maybe"))
    }

    #[track_caller]
    pub fn remove(&self, keys: impl Serialize) -> Value {
        self.field("/remove", keys, "removed")
    }

    #[track_caller]
    pub fn remove_prefix(&self, prefix: &str) -> Value {
        self.post("/remove", json!({"prefix": prefix})).ok()["removed"].take()
    }

    #[track_caller]
    pub fn ack(&self, keys: impl Serialize) -> Value {
        self.field("/ack", keys, "acked")
    }

    #[track_caller]
    pub fn entry(&self, key: impl Serialize) -> Value {
        self.field("/lookup", [key], "entries")[0].take()
    }

    #[track_caller]
    pub fn params(&self) -> Value {
        self.get("/params").ok()
    }

    /// Waits until `/params` has all of these fields' values.
    pub fn wait_for_params(&self, wanted: Value) -> Value {
        let fields = wanted.as_object().unwrap();
        wait_for(&format!("{wanted} in {}", self.params()), || {
            let params = self.params();
            let matches = fields.iter().all(|(name, value)| params[name] == *value);
            matches.then_some(params)
        })
    }

    pub fn wait_for_filter(&self) -> Value {
        self.wait_for_params(json!({"filter_complete": true, "rebuilding": false}))
    }

    pub fn wait_until_absent(&self, key: &str) {
        wait_for("expiry", || (self.check([key]) == [false]).then_some(()));
    }

    /// Unfinished, reclaimable and set-aside keys.
    #[track_caller]
    pub fn work_counts(&self) -> [u64; 3] {
        let params = self.params();
        ["unfinished", "reclaimable", "set_aside"].map(|name| params[name].as_u64().unwrap())
    }

    #[track_caller]
    pub fn export(&self) -> Vec<Value> {
        self.export_where("")
    }

    #[track_caller]
    pub fn export_where(&self, query: &str) -> Vec<Value> {
        // Only a few exports may run at once, and other tests may share the server.
        let reply = wait_for("a turn to export", || {
            let reply = self.get(&format!("/export{query}"));
            (reply.status != 503 || reply.json()["code"] != "overloaded").then_some(reply)
        });
        assert_eq!(reply.status, 200, "{}", reply.text());
        let values = serde_json::Deserializer::from_slice(&reply.body).into_iter::<Value>();
        sorted(values.map(Result::unwrap))
    }

    #[track_caller]
    pub fn lease(&self, ttl: &str) -> String {
        let opened = self.post("/leases", json!({"ttl": ttl})).ok();
        opened["lease"].as_str().unwrap().to_owned()
    }

    pub fn renew(&self, lease: &str) -> u16 {
        let path = format!("/leases/{lease}/renew");
        self.post(&path, json!({})).status
    }

    #[track_caller]
    pub fn release(&self, lease: &str) {
        assert_eq!(self.delete(&format!("/leases/{lease}")).status, 204);
    }

    /// Ends a lease as the death of its worker would.
    #[track_caller]
    pub fn lapse(&self, lease: &str) {
        assert_eq!(
            self.delete(&format!("/leases/{lease}?lapse=true")).status,
            204
        );
    }

    #[track_caller]
    pub fn queue(&self, keys: impl Serialize) -> Vec<bool> {
        let body = json!({"keys": keys, "queue": true});
        flags(&self.post("/check-and-add", body).ok()["new"])
    }

    #[track_caller]
    pub fn fail(&self, lease: &str, mut body: Value) -> Value {
        body["lease"] = json!(lease);
        self.post("/fail", body).ok()["failed"].take()
    }

    #[track_caller]
    pub fn requeue(&self, body: Value) -> Value {
        self.post("/requeue", body).ok()["requeued"].take()
    }

    /// Some fields of a key's entry.
    #[track_caller]
    pub fn fields(&self, key: impl Serialize, names: &[&str]) -> Value {
        let entry = self.entry(key);
        names.iter().map(|&name| entry[name].clone()).collect()
    }

    /// Leaves keys unfinished under a lease that has been given up.
    #[track_caller]
    pub fn abandon(&self, mut claim: Value) {
        let lease = self.lease("1h");
        claim["lease"] = json!(lease);
        self.post("/check-and-add", claim).ok();
        self.release(&lease);
    }

    #[track_caller]
    pub fn reclaim(&self, lease: &str, limit: usize) -> Vec<Value> {
        let body = json!({"lease": lease, "limit": limit});
        keys_of(&self.post("/reclaim", body).ok())
    }

    #[track_caller]
    pub fn reclaim_as(&self, request: &str, lease: &str, limit: usize) -> Value {
        let body = json!({"lease": lease, "limit": limit});
        self.post_as(request, "/reclaim", body).ok()
    }
}

pub fn keys_of(work: &Value) -> Vec<Value> {
    sorted(work["keys"].as_array().unwrap())
}

/// Runs `work` on several threads at once, and gathers what they return.
pub fn race<T: Send>(threads: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let work = &work;
        let running: Vec<_> = (0..threads).map(|n| scope.spawn(move || work(n))).collect();
        running.into_iter().map(|t| t.join().unwrap()).collect()
    })
}
