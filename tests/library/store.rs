//! What only a folder has.

use std::time::Duration;

use firstseen::{Client, Error, KeyKind, Store};

use super::{bytes, letters, of_kind};
use crate::support::Server;

#[tokio::test]
async fn a_folder_has_one_user_at_a_time_and_a_server_can_be_the_next() {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(dir.path()).await.unwrap();
    let set = store.put_set("pages", bytes()).await.unwrap();
    assert_eq!(letters(set.claim(["a"]).await), "n");
    assert!(matches!(
        Store::open(dir.path()).await,
        Err(Error::Conflict(_))
    ));

    store.close().await.unwrap();
    assert!(matches!(set.claim(["a"]).await, Err(Error::Invalid(_))));
    let server = Server::builder().data_dir(dir.path()).start();
    let set = Client::new(server.url())
        .unwrap()
        .set("pages")
        .await
        .unwrap();
    assert_eq!(letters(set.claim(["a", "b"]).await), "dn");
}

#[tokio::test]
async fn dropping_everything_unlocks_the_folder_and_loses_nothing() {
    let dir = tempfile::tempdir().unwrap();
    for expected in ["n", "d"] {
        let store = Store::open(dir.path()).await.unwrap();
        let set = store.put_set("pages", bytes()).await.unwrap();
        let lease = set.lease(Duration::from_secs(3600)).await.unwrap();
        assert_eq!(letters(lease.claim(["a"]).await), expected);
    }
}

#[tokio::test]
async fn the_last_user_s_unfinished_keys_can_be_reclaimed_at_once() {
    let dir = tempfile::tempdir().unwrap();
    for left_behind in [0, 1] {
        let store = Store::open(dir.path()).await.unwrap();
        let set = store.put_set("pages", bytes()).await.unwrap();
        let lease = set.lease(Duration::from_secs(3600)).await.unwrap();
        assert_eq!(lease.reclaim(10).await.unwrap().len(), left_behind);
        lease.claim(["a"]).await.unwrap();
    }
}

#[tokio::test]
async fn a_set_must_exist_and_keeps_its_kind() {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(dir.path()).await.unwrap();
    let unknown = store.set("pages").await.unwrap_err();
    assert_eq!(unknown, Error::UnknownSet("pages".into()));
    assert!(!unknown.to_string().contains('/'), "{unknown}");

    let set = store.put_set("pages", bytes()).await.unwrap();
    let changed = store.put_set("pages", of_kind(KeyKind::Url)).await;
    assert!(matches!(changed, Err(Error::Conflict(_))));
    store.delete_set("pages").await.unwrap();
    assert_eq!(set.claim(["a"]).await, Err(unknown));
}
