//! Many clients at once on the same keys.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use firstseen::Error;
use firstseen::internals::engine::{Claim, KeySet, Verdict};
use firstseen::internals::model::{Ending, Failure, Holder};
use futures_util::FutureExt;
use futures_util::future::join_all;

use crate::support::rig::{
    Rig, batch, batch_with_versions, eventually, reclaim, settled, with_retry_id,
};

const CLIENTS: u64 = 6;
const FILTERS: [&str; 4] = ["bloom", "counting", "cuckoo", "bitmap"];

fn tiny(filter: &str) -> String {
    format!(r#"{{"keys":"integer","filter":"{filter}","capacity":20,"fpr":0.3}}"#)
}

fn some_keys(rng: &mut fastrand::Rng, below: u64) -> Vec<u64> {
    let keys: BTreeSet<u64> = (0..rng.usize(1..30)).map(|_| rng.u64(..below)).collect();
    keys.into_iter().collect()
}

fn chosen(keys: &[u64], answers: &[Verdict]) -> Vec<u64> {
    keys.iter()
        .zip(answers)
        .filter_map(|(&key, verdict)| verdict.is_new().then_some(key))
        .collect()
}

async fn at_once<T: Send + 'static, F: Future<Output = T> + Send + 'static>(
    client: impl Fn(u64) -> F,
) -> Vec<T> {
    let done = join_all((0..CLIENTS).map(|number| tokio::spawn(client(number)))).await;
    done.into_iter().map(Result::unwrap).collect()
}

type Request = (u64, Vec<u64>);

/// Returns the keys that it heard were new, and the requests that it must send again.
async fn try_each(
    set: Arc<dyn KeySet>,
    requests: Vec<Request>,
    seed: u64,
) -> (Vec<u64>, Vec<Request>) {
    let (mut new, mut unanswered) = (Vec::new(), Vec::new());
    let mut rng = fastrand::Rng::with_seed(seed);
    for (retry_id, keys) in requests {
        let claim = set.claim(batch(&*set, &keys), with_retry_id(retry_id));
        let answer = match rng.u8(..10) {
            0 => claim.now_or_never(),
            1 => Some(claim.await).filter(|_| false),
            _ => Some(claim.await),
        };
        match answer {
            Some(Ok(answers)) => new.extend(chosen(&keys, &answers)),
            None | Some(Err(Error::Unavailable(_))) => unanswered.push((retry_id, keys)),
            Some(Err(error)) => panic!("{error}"),
        }
        if rng.u8(..50) == 0 {
            set.rebuild().await.unwrap();
        }
    }
    (new, unanswered)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn each_key_is_new_once_despite_dropped_requests_failed_commits_and_crashes() {
    for (seed, filter) in (1..).zip(FILTERS) {
        let mut rig = Rig::on_fake_disk(seed);
        rig.put("set", &tiny(filter)).await;
        rig.fake().fail(0.2);
        let mut rng = fastrand::Rng::with_seed(seed);
        let (mut sent, mut new, mut pending) = (BTreeSet::new(), Vec::new(), Vec::<Request>::new());
        for round in 1.. {
            for _ in 0..if round <= 12 { 40 } else { 0 } {
                let keys = some_keys(&mut rng, 150 * round);
                sent.extend(keys.iter().copied());
                pending.push((rng.u64(1..), keys));
            }
            let (set, requests) = (rig.set("set").await, std::mem::take(&mut pending));
            let share = |client| {
                requests
                    .iter()
                    .skip(client)
                    .step_by(CLIENTS as usize)
                    .cloned()
                    .collect()
            };
            for answers in
                at_once(|n| try_each(set.clone(), share(n as usize), round * 10 + n)).await
            {
                new.extend(answers.0);
                pending.extend(answers.1);
            }
            if round >= 12 && pending.is_empty() {
                break;
            }
            if rng.bool() {
                rig.crash()
            } else {
                rig.restart().await
            }
        }
        new.sort_unstable();
        assert_eq!(new, sent.into_iter().collect::<Vec<_>>(), "{filter}");
        assert_eq!(
            rig.set("set").await.params().await.unwrap().count,
            new.len() as u64
        );
    }
}

/// Only its owner removes a key, and the key is then free: a stale cache or filter would show as a
/// key that stays present, or as a second owner whose removal finds nothing.
#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn keys_that_are_claimed_and_removed_in_a_race_have_one_owner_at_a_time() {
    for (seed, filter) in (1..).zip(FILTERS) {
        let rig = if seed % 2 == 0 {
            Rig::on_fake_disk(seed)
        } else {
            Rig::on_real_disk()
        };
        let set = rig.put("set", &tiny(filter)).await;
        let client = |number| {
            let set = set.clone();
            async move {
                let mut rng = fastrand::Rng::with_seed(number);
                for _ in 0..150 {
                    let keys = some_keys(&mut rng, 600);
                    let new = set
                        .claim(batch(&*set, &keys), Claim::default())
                        .await
                        .unwrap();
                    let own = batch(&*set, chosen(&keys, &new));
                    assert!(!set.check(own.clone()).await.unwrap().contains(&false));
                    assert!(!set.maybe(own.clone()).await.unwrap().contains(&false));
                    assert_eq!(set.remove(own.clone()).await.unwrap(), own.len() as u64);
                    if rng.u8(..30) == 0 {
                        set.rebuild().await.unwrap();
                    }
                }
            }
        };
        at_once(client).await;
        assert_eq!(settled(&*set).await.count, 0);
        assert!(
            !set.check(batch(&*set, 0..600))
                .await
                .unwrap()
                .contains(&true),
            "{filter}"
        );
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn each_abandoned_key_goes_to_one_of_many_reclaimers() {
    let rig = Rig::on_real_disk();
    let set = rig.put("set", "{}").await;
    let minute = Duration::from_secs(60);
    let holder = Some(Holder::Lease(set.open_lease(minute).await.unwrap()));
    set.claim(
        batch(&*set, 0..3000),
        Claim {
            holder,
            ..Claim::default()
        },
    )
    .await
    .unwrap();
    rig.clock.advance(minute);
    let reclaimer = |_| {
        let set = set.clone();
        async move {
            let (lease, mut keys) = (set.open_lease(minute).await.unwrap(), Vec::new());
            loop {
                match set.reclaim(reclaim(lease, 70, None)).await.unwrap() {
                    work if work.is_empty() => return keys,
                    work => keys.extend(work.into_iter().map(|work| work.key)),
                }
            }
        }
    };
    let keys = at_once(reclaimer).await.concat();
    assert_eq!(
        (keys.len(), keys.iter().collect::<BTreeSet<_>>().len()),
        (3000, 3000)
    );
    let leases = set.params().await.unwrap().leases;
    assert_eq!((leases.unfinished, leases.reclaimable), (3000, 0));
}

/// Each payload repeats its version, so a reclaim or a failure that wrote a stale entry would show.
#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn keys_that_change_while_workers_pass_them_around_keep_their_own_payloads() {
    let rig = Rig::on_real_disk();
    let set = rig.put("set", "{}").await;
    let client = |number: u64| {
        let set = set.clone();
        async move {
            let mut rng = fastrand::Rng::with_seed(number);
            for round in 0..60 {
                let (keys, version) = (some_keys(&mut rng, 40), format!("{number}.{round}"));
                let versions = Some(vec![Some(version.clone()); keys.len()]);
                let claim = Claim {
                    holder: Some(Holder::Queue(0)),
                    payloads: vec![Some(version.into()); keys.len()],
                    ..Claim::default()
                };
                let sent = batch_with_versions(&*set, &keys, &versions);
                let verdicts = set.claim(sent, claim).await.unwrap();
                assert!(!verdicts.contains(&Verdict::Duplicate));

                let lease = set.open_lease(Duration::from_secs(60)).await.unwrap();
                for work in set.reclaim(reclaim(lease, 10, None)).await.unwrap() {
                    assert_eq!(work.payload, work.version);
                }
                let failure = Failure {
                    reason: None,
                    retry_after: Some(Duration::ZERO),
                };
                set.fail(batch(&*set, 0..10), lease, failure).await.unwrap();
                set.end_lease(lease, Ending::Released).await.unwrap();
            }
        }
    };
    at_once(client).await;
    set.requeue(batch(&*set, 0..40)).await.unwrap();
    let lease = set.open_lease(Duration::from_secs(60)).await.unwrap();
    let work = set.reclaim(reclaim(lease, 99, None)).await.unwrap();
    assert_eq!(work.len(), 40);
    assert!(work.iter().all(|work| work.payload == work.version));
}

#[tokio::test]
async fn nobody_hears_of_a_key_before_it_is_synced() {
    let rig = Rig::on_fake_disk(1);
    let set = rig.put("set", "{}").await;
    let key = batch(&*set, ["a"]);
    rig.fake().stall(true);
    let mut first = set.claim(key.clone(), Claim::default());
    assert!((&mut first).now_or_never().is_none());
    eventually("the commit is written", async || {
        rig.fake().has_waiting_commit()
    })
    .await;
    let mut second = set.claim(key.clone(), Claim::default());
    let early = (
        (&mut first).now_or_never(),
        (&mut second).now_or_never(),
        set.check(key).await,
    );
    rig.fake().stall(false);
    assert_eq!(early, (None, None, Ok(vec![false])));
    assert_eq!(
        (first.await, second.await),
        (Ok(vec![Verdict::New]), Ok(vec![Verdict::Duplicate]))
    );
}

#[tokio::test]
async fn a_key_deleted_and_claimed_in_one_commit_stays_in_the_filter() {
    for filter in FILTERS {
        let rig = Rig::on_fake_disk(1);
        let set = rig.put("set", &tiny(filter)).await;
        let (key, ttl) = (batch(&*set, [1]), Duration::from_secs(1));
        set.claim(
            key.clone(),
            Claim {
                ttl: Some(ttl),
                ..Claim::default()
            },
        )
        .await
        .unwrap();
        // A stalled commit holds up the sweep, and lets the next two jobs queue up together.
        rig.fake().stall(true);
        set.claim(batch(&*set, [2]), Claim::default())
            .now_or_never();
        eventually("the commit is written", async || {
            rig.fake().has_waiting_commit()
        })
        .await;
        rig.clock.advance(ttl);
        set.remove(key.clone()).now_or_never();
        let mut claim = set.claim(key.clone(), Claim::default());
        let early = (&mut claim).now_or_never();
        rig.fake().stall(false);
        assert_eq!((early, claim.await), (None, Ok(vec![Verdict::New])));
        assert_eq!(set.maybe(key).await, Ok(vec![true]), "{filter}");
    }
}
