//! Operations on a whole set must leave the requests' memory to the workers.

use std::num::NonZeroU64;
use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use firstseen::internals::engine::EngineOptions;
use firstseen::internals::engine::embedded::EmbeddedEngine;
use firstseen::internals::model::memory::MemoryPlan;
use firstseen::internals::model::{LeaseId, SetChange};
use firstseen::internals::service::{Limits, Role, Service, SetService};
use firstseen::internals::wire::parse::{KeysBody, Shape};
use futures_util::FutureExt;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::runtime::{Builder, Runtime};
use tokio::task::spawn_blocking;

const KEYS: u64 = 5000;

fn body(shape: Shape, json: Value) -> KeysBody {
    let bytes = json.to_string().into();
    KeysBody { shape, bytes }
}

/// A service with so little memory that a reclaim needs a whole pool.
async fn small_service(dir: &TempDir) -> Service {
    let engine = EmbeddedEngine::open(dir.path(), EngineOptions::default()).unwrap();
    let limits = Limits {
        max_key_bytes: Limits::MAX_KEY_BYTES,
        max_payload_bytes: Limits::MAX_PAYLOAD_BYTES,
        max_keys: Limits::MAX_KEYS,
        overload_timeout: Duration::MAX,
    };
    let memory = MemoryPlan::within(256 << 20).requests;
    let service = Service::new(Arc::new(engine), limits, memory);
    let created = service.put_set(Role::Admin, "a", SetChange::default());
    created.await.unwrap();
    service
}

/// Sets `KEYS` keys aside, and returns a lease that holds none.
async fn set_keys_aside(set: &SetService<'_>) -> LeaseId {
    let ttl = Duration::from_secs(3600);
    let lease = set.open_lease(Some(ttl)).await.unwrap();
    let keys = Vec::from_iter((0..KEYS).map(|number| format!("k{number}")));
    let mut request = json!({"keys": keys, "lease": lease.to_string()});
    let claim = body(Shape::Claim, request.clone());
    set.claim(claim, None).await.unwrap();
    request["retry"] = json!(false);
    set.fail(body(Shape::Failure, request)).await.unwrap();
    lease
}

/// A runtime for `start`.
fn one_blocking_thread() -> Runtime {
    let mut builder = Builder::new_current_thread();
    builder.enable_all().max_blocking_threads(1);
    builder.build().unwrap()
}

/// Runs an operation until it waits for memory or for the store. The only blocking thread is kept
/// busy meanwhile, so the operation cannot get further however fast the store is.
fn start(operation: impl Future) {
    let (_release, released) = mpsc::channel::<()>();
    spawn_blocking(move || released.recv());
    assert!(operation.now_or_never().is_none());
}

#[test]
fn a_reclaim_runs_between_the_steps_of_a_requeue() {
    for selection in [json!({"all": true}), json!({"reasons": [null]})] {
        one_blocking_thread().block_on(async {
            let dir = TempDir::new().unwrap();
            let service = small_service(&dir).await;
            let set = service.set(Role::Admin, "a").await.unwrap();
            let lease = set_keys_aside(&set).await;

            let mut requeue = pin!(set.requeue(body(Shape::Requeue, selection)));
            let mut reclaim = pin!(set.reclaim(lease, NonZeroU64::new(100), None));
            start(&mut requeue);
            start(&mut reclaim);
            assert_eq!(service.budget.waiting(), 1);

            let (keys, permit) = tokio::select! {
                biased;
                _ = &mut requeue => panic!("the reclaim waited for the whole requeue"),
                reclaimed = reclaim => reclaimed.unwrap(),
            };
            assert_eq!(keys.len(), 100);

            drop(permit);
            assert_eq!(requeue.await.unwrap().value, KEYS);
        });
    }
}

#[test]
fn scans_and_streams_hold_none_of_the_requests_memory() {
    one_blocking_thread().block_on(async {
        let dir = TempDir::new().unwrap();
        let service = small_service(&dir).await;
        let set = service.set(Role::Admin, "a").await.unwrap();
        set_keys_aside(&set).await;

        let export = set.export(None, None).await.unwrap();
        assert_eq!(service.budget.used_bytes(), 0, "export");
        drop(export);
        let backup = service.backup(Role::Admin).await.unwrap();
        assert_eq!(service.budget.used_bytes(), 0, "backup");
        drop(backup);

        let removal = body(Shape::Removal, json!({"prefix": "k"}));
        let scans = [
            ("count", set.count(Some("k")).map(|r| r.is_ok()).boxed()),
            ("hosts", set.hosts(None).map(|r| r.is_ok()).boxed()),
            ("remove", set.remove(removal).map(|r| r.is_ok()).boxed()),
        ];
        for (name, mut scan) in scans {
            start(&mut scan);
            assert_eq!(service.budget.used_bytes(), 0, "{name}");
            assert!(scan.await, "{name}");
        }
    });
}
