//! Refuses a node that could forget what it has acknowledged.

use redis::{FromRedisValue, Value};

use super::node::{Dialer, Info, Node};

/// A setting, the value that it must have, and what goes wrong otherwise.
type Rule = (&'static str, &'static str, &'static str);

const UNSYNCED: &str = "does not persist a write before it replies";
const NO_EVICTION: Rule = ("maxmemory-policy", "noeviction", "may evict keys");
const REDIS: &[Rule] = &[
    NO_EVICTION,
    ("appendonly", "yes", UNSYNCED),
    ("appendfsync", "always", UNSYNCED),
    ("no-appendfsync-on-rewrite", "no", UNSYNCED),
];
const KVROCKS: &[Rule] = &[
    ("rocksdb.write_options.sync", "yes", UNSYNCED),
    ("rocksdb.write_options.disable_wal", "no", UNSYNCED),
];

pub async fn check(node: &mut Node, info: &Info, dialer: &Dialer) -> Result<(), String> {
    let address = node.address.clone();
    let refuse = |why: &str| Err(format!("the store at {address} {why}"));
    if info.get("cluster_enabled") == Some("1") && !dialer.url.cluster {
        return refuse("is part of a cluster: start its URL with redis+cluster://");
    }
    if info.get("role") == Some("slave") && !dialer.url.cluster {
        return refuse("is a replica: give the address of its primary");
    }

    if info.is_kvrocks() && dialer.url.has_database() {
        return refuse(
            "is Kvrocks, where all database numbers share their keys: take `/DB` out of its URL, \
             and give each deployment a namespace, with its token as the password",
        );
    }

    let rules = if info.is_kvrocks() { KVROCKS } else { REDIS };
    let mut questions = redis::pipe();
    for (setting, ..) in rules {
        questions.cmd("CONFIG").arg("GET").arg(setting);
    }
    let (mut faults, mut hidden) = (Vec::new(), Vec::new());
    for (rule, answer) in rules.iter().zip(node.exchange(&questions).await?) {
        let (setting, wanted, harm) = *rule;
        // INFO shows the eviction policy even where CONFIG is turned off.
        let shown = (info.get("maxmemory_policy")).filter(|_| *rule == NO_EVICTION);
        match value_of(answer).as_deref().or(shown) {
            Some(value) if value == wanted => {}
            Some(value) => faults.push(format!("{harm}: set `{setting} {wanted}`, not `{value}`")),
            None => hidden.push(format!("`{setting} {wanted}`")),
        }
    }
    if !faults.is_empty() {
        return refuse(&faults.join("; it "));
    }
    if !hidden.is_empty() && !dialer.assume_durable {
        return refuse(&format!(
            "hides its settings: let its user run CONFIG GET, or make sure that it has {} or \
             their equal and say so with --store-assume-durable",
            hidden.join(", ")
        ));
    }
    if info.is_kvrocks() && dialer.url.cluster {
        migrate_by_commands(node, dialer).await?;
    }
    Ok(())
}

/// After `CONFIG SET appendonly yes` nothing is durable until a rewrite has ended. `INFO` shows
/// that just like a routine rewrite, which is safe; only a trial write of `scratch_key` tells them
/// apart.
pub async fn check_log(node: &mut Node, info: &Info, scratch_key: &[u8]) -> Result<(), String> {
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
    trial.cmd("WAITAOF").arg((1, 0, 100));
    let durable = match &node.exchange(&trial).await?[..] {
        [.., Value::Array(_), Value::Array(synced)] => synced.first() == Some(&Value::Int(1)),
        // Where the trial cannot run, as before Redis 7.2, a store's first rewrite counts as
        // unsafe.
        _ => !shows(("aof_base_size", "0")),
    };
    durable.then_some(()).ok_or_else(|| {
        format!(
            "the store at {} has not yet written its append-only file, and would lose writes in a \
             crash: wait until `aof_rewrite_in_progress` is 0 and `aof_last_bgrewrite_status` is ok",
            node.address
        )
    })
}

/// Kvrocks's default way of moving a slot reads through whatever `MULTI` is open at that moment,
/// and then crashes or leaves keys behind. It is our transactions that make it unsafe, and the
/// other way is only slower, so the setting is changed for the operator.
async fn migrate_by_commands(node: &mut Node, dialer: &Dialer) -> Result<(), String> {
    const SETTING: &str = "migrate-type";
    const WANTED: &str = "redis-command";
    let found = node.ask(redis::cmd("CONFIG").arg("GET").arg(SETTING)).await;
    match found.ok().and_then(value_of) {
        Some(value) if value == WANTED => return Ok(()),
        None if dialer.assume_durable => return Ok(()),
        _ => {}
    }
    let mut change = redis::cmd("CONFIG");
    let changed = node.ask::<()>(change.arg(("SET", SETTING, WANTED))).await;
    changed.map_err(|why| {
        format!("{why}: set `{SETTING} {WANTED}`, or moving a slot can lose keys")
    })?;
    tracing::info!("set `{SETTING} {WANTED}` on the store at {}", node.address);
    Ok(())
}

fn value_of(answer: Value) -> Option<String> {
    let [_, value] = <[String; 2]>::from_redis_value(answer).ok()?;
    Some(value)
}
