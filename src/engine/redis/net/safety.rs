//! Refuses a node that could forget what it has acknowledged.

use redis::{FromRedisValue, Value};

use super::address::NodeAddress;
use super::errors::{error_in, is_denial, words};
use super::info::NodeInfo;
use super::node::{Dialer, NodeClient};

/// A setting that a node must have.
#[derive(Clone, Copy, PartialEq)]
struct Rule {
    setting: &'static str,
    wanted: &'static str,
    /// What the node does with any other value.
    harm: &'static str,
}

impl Rule {
    const fn new(setting: &'static str, wanted: &'static str, harm: &'static str) -> Self {
        Self {
            setting,
            wanted,
            harm,
        }
    }
}

const UNSYNCED: &str = "does not persist a write before it replies";
const NO_EVICTION: Rule = Rule::new("maxmemory-policy", "noeviction", "may evict keys");
const APPEND_ONLY: Rule = Rule::new("appendonly", "yes", UNSYNCED);
const REDIS: &[Rule] = &[
    NO_EVICTION,
    APPEND_ONLY,
    Rule::new("appendfsync", "always", UNSYNCED),
    Rule::new("no-appendfsync-on-rewrite", "no", UNSYNCED),
];
const KVROCKS: &[Rule] = &[
    Rule::new("rocksdb.write_options.sync", "yes", UNSYNCED),
    Rule::new("rocksdb.write_options.disable_wal", "no", UNSYNCED),
];

/// Without this setting, a failed Kvrocks primary that comes back as a replica resumes by sequence
/// number alone. It keeps writes that only it had, skips as many of the new primary's, and still
/// confirms them.
const SAME_HISTORY: Rule = Rule::new(
    "use-rsid-psync",
    "yes",
    "lets a replica differ from its primary after a failover",
);

/// How long a trial write may take to reach the append-only file.
const TRIAL_SYNC_MILLIS: u32 = 100;

/// Before 2.13 Kvrocks replied to `EXEC` before it committed, and its `WAIT` was finished in 2.14.
const OLDEST_KVROCKS: (u32, u32) = (2, 14);

pub fn check_not_sentinel(address: &NodeAddress, info: &NodeInfo) -> Result<(), String> {
    if info.get("sentinel_masters").is_none() {
        return Ok(());
    }
    let now = match info.subfield("master0", "address") {
        Some(primary) => format!(" (now {primary})"),
        None => String::new(),
    };
    Err(format!(
        "the store at {address} is a Sentinel, which holds no data: give a name or a proxy that \
         always leads to the primary{now}, or use a cluster"
    ))
}

/// Checks a node's role and settings. `is_replicated` applies the rules for replication even if the
/// node has no replica just now, as after a failover.
pub async fn check(
    node: &mut NodeClient,
    info: &NodeInfo,
    dialer: &Dialer,
    is_replicated: bool,
) -> Result<(), String> {
    let address = node.address.clone();
    let refuse = |why: &str| Err(format!("the store at {address} {why}"));
    if info.get("cluster_enabled") == Some("1") && !dialer.url.cluster {
        return refuse("is part of a cluster: start its URL with redis+cluster://");
    }
    if info.is_replica() && !dialer.url.cluster {
        return refuse("is a replica: give the address of its primary");
    }
    match info.kvrocks_version() {
        Some(version) => check_kvrocks(node, info, version, dialer, is_replicated).await,
        None => check_settings(node, info, REDIS, dialer).await,
    }
}

async fn check_kvrocks(
    node: &mut NodeClient,
    info: &NodeInfo,
    version: &str,
    dialer: &Dialer,
    is_replicated: bool,
) -> Result<(), String> {
    let refuse = |why: &str| Err(format!("the store at {} {why}", node.address));
    if major_and_minor(version).is_none_or(|release| release < OLDEST_KVROCKS) {
        let (major, minor) = OLDEST_KVROCKS;
        return refuse(&format!(
            "is Kvrocks {version}, which may confirm a write that it then loses: run release \
             {major}.{minor} or later"
        ));
    }
    if dialer.url.has_database() {
        return refuse(
            "is Kvrocks, where all database numbers share their keys: take `/DB` out of its URL, \
             and give each deployment a namespace, with its token as the password",
        );
    }

    let mut rules = KVROCKS.to_vec();
    if is_replicated || info.is_replica() || !info.replicas().is_empty() {
        rules.push(SAME_HISTORY);
    }
    check_settings(node, info, &rules, dialer).await?;
    if dialer.url.cluster {
        migrate_by_commands(node, dialer).await?;
    }
    Ok(())
}

fn major_and_minor(version: &str) -> Option<(u32, u32)> {
    let mut numbers = version.split('.');
    let major = numbers.next()?.parse().ok()?;
    let minor = numbers.next()?.parse().ok()?;
    Some((major, minor))
}

/// Checks the replicas of a Kvrocks primary outside a cluster, where no slot map lists them, because
/// both ends of a link need `SAME_HISTORY`. A replica that cannot be reached, or that attaches later,
/// is checked when it is promoted.
pub async fn check_replicas(primary: &NodeInfo, dialer: &Dialer) -> Result<(), String> {
    if !primary.is_kvrocks() || dialer.url.cluster {
        return Ok(());
    }
    for address in primary.replicas() {
        if let Ok(mut node) = NodeClient::dial(dialer, &address).await
            && let Ok(info) = node.info().await
            && info.is_kvrocks()
            && info.is_replica()
        {
            check_settings(&mut node, &info, &[SAME_HISTORY], dialer).await?;
        }
    }
    Ok(())
}

async fn check_settings(
    node: &mut NodeClient,
    info: &NodeInfo,
    rules: &[Rule],
    dialer: &Dialer,
) -> Result<(), String> {
    let mut questions = redis::pipe();
    for rule in rules {
        questions.cmd("CONFIG").arg("GET").arg(rule.setting);
    }
    let answers = node.exchange(&questions).await?;
    let error = answers.iter().find_map(error_in);

    let mut faults = Vec::new();
    let mut hidden = Vec::new();
    for (&rule, answer) in rules.iter().zip(answers) {
        let Rule {
            setting,
            wanted,
            harm,
        } = rule;
        match value_of(answer).as_deref().or(shown_in(info, rule)) {
            Some(value) if value == wanted => {}
            // The volatile policies evict only keys with a TTL, and firstseen sets none.
            Some(value) if rule == NO_EVICTION && value.starts_with("volatile-") => {}
            Some(value) => faults.push(format!("{harm}: set `{setting} {wanted}`, not `{value}`")),
            None => hidden.push(format!("`{setting} {wanted}`")),
        }
    }

    let refuse = |why: &str| Err(format!("the store at {} {why}", node.address));
    if !faults.is_empty() {
        return refuse(&faults.join("; it "));
    }
    if hidden.is_empty() || dialer.assume_durable {
        return Ok(());
    }

    let words = match &error {
        Some(error) => format!(" ({})", words(error)),
        None => String::new(),
    };
    if !error.as_ref().is_some_and(is_denial) {
        return refuse(&format!(
            "hides its settings{words}: make sure that it has {} or their equal, and say so with \
             --store-assume-durable",
            hidden.join(", ")
        ));
    }
    let remedy = if info.is_kvrocks() {
        "log in with its `requirepass`, or see \"Kvrocks\" in docs/scaling.md for a namespace's token"
    } else {
        "give its user the permission `+config|get`"
    };
    refuse(&format!("refused to show its settings{words}: {remedy}"))
}

/// The settings that `INFO` shows even where `CONFIG` is turned off.
fn shown_in(info: &NodeInfo, rule: Rule) -> Option<&str> {
    let yes_or_no = |flag| if flag == "0" { "no" } else { "yes" };
    match rule {
        NO_EVICTION => info.get("maxmemory_policy"),
        APPEND_ONLY => info.get("aof_enabled").map(yes_or_no),
        _ => None,
    }
}

/// Refuses a node whose append-only file is not yet written. After `CONFIG SET appendonly yes`,
/// nothing is durable until a rewrite has ended. `INFO` shows that state just like a routine rewrite,
/// which is safe, and only a trial write of `scratch_key` tells the two apart.
pub async fn check_log(
    node: &mut NodeClient,
    info: &NodeInfo,
    scratch_key: &[u8],
) -> Result<(), String> {
    let rewriting = [
        ("aof_rewrite_in_progress", "1"),
        ("aof_rewrite_scheduled", "1"),
        ("aof_last_bgrewrite_status", "err"),
    ];
    let shows = |(field, value)| info.get(field) == Some(value);
    if !rewriting.into_iter().any(shows) {
        return Ok(());
    }

    let mut trial = redis::pipe();
    trial
        .cmd("MULTI")
        .set(scratch_key, 1)
        .del(scratch_key)
        .cmd("EXEC");
    // Wait for the node's own file, and for no replica's.
    trial.cmd("WAITAOF").arg((1, 0, TRIAL_SYNC_MILLIS));
    let durable = match &node.exchange(&trial).await?[..] {
        [.., Value::Array(_), Value::Array(synced)] => synced.first() == Some(&Value::Int(1)),
        // Where the trial cannot run, as before Redis 7.2, a store's first rewrite counts as
        // unsafe.
        _ => !shows(("aof_base_size", "0")),
    };
    if !durable {
        return Err(format!(
            "the store at {} has not yet written its append-only file, and would lose writes in a \
             crash: wait until `aof_rewrite_in_progress` is 0 and `aof_last_bgrewrite_status` is ok",
            node.address
        ));
    }
    Ok(())
}

/// Kvrocks's default way of moving a slot reads through whatever `MULTI` is open at that moment,
/// and then crashes or leaves keys behind. It is our transactions that make it unsafe, and the
/// other way is only slower, so the setting is changed for the operator.
async fn migrate_by_commands(node: &mut NodeClient, dialer: &Dialer) -> Result<(), String> {
    const SETTING: &str = "migrate-type";
    const WANTED: &str = "redis-command";
    let found = node.ask(redis::cmd("CONFIG").arg("GET").arg(SETTING)).await;
    match found.ok().and_then(value_of) {
        Some(value) if value == WANTED => return Ok(()),
        None if dialer.assume_durable => return Ok(()),
        _ => {}
    }

    let mut change = redis::cmd("CONFIG");
    change.arg(("SET", SETTING, WANTED));
    if let Err(why) = node.ask::<()>(&change).await {
        return Err(format!(
            "{why}: set `{SETTING} {WANTED}`, or moving a slot can lose keys"
        ));
    }
    tracing::info!("set `{SETTING} {WANTED}` on the store at {}", node.address);
    Ok(())
}

/// The value in a reply to `CONFIG GET`.
fn value_of(answer: Value) -> Option<String> {
    let [_, value] = <[String; 2]>::from_redis_value(answer).ok()?;
    Some(value)
}
