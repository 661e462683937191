//! A small JSON client for tests.

use serde_json::Value;
use ureq::http::{HeaderMap, Request};

use super::PATIENCE;

/// Sends each request on a new connection, past any proxy. Only `try_*` survive a dead server.
#[derive(Clone)]
pub struct Client {
    url: String,
    agent: ureq::Agent,
    headers: Vec<(String, String)>,
}

impl Client {
    pub fn new(url: String) -> Self {
        let config = ureq::Agent::config_builder()
            .proxy(None)
            .http_status_as_error(false)
            .max_idle_connections(0)
            .timeout_global(Some(PATIENCE));
        Self {
            url,
            agent: config.build().new_agent(),
            headers: Vec::new(),
        }
    }

    /// Such as `http://127.0.0.1:40123`.
    pub fn url(&self) -> &str {
        &self.url
    }

    pub fn with_header(&self, name: &str, value: &str) -> Self {
        let mut client = self.clone();
        client.headers.push((name.to_owned(), value.to_owned()));
        client
    }

    pub fn with_token(&self, token: &str) -> Self {
        self.with_header("authorization", &format!("Bearer {token}"))
    }

    pub fn get(&self, path: &str) -> Reply {
        self.send("GET", path, b"")
    }

    pub fn delete(&self, path: &str) -> Reply {
        self.send("DELETE", path, b"")
    }

    pub fn post(&self, path: &str, body: Value) -> Reply {
        self.send("POST", path, body.to_string().as_bytes())
    }

    pub fn put(&self, path: &str, body: Value) -> Reply {
        self.send("PUT", path, body.to_string().as_bytes())
    }

    pub fn try_post(&self, path: &str, body: Value) -> Result<Reply, ureq::Error> {
        self.try_send("POST", path, body.to_string().as_bytes())
    }

    pub fn send(&self, method: &str, path: &str, body: &[u8]) -> Reply {
        self.try_send(method, path, body)
            .unwrap_or_else(|error| panic!("{method} {path} got no answer: {error}"))
    }

    pub fn try_send(&self, method: &str, path: &str, body: &[u8]) -> Result<Reply, ureq::Error> {
        let mut request = Request::builder().method(method);
        request = request.uri(format!("{}{path}", self.url));
        for (name, value) in &self.headers {
            request = request.header(name, value);
        }
        let response = match (method, body) {
            ("POST" | "PUT", _) | ("DELETE", [_, ..]) => self.agent.run(request.body(body)?),
            _ => self.agent.run(request.body(())?),
        };
        let (head, mut body) = response?.into_parts();
        Ok(Reply {
            status: head.status.as_u16(),
            headers: head.headers,
            body: body.with_config().limit(u64::MAX).read_to_vec()?,
        })
    }
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

impl Reply {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    /// The body, or `null` if there is none.
    #[track_caller]
    pub fn json(&self) -> Value {
        match serde_json::from_slice(&self.body) {
            Ok(value) => value,
            Err(_) if self.body.is_empty() => Value::Null,
            Err(error) => panic!("{error} in {}", self.text()),
        }
    }

    /// The body of a reply that must be a success.
    #[track_caller]
    pub fn ok(&self) -> Value {
        let (status, text) = (self.status, self.text());
        assert!((200..300).contains(&status), "{status}: {text}");
        self.json()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }
}
