//! What stays small however long an engine runs, or has been down.

use std::time::Duration;

use firstseen::internals::engine::Claim;
use firstseen::internals::engine::embedded::schema::{Counts, Space};
use firstseen::internals::lsm::OrderedMap;
use firstseen::internals::model::{Holder, RetryId};

use crate::support::rig::{Rig, batch, eventually, reclaim};

const HOUR: Duration = Duration::from_secs(3600);

fn values_in(rig: &Rig, space: Space) -> Vec<Vec<u8>> {
    let pairs = rig.fake().snapshot().scan(&[space as u8]);
    pairs.map(|pair| pair.unwrap().1.to_vec()).collect()
}

#[tokio::test]
async fn a_lease_keeps_few_spent_receipts_and_all_that_a_retry_needs() {
    let rig = Rig::on_fake_disk(1);
    let set = rig.put("set", "{}").await;
    let lease = set.open_lease(HOUR).await.unwrap();
    let request = |number| reclaim(lease, 10, RetryId::from_stored(number));
    let mut first = Vec::new();
    for number in 1..=100 {
        let keys = (0..10).map(|n| format!("{number}/{n}/{}", "k".repeat(5000)));
        let keys = batch(&*set, keys);
        let claim = Claim {
            holder: Some(Holder::Queue(0)),
            ..Claim::default()
        };
        set.claim(keys.clone(), claim).await.unwrap();
        let taken = set.reclaim(request(number)).await.unwrap();
        if number == 1 {
            first = taken;
        } else {
            assert_eq!(set.ack(keys).await, Ok(10));
        }
    }

    let bytes = values_in(&rig, Space::Receipt).concat().len();
    assert!(bytes < 1_200_000, "{bytes}");
    assert_eq!(first.len(), 10);
    assert_eq!(set.reclaim(request(1)).await, Ok(first));
}

#[tokio::test]
async fn keys_that_expired_during_a_long_downtime_are_added_up_once() {
    let mut rig = Rig::on_fake_disk(1);
    let set = rig.put("set", "{}").await;
    for key in 0..200 {
        let claim = Claim {
            ttl: Some(HOUR).filter(|_| key > 0),
            ..Claim::default()
        };
        set.claim(batch(&*set, [key]), claim).await.unwrap();
        rig.clock.advance(Duration::from_millis(1));
    }
    rig.fake().power_off();
    rig.clock.advance(100 * HOUR);
    rig.crash();

    let set = rig.set("set").await;
    assert_eq!(set.params().await.unwrap().count, 1);
    eventually("the counts are tallied", async || {
        Counts::decode(&values_in(&rig, Space::Counts)[0])
            .unwrap()
            .tallied
            == 199
    })
    .await;
    assert_eq!(set.params().await.unwrap().count, 1);
}
