//! Particular behaviours that a random run would not pin down.

use std::collections::BTreeSet;
use std::fs;
use std::sync::Arc;
use std::time::Duration;

use firstseen::Error;
use firstseen::internals::engine::embedded::{EmbeddedEngine, restore_into};
use firstseen::internals::engine::{Claim, Engine, EngineOptions, KeySet, Verdict};
use firstseen::internals::model::{Ending, Holder, Record, RetryId};
use futures_util::future::join_all;

use crate::support::rig::{
    ManualClock, Rig, START, batch, collect, eventually, reclaim, settled, with_retry_id,
};

const HOUR: Duration = Duration::from_secs(3600);

async fn add(set: &dyn KeySet, keys: std::ops::Range<u64>) {
    for start in keys.clone().step_by(500) {
        let keys = batch(
            set,
            (start..keys.end.min(start + 500)).map(|n| format!("key/{n}")),
        );
        assert!(
            !set.claim(keys, Claim::default())
                .await
                .unwrap()
                .contains(&Verdict::Duplicate)
        );
    }
}

#[tokio::test]
async fn a_no_from_the_filter_skips_the_store() {
    let rig = Rig::on_real_disk();
    let set = rig.put("set", r#"{"capacity":5000,"fpr":0.01}"#).await;
    add(&*set, 0..5000).await;
    let before = set.params().await.unwrap().traffic;
    assert!(
        !set.check(batch(&*set, 0..20_000))
            .await
            .unwrap()
            .contains(&true)
    );
    let after = set.params().await.unwrap().traffic;
    let reads = after.store_reads - before.store_reads;
    assert!((50..400).contains(&reads), "{reads}");
    assert_eq!(
        after.store_reads_saved - before.store_reads_saved,
        20_000 - reads
    );
}

#[tokio::test]
async fn a_saved_filter_is_used_after_a_clean_stop_and_never_hides_a_later_write() {
    let mut rig = Rig::on_real_disk();
    let set = rig.put("set", r#"{"capacity":10000,"fpr":0.0001}"#).await;
    add(&*set, 0..100).await;
    // A Bloom filter keeps a removed key's bits until it is rebuilt, which tells the two apart.
    let removed = batch(&*set, ["key/0"]);
    set.remove(removed.clone()).await.unwrap();
    rig.restart().await;
    let set = rig.set("set").await;
    settled(&*set).await;
    assert_eq!(set.maybe(removed.clone()).await, Ok(vec![true]));

    add(&*set, 100..101).await;
    rig.crash();
    let set = rig.set("set").await;
    settled(&*set).await;
    assert_eq!(set.maybe(batch(&*set, ["key/100"])).await, Ok(vec![true]));
}

#[tokio::test]
async fn a_large_filter_comes_back_from_its_checkpoint_with_the_keys_claimed_since() {
    let mut rig = Rig::on_real_disk();
    let mut set = rig.put("set", r#"{"capacity":40000,"fpr":0.0001}"#).await;
    let key = |n: u32| format!("{:032x}", xxhash_rust::xxh3::xxh3_128(&n.to_le_bytes()));
    let claim = async |set: &dyn KeySet, numbers: std::ops::Range<u32>| {
        for start in numbers.step_by(500) {
            let keys = batch(set, (start..start + 500).map(key));
            set.claim(keys, Claim::default()).await.unwrap();
        }
    };
    claim(&*set, 0..500).await;
    // Only a rebuild would clear its bits.
    set.remove(batch(&*set, [key(0)])).await.unwrap();
    claim(&*set, 500..20_000).await;
    let folder = rig.dir.path().join("filters");
    let saved = || {
        let files = std::fs::read_dir(&folder).into_iter().flatten().flatten();
        files
            .filter(|it| it.path().extension().unwrap() == "filter")
            .count()
    };
    eventually("a checkpoint", async || saved() == 1).await;

    for end in [22_000, 24_000] {
        claim(&*set, end - 2000..end).await;
        rig.crash();
        set = rig.set("set").await;
        settled(&*set).await;
        let maybe = set.maybe(batch(&*set, (0..end).map(key))).await.unwrap();
        assert!(!maybe.contains(&false));
        assert_eq!(set.maybe(batch(&*set, ["other"])).await, Ok(vec![false]));
    }
    rig.engine().delete_set("set").await.unwrap();
    eventually("its deletion", async || saved() == 0).await;
}

#[tokio::test]
async fn expired_keys_and_deleted_sets_give_their_disk_space_back() {
    let rig = Rig::on_real_disk();
    let disk_bytes = || rig.engine().stats().disk_bytes;
    for by_expiry in [true, false] {
        let set = rig.put("set", r#"{"ttl":"1h"}"#).await;
        add(&*set, 0..40_000).await;
        assert!(disk_bytes() > 150_000, "{}", disk_bytes());
        if by_expiry {
            rig.clock.advance(HOUR);
            assert_eq!(set.params().await.unwrap().count, 0);
        } else {
            rig.engine().delete_set("set").await.unwrap();
        }
        eventually("the space comes back", async || disk_bytes() < 60_000).await;
    }
}

#[tokio::test]
async fn acknowledged_payloads_leave_the_disk_of_an_idle_engine() {
    let rig = Rig::on_real_disk();
    let set = rig.put("set", "{}").await;
    add(&*set, 0..20_000).await;
    let (keys, payload) = (batch(&*set, 0..100), |n| {
        format!("\"cookie={}\"", n).repeat(2000)
    });
    let claim = Claim {
        holder: Some(Holder::Queue(0)),
        payloads: (0..100).map(|n| Some(payload(n).into())).collect(),
        ..Claim::default()
    };
    set.claim(keys.clone(), claim).await.unwrap();
    add(&*set, 20_000..22_000).await;
    let has_cookies = || {
        let files = fs::read_dir(rig.dir.path()).unwrap();
        let mut files = files.filter_map(|file| fs::read(file.ok()?.path()).ok());
        files.any(|bytes| memchr::memmem::find(&bytes, b"cookie=").is_some())
    };
    eventually("the payloads are stored", async || has_cookies()).await;
    assert_eq!(set.ack(keys).await, Ok(100));
    eventually("the payloads are gone", async || !has_cookies()).await;
}

#[tokio::test]
async fn a_clock_set_back_across_a_restart_revives_no_key() {
    let mut rig = Rig::on_real_disk();
    let set = rig.put("set", r#"{"ttl":"1h"}"#).await;
    add(&*set, 0..1).await;
    rig.clock.advance(HOUR);
    add(&*set, 1..2).await;
    rig.clock = Arc::new(ManualClock::at(START - 1_000_000));
    rig.crash();
    let (set, keys) = (rig.set("set").await, batch(&*set, ["key/0", "key/1"]));
    assert_eq!(set.check(keys.clone()).await, Ok(vec![false, true]));
    // Time runs slower while the clock catches up.
    rig.clock.advance(HOUR + HOUR / 4);
    assert_eq!(set.check(keys).await, Ok(vec![false, false]));
}

#[tokio::test]
async fn keys_that_expired_in_a_long_downtime_leave_the_disk_once_the_clock_has_held() {
    let mut rig = Rig::on_real_disk();
    add(&*rig.put("set", r#"{"ttl":"1h"}"#).await, 0..40_000).await;
    let mut restart_at = async |time| {
        rig.engine().close().await.unwrap();
        rig.clock = Arc::new(ManualClock::at(time));
        rig.crash();
        // Another set's keys expire and are swept meanwhile, if anything is.
        let other = rig.put("other", r#"{"ttl":"1s"}"#).await;
        other
            .claim(batch(&*other, [time]), Claim::default())
            .await
            .unwrap();
        rig.clock.advance(Duration::from_secs(1));
        rig.wait_for_maintenance().await;
        rig.set("set").await.params().await.unwrap().count
    };
    const DAYS: u64 = 10 * 86_400_000;
    assert_eq!(restart_at(START + DAYS).await, 0);
    assert_eq!(restart_at(START + DAYS + 60_000).await, 0);
    assert_eq!(restart_at(START + 60_000).await, 40_000);
    assert_eq!(restart_at(START + DAYS).await, 0);
    rig.clock.advance(HOUR);
    let disk_bytes = || rig.engine().stats().disk_bytes;
    eventually("the space comes back", async || disk_bytes() < 60_000).await;
}

#[tokio::test]
async fn swept_keys_leave_each_kind_of_filter_and_can_be_claimed_again() {
    for filter in ["counting", "cuckoo", "bitmap"] {
        let rig = Rig::on_real_disk();
        let json = format!(r#"{{"keys":"integer","filter":"{filter}","ttl":"1h","fpr":1e-6}}"#);
        let set = rig.put("set", &json).await;
        let keys = batch(&*set, 0..500);
        for _ in 0..3 {
            let claimed = set.claim(keys.clone(), Claim::default()).await;
            assert_eq!(claimed, Ok(vec![Verdict::New; 500]));
            assert_eq!(set.maybe(keys.clone()).await, Ok(vec![true; 500]));
            rig.clock.advance(HOUR);
            let is_forgotten = async || set.maybe(keys.clone()).await == Ok(vec![false; 500]);
            eventually("the filter forgets the keys", is_forgotten).await;
        }
    }
}

#[tokio::test]
async fn readiness_fails_with_the_disk_and_returns_without_traffic() {
    let rig = Rig::on_fake_disk(1);
    let set = rig.put("set", "{}").await;
    rig.fake().fail(1.0);
    let claim = async || set.claim(batch(&*set, ["a"]), Claim::default()).await;
    assert!(matches!(claim().await, Err(Error::Unavailable(_))));
    assert!(rig.engine().ready().await.is_err());
    rig.fake().fail(0.0);
    eventually("it is ready again", async || {
        rig.engine().ready().await.is_ok()
    })
    .await;
    assert_eq!(claim().await, Ok(vec![Verdict::New]));
}

#[tokio::test]
async fn a_restored_folder_holds_the_same_and_serves_only_once_whole() {
    let rig = Rig::on_real_disk();
    add(&*rig.put("plain", r#"{"ttl":"99years"}"#).await, 0..2000).await;
    let set = rig.put("pages", r#"{"keys":"url"}"#).await;
    let (dead, alive) = (
        set.open_lease(HOUR).await.unwrap(),
        set.open_lease(HOUR).await.unwrap(),
    );
    let urls = batch(&*set, ["HTTP://A.example#1", "http://b.example/"]);
    let claim = Claim {
        holder: Some(Holder::Lease(dead)),
        payloads: vec![Some("{}".into()), None],
        ..with_retry_id(1)
    };
    set.claim(urls, claim).await.unwrap();
    set.end_lease(dead, Ending::Released).await.unwrap();
    let work = set
        .reclaim(reclaim(alive, 1, RetryId::from_stored(2)))
        .await
        .unwrap();
    assert_eq!(work[0].key, b"HTTP://A.example#1");
    let records = collect(rig.engine().dump().await.unwrap()).await;

    let target = tempfile::tempdir().unwrap();
    let options = || EngineOptions {
        clock: rig.clock.clone(),
        ..EngineOptions::default()
    };
    let mut cut_short = restore_into(target.path(), options()).unwrap();
    cut_short.write(records[..100].to_vec()).await.unwrap();
    drop(cut_short);
    let refusal = EmbeddedEngine::open(target.path(), options())
        .err()
        .unwrap();
    assert!(refusal.to_string().contains("did not finish"), "{refusal}");

    let mut restorer = restore_into(target.path(), options()).unwrap();
    for chunk in records.chunks(700) {
        restorer.write(chunk.to_vec()).await.unwrap();
    }
    restorer.finish().await.unwrap();
    assert!(matches!(
        restore_into(target.path(), options()),
        Err(Error::Conflict(_))
    ));
    let restored = EmbeddedEngine::open(target.path(), options()).unwrap();
    assert!(collect(restored.dump().await.unwrap()).await == records);
    let copy = restored.set("pages").await.unwrap();
    assert_eq!(
        copy.params().await.unwrap().leases,
        set.params().await.unwrap().leases
    );
    assert_eq!(
        copy.reclaim(reclaim(alive, 1, RetryId::from_stored(2)))
            .await,
        Ok(work)
    );
}

#[tokio::test]
async fn other_files_in_the_data_folder_are_left_alone() {
    let mut rig = Rig::on_real_disk();
    let files = ["1.log", "notes.table", "filters/notes"].map(|name| rig.dir.path().join(name));
    fs::create_dir(rig.dir.path().join("filters")).unwrap();
    files
        .iter()
        .for_each(|file| fs::write(file, "mine").unwrap());
    rig.restart().await;
    assert!(files.iter().all(|file| file.exists()));
}

#[tokio::test]
async fn a_reclaim_of_one_key_leaves_20_000_overdue_ones_waiting() {
    let rig = Rig::on_real_disk();
    let set = rig.put("set", r#"{"ttl":"1h"}"#).await;
    let claim = Claim {
        holder: Some(Holder::Lease(set.open_lease(HOUR).await.unwrap())),
        ..Claim::default()
    };
    set.claim(batch(&*set, 0..20_000), claim).await.unwrap();
    rig.clock.advance(2 * HOUR);
    let lease = set.open_lease(HOUR).await.unwrap();
    assert_eq!(set.reclaim(reclaim(lease, 1, None)).await.unwrap().len(), 1);
    let params = set.params().await.unwrap();
    assert_eq!((params.count, params.leases.reclaimable), (20_000, 19_999));
}

#[tokio::test]
async fn the_keys_of_10_000_leases_that_lapse_together_all_come_back_once() {
    let rig = Rig::on_real_disk();
    let (set, other) = (rig.put("set", "{}").await, rig.put("other", "{}").await);
    join_all((0..10_000).map(async |number| {
        let claim = Claim {
            holder: Some(Holder::Lease(set.open_lease(HOUR).await.unwrap())),
            ..Claim::default()
        };
        set.claim(batch(&*set, [number]), claim).await.unwrap();
    }))
    .await;
    rig.clock.advance(HOUR);
    let (lease, mut taken) = (set.open_lease(HOUR).await.unwrap(), BTreeSet::new());
    for round in 0..10_000 / 16 {
        let work = set.reclaim(reclaim(lease, 16, None)).await.unwrap();
        taken.extend(work.into_iter().map(|work| work.key));
        assert_eq!(taken.len() as u64, 16 * (round + 1));
        add(&*other, round..round + 1).await;
    }
    assert_eq!(set.params().await.unwrap().leases.reclaimable, 0);
}

#[tokio::test]
async fn an_idle_workers_receipts_do_not_pile_up() {
    let rig = Rig::on_real_disk();
    let set = rig.put("set", "{}").await;
    let lease = set.open_lease(HOUR).await.unwrap();
    for retry_id in 1..=1010 {
        set.reclaim(reclaim(lease, 1, RetryId::from_stored(retry_id)))
            .await
            .unwrap();
    }
    let records = collect(rig.engine().dump().await.unwrap()).await;
    let retry_ids = records.iter().filter_map(|record| match record {
        Record::Receipt(_, retry_id, _) => Some(retry_id.0.get()),
        _ => None,
    });
    assert!(retry_ids.eq(11..=1010));
}

#[tokio::test]
async fn retries_against_a_failing_disk_do_not_fill_the_filter() {
    let rig = Rig::on_fake_disk(1);
    let set = rig
        .put("set", r#"{"filter":"cuckoo","capacity":1000}"#)
        .await;
    rig.fake().fail(1.0);
    let claim = async || set.claim(batch(&*set, 0..100), with_retry_id(1)).await;
    claim().await.unwrap_err();
    let fill = set.params().await.unwrap().filter.fill_ratio;
    for _ in 0..5 {
        claim().await.unwrap_err();
    }
    assert_eq!(set.params().await.unwrap().filter.fill_ratio, fill);
}

#[tokio::test]
async fn a_deleted_sets_filter_memory_is_free_at_once() {
    let rig = Rig::on_fake_disk(1);
    let _still_held = rig.put("set", "{}").await;
    rig.engine().delete_set("set").await.unwrap();
    assert_eq!(rig.engine().stats().filter_bytes, 0);
}
