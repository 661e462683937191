//! Turns batches into the bytes of HTTP or Redis requests, and replies into answers.

use std::io::Write;
use std::time::{Duration, UNIX_EPOCH};

use serde::Deserialize;

use crate::Result;
use crate::links::Links;
use crate::load::{Framing, Script};
use crate::plan::Plan;
use crate::urls::Urls;

/// What key numbers stand for.
#[derive(Clone, Copy)]
pub enum Keys<'a> {
    Urls(&'a Urls),
    Links(&'a Links),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Verb {
    Claim,
    Check,
}

pub enum Protocol {
    /// `set` is the start of each path. Under a lease, an `/ack` follows each claim.
    Http {
        set: &'static str,
        lease: Option<String>,
        /// Whether each key is claimed with a version of its own, which never changes.
        versions: bool,
    },
    /// Members of one Redis set. Only an `SADD` for each key tells which of them are new.
    RedisSet { multi: bool },
    /// The claims that firstseen makes in a shared store: `SET key token NX GET`.
    RedisStrings { multi: bool },
}

impl Protocol {
    pub const HTTP: Self = Self::Http {
        set: "",
        lease: None,
        versions: false,
    };

    /// Renders every request of `plan`, for a server that holds the keys below `known`.
    pub fn render(&self, verb: Verb, plan: &Plan, keys: Keys, mut known: u32) -> Result<Script> {
        let mut writer = Writer {
            keys,
            key: String::new(),
            body: Vec::new(),
            versions: matches!(self, Self::Http { versions: true, .. }),
        };
        let leased = matches!(self, Self::Http { lease: Some(_), .. });
        let mut script = Script::new(if leased { 2 } else { 1 }, plan.keys());
        for batch in plan.batches() {
            let out = &mut script.bytes;
            match self {
                Self::Http { set, .. } if verb == Verb::Check => {
                    writer.post(&format!("{set}/check"), None, batch, None, out)?;
                    script.end_request(Framing::Http);
                }
                Self::Http { set, lease, .. } => {
                    let (path, retry) = (format!("{set}/check-and-add"), fastrand::u128(..));
                    writer.post(&path, Some(retry), batch, lease.as_deref(), out)?;
                    script.end_request(Framing::Http);
                    if leased {
                        // Whichever connection won these keys, they are claimed by now.
                        let first_met = first_met(batch, &mut known);
                        let path = format!("{set}/ack");
                        writer.post(&path, None, &first_met, None, &mut script.bytes)?;
                        script.end_request(Framing::Http);
                    }
                }
                Self::RedisSet { .. } if verb == Verb::Check => {
                    let framing = writer.smismember(batch, out)?;
                    script.end_request(framing);
                }
                Self::RedisSet { multi } => {
                    let framing = writer.sadd(batch, *multi, out);
                    script.end_request(framing);
                }
                Self::RedisStrings { multi } => {
                    let framing = writer.set_nx(batch, *multi, out);
                    script.end_request(framing);
                }
            }
        }
        Ok(script)
    }

    /// For each key, whether it is new (a claim) or present (a check).
    pub fn answers(&self, verb: Verb, reply: &[u8]) -> Result<Vec<bool>> {
        let unexpected = || {
            let start = &reply[..reply.len().min(600)];
            format!("unexpected reply: {}", start.escape_ascii())
        };
        if let Self::Http { .. } = self {
            let body = http_body(reply).ok_or_else(unexpected)?;
            let answers = if verb == Verb::Claim {
                body.new
            } else {
                body.present
            };
            return Ok(answers.ok_or_else(unexpected)?);
        }
        let mut answers = Vec::new();
        for line in reply.split(|&byte| byte == b'\n') {
            match line {
                b":1\r" | b"$-1\r" => answers.push(true),
                b":0\r" | [b'$', ..] => answers.push(false),
                [b'-', ..] => return Err(format!("store error: {}", line.escape_ascii()).into()),
                _ => {}
            }
        }
        Ok(answers)
    }
}

/// The keys that no earlier batch holds.
pub fn first_met(batch: &[u32], known: &mut u32) -> Vec<u32> {
    let before = *known;
    *known = batch
        .iter()
        .fold(before, |known, number| known.max(number + 1));
    (before..*known).collect()
}

#[derive(Deserialize)]
pub struct Body {
    new: Option<Vec<bool>>,
    present: Option<Vec<bool>>,
    pub acked: Option<usize>,
}

/// The body of a successful reply.
pub fn http_body(reply: &[u8]) -> Option<Body> {
    let reply = reply.strip_prefix(b"HTTP/1.1 200")?;
    let head = memchr::memmem::find(reply, b"\r\n\r\n")?;
    serde_json::from_slice(&reply[head..]).ok()
}

const MULTI: &[u8] = b"*1\r\n$5\r\nMULTI\r\n";
const EXEC: &[u8] = b"*1\r\n$4\r\nEXEC\r\n";

struct Writer<'a> {
    keys: Keys<'a>,
    key: String,
    body: Vec<u8>,
    versions: bool,
}

impl Writer<'_> {
    fn spell(&mut self, number: u32) {
        self.key.clear();
        match self.keys {
            Keys::Urls(urls) => urls.write(number, &mut self.key),
            Keys::Links(links) => links.write(number, &mut self.key),
        }
    }

    fn post(
        &mut self,
        path: &str,
        retry: Option<u128>,
        batch: &[u32],
        lease: Option<&str>,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        self.body.clear();
        self.body.extend_from_slice(b"{\"keys\":[");
        for (place, &number) in batch.iter().enumerate() {
            if place > 0 {
                self.body.push(b',');
            }
            self.spell(number);
            if let Keys::Urls(_) = self.keys {
                append(&mut self.body, &["\"", &self.key, "\""]);
            } else {
                serde_json::to_writer(&mut self.body, &self.key)?;
            }
        }
        self.body.push(b']');
        if self.versions {
            let lastmod = |number: &u32| {
                let time = UNIX_EPOCH + Duration::from_secs((1 << 30) + u64::from(*number));
                humantime::format_rfc3339(time).to_string()
            };
            self.body.extend_from_slice(b",\"versions\":");
            serde_json::to_writer(&mut self.body, &Vec::from_iter(batch.iter().map(lastmod)))?;
        }
        if let Some(lease) = lease {
            write!(self.body, ",\"lease\":{}", serde_json::json!(lease))?;
        }
        self.body.push(b'}');

        write!(out, "POST {path} HTTP/1.1\r\nHost: localhost\r\n")?;
        if let Some(retry) = retry {
            write!(out, "Idempotency-Key: {retry:032x}\r\n")?;
        }
        write!(out, "Content-Length: {}\r\n\r\n", self.body.len())?;
        out.extend_from_slice(&self.body);
        Ok(())
    }

    fn bulk(&mut self, number: u32, out: &mut Vec<u8>) {
        self.spell(number);
        let mut digits = itoa::Buffer::new();
        append(
            out,
            &[
                "$",
                digits.format(self.key.len()),
                "\r\n",
                &self.key,
                "\r\n",
            ],
        );
    }

    fn smismember(&mut self, batch: &[u32], out: &mut Vec<u8>) -> Result<Framing> {
        write!(
            out,
            "*{}\r\n$10\r\nSMISMEMBER\r\n$4\r\nseen\r\n",
            batch.len() + 2
        )?;
        batch.iter().for_each(|&number| self.bulk(number, out));
        Ok(Framing::Length(flag_array_length(batch.len())))
    }

    fn sadd(&mut self, batch: &[u32], multi: bool, out: &mut Vec<u8>) -> Framing {
        if multi {
            out.extend_from_slice(MULTI);
        }
        for &number in batch {
            out.extend_from_slice(b"*3\r\n$4\r\nSADD\r\n$4\r\nseen\r\n");
            self.bulk(number, out);
        }
        if !multi {
            return Framing::Length(batch.len() * ":0\r\n".len());
        }
        out.extend_from_slice(EXEC);
        let queued = "+OK\r\n".len() + batch.len() * "+QUEUED\r\n".len();
        Framing::Length(queued + flag_array_length(batch.len()))
    }

    fn set_nx(&mut self, batch: &[u32], multi: bool, out: &mut Vec<u8>) -> Framing {
        let rest = format!(
            "$16\r\n{:016x}\r\n$2\r\nNX\r\n$3\r\nGET\r\n",
            fastrand::u64(..)
        );
        if multi {
            out.extend_from_slice(MULTI);
        }
        for &number in batch {
            out.extend_from_slice(b"*5\r\n$3\r\nSET\r\n");
            self.bulk(number, out);
            out.extend_from_slice(rest.as_bytes());
        }
        if multi {
            out.extend_from_slice(EXEC);
        }
        // The reply's length depends on the answers, so this marks its end.
        out.extend_from_slice(b"*1\r\n$4\r\nPING\r\n");
        Framing::Suffix(b"+PONG\r\n")
    }
}

fn flag_array_length(flags: usize) -> usize {
    format!("*{flags}\r\n").len() + flags * ":0\r\n".len()
}

fn append(out: &mut Vec<u8>, parts: &[&str]) {
    parts
        .iter()
        .for_each(|part| out.extend_from_slice(part.as_bytes()));
}
