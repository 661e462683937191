//! What a set does alike in a folder and on a server.

use std::time::Duration;

use firstseen::{
    Claimed, Client, EngineOptions, Error, Failure, Key, KeyKind, Set, SetAside, Store, Work,
    WorkOptions, Worked,
};
use futures_util::future::join_all;
use futures_util::{FutureExt, TryStreamExt};
use serde_json::{Value, json};

use super::{letters, of_kind};
use crate::support::Server;
use crate::support::rig::eventually;
use crate::support::set::keys;

const HOUR: Duration = Duration::from_secs(3600);

macro_rules! on_both {
    ($($case:ident: $kind:ident,)*) => {$(
        mod $case {
            use super::*;

            #[tokio::test]
            async fn in_a_folder() {
                let dir = tempfile::tempdir().unwrap();
                let options = EngineOptions { max_attempts: 2, ..EngineOptions::default() };
                let store = Store::open_with(dir.path(), options).await.unwrap();
                $case(store.put_set("set", of_kind(KeyKind::$kind)).await.unwrap()).await;
            }

            #[tokio::test]
            async fn on_a_server() {
                let server = Server::builder().args(["--max-attempts", "2"]).start();
                let client = Client::new(server.url()).unwrap();
                $case(client.put_set("set", of_kind(KeyKind::$kind)).await.unwrap()).await;
            }
        }
    )*};
}

on_both! {
    each_key_sent_gets_one_answer: Url,
    a_long_list_keeps_its_positions: Bytes,
    any_bytes_come_back_as_sent: Bytes,
    integers_come_back_as_digits: Integer,
    identical_claims_at_once_share_no_key: Bytes,
    a_cancelled_claim_is_safe_to_repeat: Bytes,
    a_cancelled_reclaim_is_safe_to_repeat: Bytes,
    work_moves_between_leases_and_is_set_aside: Url,
    every_set_aside_key_is_listed_and_requeued: Bytes,
    versions_travel_with_their_work: Bytes,
    workers_share_a_crawl_and_set_only_the_bad_page_aside: Bytes,
    a_worker_that_is_stopped_gives_its_page_back: Bytes,
    a_lease_lasts_while_it_is_held: Bytes,
    a_ttl_expires_keys: Bytes,
    a_set_is_looked_into: Url,
    senseless_values_are_refused: Url,
}

async fn exported(set: &Set) -> Vec<Vec<u8>> {
    let keys: Vec<Key> = set.export().await.unwrap().try_collect().await.unwrap();
    let mut keys: Vec<_> = keys.iter().map(|key| key.as_ref().to_vec()).collect();
    keys.sort();
    keys
}

async fn count(set: &Set) -> u64 {
    set.params().await.unwrap().count
}

async fn each_key_sent_gets_one_answer(set: Set) {
    let (a, b) = ("http://a.example/", "http://b.example/");
    assert_eq!(
        letters(set.claim([a, "HTTP://A.example/#x", "", b, a]).await),
        "ndrnd"
    );
    assert_eq!(letters(set.claim([""; 0]).await), "");
    let checked = set.check([b, "", "http://c.example/", b]).await.unwrap();
    let checked = checked
        .into_iter()
        .map(|answer| answer.map_err(|key| key.index));
    assert!(checked.eq([Ok(true), Err(1), Ok(false), Ok(true)]));

    let removed = set.remove(["", a, a]).await.unwrap();
    assert_eq!((removed.count, removed.rejected[0].index), (1, 0));
    assert_eq!(set.add([a, a, b]).await.unwrap().count, 1);
    assert_eq!(set.remove_prefix("http://B.example").await, Ok(1));
    assert_eq!(exported(&set).await, [a.as_bytes()]);
}

async fn a_long_list_keeps_its_positions(set: Set) {
    // The second part has the same keys as the first, and must not pass for its retry.
    let mut list = [keys("k", 10_000), keys("k", 10_000), keys("last", 2)].concat();
    list.insert(20_001, "x".repeat(17 << 20));
    let answers = set.claim(&list).await;
    assert!(
        matches!(&answers.as_ref().unwrap()[20_001], Claimed::Rejected(key) if key.index == 20_001)
    );
    assert!(letters(answers) == "n".repeat(10_000) + &"d".repeat(10_000) + "nrn");
}

async fn any_bytes_come_back_as_sent(set: Set) {
    let odd: [&[u8]; 4] = [b"\0", b"\"\n", b"12345678", b"caf\xe9"];
    let lease = set.lease(HOUR).await.unwrap();
    assert_eq!(letters(lease.claim(odd).await), "nnnn");
    lease.release().await.unwrap();
    assert_eq!(exported(&set).await, odd);
    let work = set.lease(HOUR).await.unwrap().reclaim(9).await.unwrap();
    assert_eq!(
        set.ack(work.iter().map(|work| &work.key))
            .await
            .unwrap()
            .count,
        4
    );
}

async fn integers_come_back_as_digits(set: Set) {
    let (most, lease) = (u64::MAX.to_string(), set.lease(HOUR).await.unwrap());
    assert_eq!(letters(lease.claim([&most, "-1"]).await), "nr");
    assert_eq!(letters(set.claim(["007", "7"]).await), "nd");
    lease.release().await.unwrap();
    assert_eq!(exported(&set).await, [most.as_bytes(), b"7"]);
    let work = set.lease(HOUR).await.unwrap().reclaim(9).await.unwrap();
    assert_eq!(work[0].key.as_str(), Some(&*most));
}

async fn identical_claims_at_once_share_no_key(set: Set) {
    let list = keys("k", 500);
    // All eight find the same cancelled call, and only one may become its retry.
    set.claim(&list).now_or_never();
    let claim = |_| {
        let (set, list) = (set.clone(), list.clone());
        tokio::spawn(async move { letters(set.claim(list).await) })
    };
    let answers = join_all((0..8).map(claim)).await.into_iter();
    let answers: String = answers.map(Result::unwrap).collect();
    assert_eq!(answers.matches('n').count(), 500);
}

/// Polls a call until `done` holds, but never far enough to hear its answer, and then drops it.
/// Returns false if the answer came first.
async fn cancel_after(call: impl Future, done: impl AsyncFn() -> bool) -> bool {
    let mut call = Box::pin(call);
    while (&mut call).now_or_never().is_none() {
        tokio::time::sleep(Duration::from_millis(50)).await;
        if done().await {
            return true;
        }
    }
    false
}

async fn a_cancelled_claim_is_safe_to_repeat(set: Set) {
    for round in 0..100 {
        let list = keys(&format!("{round}/"), 3);
        let stored = async || set.check(&list).await.unwrap()[0] == Ok(true);
        if cancel_after(set.claim(&list), stored).await {
            assert_eq!(letters(set.claim(&list[..2]).await), "dd");
            assert_eq!(letters(set.clone().claim(&list).await), "nnn");
            return assert_eq!(letters(set.claim(&list).await), "ddd");
        }
    }
    panic!("no claim was cancelled in time");
}

async fn a_cancelled_reclaim_is_safe_to_repeat(set: Set) {
    let taker = set.lease(HOUR).await.unwrap();
    for round in 0..100 {
        let (key, dead) = (round.to_string(), set.lease(HOUR).await.unwrap());
        dead.claim([&key]).await.unwrap();
        dead.release().await.unwrap();
        let taken = async || set.params().await.unwrap().leases.reclaimable == 0;
        if cancel_after(taker.reclaim(9), taken).await {
            assert_eq!(taker.reclaim(9).await.unwrap()[0].key.to_string(), key);
            return assert_eq!(taker.reclaim(9).await, Ok(vec![]));
        }
    }
    panic!("no reclaim was cancelled in time");
}

async fn work_moves_between_leases_and_is_set_aside(set: Set) {
    let pairs = [
        ("HTTP://A.example/#x", json!({"depth": 1})),
        ("http://a.example/", json!("second spelling")),
        ("http://b.example/", json!("x".repeat(70_000))),
        ("http://c.example/", Value::Null),
    ];
    let first = set.lease(HOUR).await.unwrap();
    let with_payload = |(key, payload): &_| Work::new(key).with_payload(payload).unwrap();
    assert_eq!(
        letters(first.claim(pairs.iter().map(with_payload)).await),
        "ndrn"
    );
    first.release().await.unwrap();

    let second = set.lease(HOUR).await.unwrap();
    let mut work = second.reclaim(9).await.unwrap();
    work.sort_by_key(|work| work.key.clone());
    let got = work
        .iter()
        .map(|work| (work.key.as_str().unwrap(), work.payload().unwrap()));
    assert!(got.eq([pairs[0].clone(), pairs[3].clone()]));
    assert!(matches!(work[0].payload::<u32>(), Err(Error::Invalid(_))));
    assert_eq!(set.ack([&work[1].key]).await.unwrap().count, 1);

    let later = Failure::new("busy").retry_after(Duration::from_millis(1));
    assert_eq!(second.fail(&work, later).await.unwrap().count, 1);
    eventually("its retry", async || {
        second.reclaim(9).await.unwrap() == work[..1]
    })
    .await;
    second
        .fail(&work, Failure::new("é".repeat(200)))
        .await
        .unwrap();
    let listed = SetAside {
        work: work[0].clone(),
        attempts: 2,
        reason: Some("é".repeat(128)),
    };
    assert_eq!(set.set_aside(9).await.unwrap(), [listed]);
    assert_eq!(set.requeue([&work[0].key]).await.unwrap().count, 1);
}

async fn every_set_aside_key_is_listed_and_requeued(set: Set) {
    let (all, lease) = (keys("k", 12_000), set.lease(HOUR).await.unwrap());
    lease.claim(&all).await.unwrap();
    for (keys, reason) in [(&all[..10], "few"), (&all[10..], "many")] {
        lease
            .fail(keys, Failure::new(reason).permanent())
            .await
            .unwrap();
    }
    assert_eq!(set.set_aside(usize::MAX).await.unwrap().len(), 12_000);
    assert_eq!(set.requeue_reasons(["few"]).await, Ok(10));
    assert_eq!(set.requeue_all().await, Ok(11_990));
}

async fn versions_travel_with_their_work(set: Set) {
    let page = |version| [Work::new("a").with_version(version), Work::new("b")];
    assert_eq!(letters(set.queue(page("1")).await), "nn");
    let old = set.lease(HOUR).await.unwrap().reclaim(9).await.unwrap();
    assert_eq!(old, page("1"));
    assert_eq!(letters(set.queue(page("2")).await), "cd");
    assert_eq!(letters(set.claim(page("2")).await), "dd");
    assert_eq!(set.ack(&old).await.unwrap().count, 1);
    assert_eq!(set.ack(["a"]).await.unwrap().count, 1);
}

async fn workers_share_a_crawl_and_set_only_the_bad_page_aside(set: Set) {
    set.queue(["0"]).await.unwrap();
    let worker = |concurrency| {
        let options = WorkOptions {
            concurrency,
            retry_after: Duration::from_millis(1),
            ..WorkOptions::default()
        };
        let set = set.clone();
        let handle = async |work: Work| {
            let page: u32 = work.key.to_string().parse()?;
            tokio::time::sleep(Duration::from_millis(10)).await;
            let children = [2 * page + 1, 2 * page + 2]
                .into_iter()
                .filter(|&n| n < 100);
            let others = ["0", "not a number", if page == 7 { "" } else { "1" }].map(String::from);
            Ok(children.map(|n| n.to_string()).chain(others))
        };
        tokio::spawn(async move { set.work(options, handle).await.unwrap() })
    };
    let worked = join_all([1, 3].map(worker)).await.into_iter();
    let worked = Vec::from_iter(worked.map(Result::unwrap));
    let sum = |of: fn(&Worked) -> u64| worked.iter().map(of).sum::<u64>();
    assert_eq!(
        [sum(|w| w.finished), sum(|w| w.failed), sum(|w| w.rejected)],
        [100, 2, 1]
    );
    assert!(worked.iter().all(|worked| worked.set_aside == 1));
    let bad = set.set_aside(9).await.unwrap().remove(0);
    assert_eq!(bad.reason.unwrap(), "invalid digit found in string");
    assert_eq!(set.params().await.unwrap().leases.leases, 0);
}

async fn a_worker_that_is_stopped_gives_its_page_back(set: Set) {
    set.queue(["slow"]).await.unwrap();
    for _ in 0..3 {
        let started = tokio::sync::Notify::new();
        let handle = async |_| {
            started.notify_one();
            std::future::pending::<Result<Vec<Work>, _>>().await
        };
        let worked = set.work_until(started.notified(), WorkOptions::default(), handle);
        assert_eq!(worked.await, Ok(Worked::default()));
    }
    assert_eq!(set.params().await.unwrap().leases.reclaimable, 1);
}

async fn a_lease_lasts_while_it_is_held(set: Set) {
    // A stall of the machine may make a renewal late, so only one lease has to last.
    eventually("a lease outlives its ttl", async || {
        let lease = set.lease(Duration::from_millis(600)).await.unwrap();
        tokio::time::sleep(Duration::from_millis(1300)).await;
        lease.claim(["a"]).await != Err(Error::LeaseLapsed)
    })
    .await;
    let taker = set.lease(HOUR).await.unwrap();
    let has_lapsed = async || !taker.reclaim(9).await.unwrap().is_empty();
    eventually("the dropped lease lapses", has_lapsed).await;

    let starved = set.lease(Duration::from_millis(20)).await.unwrap();
    std::thread::sleep(Duration::from_millis(100));
    assert_eq!(starved.claim(["b"]).await, Err(Error::LeaseLapsed));
}

async fn a_set_is_looked_into(set: Set) {
    let (odd, prefix) = (
        "https://a.example/?q=b+c&d=%25#!e",
        "https://a.example/?q=b+c&d=%25#!",
    );
    set.claim(["https://a.example/1", "http://b.example/"])
        .await
        .unwrap();
    set.queue([odd]).await.unwrap();
    assert_eq!(set.count(prefix).await, Ok(1));
    assert!(matches!(
        set.count("https://a.example/#top").await,
        Err(Error::Invalid(_))
    ));
    let largest = firstseen::HostCount {
        host: "a.example".into(),
        count: 2,
    };
    assert_eq!(set.hosts(1).await, Ok(vec![largest]));
    for (prefix, state) in [
        (Some(prefix), None),
        (None, Some(firstseen::KeyState::Unfinished)),
    ] {
        let keys = set.export_matching(prefix, state).await.unwrap();
        let keys: Vec<_> = keys
            .map_ok(|key| key.to_string())
            .try_collect()
            .await
            .unwrap();
        assert_eq!(keys, [odd]);
    }
}

async fn a_ttl_expires_keys(set: Set) {
    let brief = set.with_ttl(Duration::from_millis(1));
    assert_eq!(letters(set.claim(["lasting"]).await), "n");
    assert_eq!(letters(brief.claim(["brief"]).await), "n");
    eventually("expiry", async || count(&set).await == 1).await;
    assert_eq!(letters(set.claim(["brief", "lasting"]).await), "nd");
}

async fn senseless_values_are_refused(set: Set) {
    let unwritable = std::collections::HashMap::from([((1, 2), 3)]);
    let lease = set.lease(HOUR).await.unwrap();
    let errors = [
        set.lease(Duration::ZERO).await.err(),
        set.with_ttl(Duration::MAX).claim(["a"]).await.err(),
        set.remove_prefix("").await.err(),
        set.remove_prefix("http://a.example/#x").await.err(),
        set.set_aside(0).await.err(),
        lease.reclaim(0).await.err(),
        Work::new("a").with_payload(unwritable).err(),
    ];
    for error in errors {
        assert!(matches!(error, Some(Error::Invalid(_))), "{error:?}");
    }
    assert_eq!(count(&set).await, 0);
}
