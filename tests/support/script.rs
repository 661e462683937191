//! A fixed script with every kind of write, and what a server must hold after any part of
//! it. Every step can be sent again, as a worker would after a crash.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use firstseen::internals::engine::Claim;
use firstseen::internals::model::{Holder, LeaseId};
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_128;

use super::model::SetModel;
use super::{Builder, Client, Server, wait_for};

/// A server whose buffer is so small that the script fills several logs and tables.
pub fn server_on(data: &Path) -> Builder {
    Server::builder()
        .data_dir(data)
        .args(["--capacity", "2000", "--cache-memory", "1MiB"])
        .env("FIRSTSEEN_WRITE_BUFFER", "64KiB")
}

/// Keys come in groups of this many, each under a prefix of its own.
const GROUP: u32 = 50;

pub fn key(set: &str, number: u32) -> String {
    if set == "ids" {
        return (u64::from(number) * 1_000_003).to_string();
    }
    let noise = format!("{:032x}", xxh3_128(&number.to_le_bytes()));
    format!("{}{number}/{}", prefix(number / GROUP), noise.repeat(6))
}

pub fn keys(set: &str, numbers: impl IntoIterator<Item = u32>) -> Vec<String> {
    numbers.into_iter().map(|n| key(set, n)).collect()
}

fn prefix(group: u32) -> String {
    format!("https://host{group}.example/")
}

#[derive(Debug, Clone)]
enum Step {
    Create(&'static str, Value),
    Delete(&'static str),
    Claim(&'static str, Range<u32>),
    Remove(&'static str, Range<u32>),
    RemoveGroup(&'static str, u32),
    // Leases are on the set `pages`.
    OpenLease,
    ClaimLeased(Range<u32>),
    Ack(Range<u32>),
    Release,
}

/// The folders in tests/fixtures hold its outcome, so it must stay as it is.
fn script() -> Vec<Step> {
    use Step::*;
    let pages = json!({"keys": "url", "filter": "counting", "capacity": 1000, "ttl": "36000d"});
    vec![
        Claim("default", 0..200),
        Create("pages", pages),
        Create("ids", json!({"keys": "integer"})),
        Create("gone", json!({"filter": "cuckoo", "capacity": 1000})),
        Claim("gone", 0..50),
        Claim("ids", 0..100),
        OpenLease,
        ClaimLeased(0..40),
        Claim("default", 200..400),
        Ack(0..10),
        Remove("default", 20..40),
        Delete("gone"),
        Claim("pages", 50..250),
        Claim("default", 400..600),
        RemoveGroup("default", 5),
        Remove("ids", 90..100),
        Claim("default", 600..800),
        Remove("pages", 240..250),
        Ack(10..20),
        Release,
        Claim("default", 800..830),
        Remove("default", 0..5),
        Claim("default", 830..840),
    ]
}

/// The keys that stay unfinished when the script ends.
pub const ABANDONED: Range<u32> = 20..40;

#[derive(Clone, Default)]
pub struct History {
    done: usize,
    lease: Value,
    sets: BTreeMap<&'static str, SetModel>,
}

impl History {
    /// The model of a server that ran the whole script.
    pub fn whole() -> Self {
        let mut history = Self::default();
        script().iter().for_each(|step| history.record(step));
        history
    }

    pub fn is_whole(&self) -> bool {
        self.done == script().len()
    }

    /// Sends steps until the script ends or one is not acknowledged.
    pub fn run(&mut self, client: &Client) -> Result<(), String> {
        while !self.is_whole() {
            self.step(client)?;
        }
        Ok(())
    }

    /// Sends the first step that was not yet acknowledged, if there is one.
    pub fn step(&mut self, client: &Client) -> Result<(), String> {
        let Some(step) = script().into_iter().nth(self.done) else {
            return Ok(());
        };
        let post =
            |set: &str, action, body| ask(client, "POST", &format!("/sets/{set}/{action}"), body);
        let named = |set: &str, numbers: &Range<u32>| json!({"keys": keys(set, numbers.clone())});
        match &step {
            Step::Create(set, body) => {
                ask(client, "PUT", &format!("/sets/{set}"), body.clone())?;
            }
            Step::Delete(set) => delete(client, &format!("/sets/{set}"))?,
            Step::Claim(set, numbers) => claim(client, self.done, set, named(set, numbers))?,
            Step::Remove(set, numbers) => {
                post(set, "remove", named(set, numbers))?;
            }
            Step::RemoveGroup(set, group) => {
                post(set, "remove", json!({"prefix": prefix(*group)}))?;
            }
            Step::OpenLease => {
                self.lease = post("pages", "leases", json!({"ttl": "1h"}))?["lease"].take();
            }
            Step::ClaimLeased(numbers) => {
                let mut body = named("pages", numbers);
                body["lease"] = self.lease.clone();
                body["payloads"] = numbers.clone().collect();
                claim(client, self.done, "pages", body)?;
            }
            Step::Ack(numbers) => {
                post("pages", "ack", named("pages", numbers))?;
            }
            Step::Release => {
                let lease = self.lease.as_str().unwrap();
                delete(client, &format!("/sets/pages/leases/{lease}"))?;
            }
        }
        self.record(&step);
        Ok(())
    }

    fn record(&mut self, step: &Step) {
        self.done += 1;
        self.model("default");
        // The script has one lease, so any id can stand for it.
        let lease: LeaseId = "1".parse().unwrap();
        let listed = |numbers: Range<u32>| Vec::from_iter(numbers.map(u64::from));
        match step.clone() {
            Step::Create(set, _) => _ = self.model(set),
            Step::Delete(set) => _ = self.sets.remove(set),
            Step::Claim(set, numbers) => {
                (self.model(set)).claim(&listed(numbers), &None, &Claim::default());
            }
            Step::Remove(set, numbers) => {
                (self.model(set)).remove(|key| numbers.contains(&(key as u32)));
            }
            Step::RemoveGroup(set, group) => {
                self.model(set).remove(|key| key as u32 / GROUP == group);
            }
            Step::OpenLease => _ = self.model("pages").leases.insert(lease, u64::MAX),
            Step::ClaimLeased(numbers) => {
                let claim = Claim {
                    holder: Some(Holder::Lease(lease)),
                    ..Claim::default()
                };
                self.model("pages").claim(&listed(numbers), &None, &claim);
            }
            Step::Ack(numbers) => _ = self.model("pages").ack(&listed(numbers), &None),
            Step::Release => self.model("pages").end_lease(lease, false),
        }
    }

    fn model(&mut self, set: &'static str) -> &mut SetModel {
        self.sets.entry(set).or_default()
    }

    /// Panics on a wrong answer or a refusal.
    #[track_caller]
    pub fn verify(&self, client: &Client) {
        assert_eq!(self.audit(client), Vec::<String>::new());
    }

    /// Asks for everything that the server should hold. Panics on a wrong answer, and returns what
    /// it refused to answer.
    pub fn audit(&self, client: &Client) -> Vec<String> {
        let mut outcomes = Vec::new();
        for (set, model) in &self.sets {
            let stored = keys(set, model.keys.keys().map(|&key| key as u32));
            outcomes.push(audit_params(client, set, model));
            outcomes.push(audit_keys(client, set, model));
            outcomes.push(audit_export(client, set, stored));
        }
        for (index, step) in script()[..self.done].iter().enumerate() {
            if let Step::Claim(set, numbers) = step
                && let Some(model) = self.sets.get(set)
                && numbers.clone().all(|n| model.keys.contains_key(&n.into()))
            {
                let body = json!({"keys": keys(set, numbers.clone())});
                outcomes.push(claim(client, index, set, body));
            }
        }
        if self.done > 0 && !self.sets.contains_key("gone") {
            let status = client.get("/sets/gone/params").status;
            assert!(matches!(status, 404 | 503), "a deleted set is back");
        }
        outcomes.into_iter().filter_map(Result::err).collect()
    }
}

/// Waits for the filter, so that the answers after this rest on it.
fn audit_params(client: &Client, set: &str, model: &SetModel) -> Result<(), String> {
    let params = wait_for("the filter", || {
        let params = ask(client, "GET", &format!("/sets/{set}/params"), Value::Null);
        Some(params).filter(|params| !params.as_ref().is_ok_and(|p| p["rebuilding"] == true))
    })?;
    assert_eq!(params["count"], model.keys.len(), "the count of {set}");
    assert_eq!(params["unfinished"], model.lease_stats().unfinished);
    assert_eq!(params["reclaimable"], model.lease_stats().reclaimable);
    Ok(())
}

/// Asks about each key that the script sends to the set, whether it has been sent yet or not.
fn audit_keys(client: &Client, set: &str, model: &SetModel) -> Result<(), String> {
    let numbers = script().into_iter().flat_map(|step| match step {
        Step::Claim(target, numbers) if target == set => numbers,
        Step::ClaimLeased(numbers) if set == "pages" => numbers,
        _ => 0..0,
    });
    let numbers: Vec<u32> = numbers.collect();
    let body = json!({"keys": keys(set, numbers.clone())});
    let answer = ask(client, "POST", &format!("/sets/{set}/check"), body)?;
    let wrong: Vec<_> = (numbers.iter().enumerate())
        .filter(|&(place, &n)| answer["present"][place] != model.keys.contains_key(&n.into()))
        .map(|(_, number)| number)
        .collect();
    assert!(wrong.is_empty(), "wrong answers in {set} for {wrong:?}");
    Ok(())
}

fn audit_export(client: &Client, set: &str, mut stored: Vec<String>) -> Result<(), String> {
    let text = fetch(client, "GET", &format!("/sets/{set}/export"), Value::Null)?;
    let mut exported: Vec<_> = text.lines().map(|line| line.trim_matches('"')).collect();
    exported.sort();
    stored.sort();
    let (got, wanted) = (exported.len(), stored.len());
    assert!(exported == stored, "{set} exports {got} keys of {wanted}");
    Ok(())
}

/// Every claim of the script is of keys that nobody else owns, so it and its retries hear "new".
fn claim(client: &Client, step: usize, set: &str, body: Value) -> Result<(), String> {
    let client = client.with_header("idempotency-key", &format!("step-{step}-of-the-script"));
    let all_new = json!(vec![true; body["keys"].as_array().unwrap().len()]);
    let answer = ask(&client, "POST", &format!("/sets/{set}/check-and-add"), body)?;
    assert!(answer["new"] == all_new, "step {step} heard {answer}");
    Ok(())
}

/// A 404 means that an earlier try got through.
fn delete(client: &Client, path: &str) -> Result<(), String> {
    let reply = (client.try_send("DELETE", path, b"")).map_err(|e| e.to_string())?;
    match reply.status {
        503 => return Err(reply.text()),
        404 => {}
        _ => drop(reply.ok()),
    }
    Ok(())
}

fn ask(client: &Client, method: &str, path: &str, body: Value) -> Result<Value, String> {
    fetch(client, method, path, body).map(|text| serde_json::from_str(&text).unwrap())
}

/// No answer and a 503 are errors; any other failure is a wrong answer.
fn fetch(client: &Client, method: &str, path: &str, body: Value) -> Result<String, String> {
    let reply = client.try_send(method, path, body.to_string().as_bytes());
    let reply = reply.map_err(|error| format!("{NO_ANSWER} to {method} {path}: {error}"))?;
    match reply.status {
        200..300 => Ok(reply.text()),
        503 => Err(reply.text()),
        status => panic!("{method} {path} answered {status}: {}", reply.text()),
    }
}

/// How an error starts if the connection broke.
pub const NO_ANSWER: &str = "no answer";
