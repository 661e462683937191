//! The workers' way to whichever server is alive. A request is sent again until it is answered.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use serde_json::Value;

use crate::support::{Client, wait_for};

#[derive(Default)]
pub struct Link {
    /// Empty between two servers, when the old port may come to be another test's.
    client: Mutex<Option<Client>>,
    tokens: AtomicU64,
    requests: AtomicU64,
    retried: AtomicU64,
    keys: AtomicU64,
}

pub struct Answer {
    pub body: Value,
    /// If so, an earlier try may have done the work.
    retried: bool,
}

impl Answer {
    pub fn flags(&self, field: &str) -> Vec<bool> {
        serde_json::from_value(self.body[field].clone()).unwrap()
    }

    /// For counts of work done, which a retry cannot repeat.
    #[track_caller]
    pub fn assert_count(&self, field: &str, expected: usize) {
        let count = self.body[field].as_u64().unwrap() as usize;
        let is_right = count == expected || self.retried && count < expected;
        assert!(is_right, "{field}: {count}, not {expected}");
    }
}

impl Link {
    pub fn point_at(&self, client: Option<Client>) {
        *self.client.lock() = client;
    }

    pub fn new_token(&self) -> String {
        format!("request-{:016}", self.tokens.fetch_add(1, Relaxed))
    }

    pub fn post(&self, set: &str, action: &str, body: &Value) -> Answer {
        self.post_as(&self.new_token(), set, action, body)
    }

    pub fn post_as(&self, token: &str, set: &str, action: &str, body: &Value) -> Answer {
        self.send(token, "POST", &format!("/sets/{set}/{action}"), body)
    }

    pub fn call(&self, method: &str, path: &str, body: &Value) -> Answer {
        self.send(&self.new_token(), method, path, body)
    }

    fn send(&self, token: &str, method: &str, path: &str, body: &Value) -> Answer {
        let (bytes, mut tries) = (body.to_string().into_bytes(), 0);
        let reply = wait_for(path, || {
            let client = (self.client.lock().as_ref()?).with_header("idempotency-key", token);
            tries += 1;
            let reply = client.try_send(method, path, &bytes).ok();
            reply.filter(|reply| reply.status != 503)
        });
        let keys = body["keys"].as_array().map_or(0, Vec::len);
        self.keys.fetch_add(keys as u64, Relaxed);
        self.requests.fetch_add(1, Relaxed);
        self.retried.fetch_add((tries > 1).into(), Relaxed);
        Answer {
            // An earlier try may have deleted it.
            body: match (method, reply.status) {
                ("DELETE", 404) if tries > 1 => Value::Null,
                _ => reply.ok(),
            },
            retried: tries > 1,
        }
    }

    pub fn requests(&self) -> u64 {
        self.requests.load(Relaxed)
    }

    pub fn retried(&self) -> u64 {
        self.retried.load(Relaxed)
    }

    pub fn keys(&self) -> u64 {
        self.keys.load(Relaxed)
    }
}
