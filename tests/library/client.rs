//! What only a client has: retries, tokens, and a server that cannot be trusted.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use firstseen::{Client, Error, KeyKind, Set};

use super::{bytes, letters, of_kind};
use crate::support::set::keys;
use crate::support::{Server, proxy};

/// A proxy that drops answers which contain `text`, for as long as the counter is above zero.
fn losing(server: &Server, text: &'static str) -> (String, Arc<AtomicUsize>) {
    let losses = Arc::new(AtomicUsize::new(0));
    let left = losses.clone();
    let url = proxy::start(server.addr(), move |piece| {
        let lose = proxy::find(piece, text).is_some()
            && left
                .fetch_update(SeqCst, SeqCst, |n| n.checked_sub(1))
                .is_ok();
        if lose {
            piece.clear();
        }
        lose
    });
    (url, losses)
}

async fn default_set(url: &str) -> Set {
    Client::new(url).unwrap().set("default").await.unwrap()
}

#[tokio::test]
async fn extreme_numbers_neither_panic_nor_vanish() {
    let server = Server::start();
    let builder = Client::builder(server.url()).timeout(Duration::MAX);
    let client = builder.retry_for(Duration::MAX).build().unwrap();
    let mut change = bytes();
    client.put_set("pages", change.clone()).await.unwrap();
    change.fpr = Some(firstseen::Rate(f64::NAN));
    let refused = client.put_set("pages", change).await;
    assert!(matches!(refused, Err(Error::Invalid(_))), "{refused:?}");
}

#[tokio::test]
async fn a_lost_answer_is_given_again() {
    let server = Server::start();
    let (url, losses) = losing(&server, r#"":["#);
    let set = default_set(&url).await;
    let lease = set.lease(Duration::from_secs(3600)).await.unwrap();
    losses.store(2, SeqCst);
    assert_eq!(letters(lease.claim(["a", "b", "a"]).await), "nnd");
    assert_eq!(losses.swap(2, SeqCst), 0);

    lease.release().await.unwrap();
    let taker = set.lease(Duration::from_secs(3600)).await.unwrap();
    assert_eq!(taker.reclaim(9).await.unwrap().len(), 2);
    assert_eq!(losses.load(SeqCst), 0);
}

#[tokio::test]
async fn a_claim_that_gave_up_is_safe_to_repeat_even_after_a_crash() {
    let mut server = Server::builder().args(["--max-keys", "4"]).start();
    let (url, losses) = losing(&server, "[true,true,true]");
    let client = Client::builder(&url).retry_for(Duration::ZERO).build();
    let (set, list) = (client.unwrap().set("default").await.unwrap(), keys("k", 9));
    // The list goes out as 4, 2 and 3 keys, and the last answer is lost.
    losses.store(1, SeqCst);
    assert!(matches!(set.claim(&list).await, Err(Error::Unavailable(_))));
    assert_eq!(server.get("/params").ok()["count"], 9);

    server.restart();
    assert_eq!(letters(set.claim(&list).await), "n".repeat(9));
    assert_eq!(letters(set.claim(&list).await), "d".repeat(9));
}

#[tokio::test]
async fn a_claim_that_may_have_landed_is_not_halved() {
    let server = Server::start();
    let mut answers = 0;
    // The first answer is lost, and the next two come as from a server with less memory.
    let url = proxy::start(server.addr(), move |piece| {
        if proxy::find(piece, "[true,true]").is_none() {
            return false;
        }
        answers += 1;
        match answers {
            1 => piece.clear(),
            2 | 3 => piece[.."HTTP/1.1 413".len()].copy_from_slice(b"HTTP/1.1 413"),
            _ => {}
        }
        piece.is_empty()
    });
    let set = default_set(&url).await;
    for _ in 0..2 {
        let refused = set.claim(["a", "b"]).await;
        assert!(matches!(refused, Err(Error::TooLarge(_))), "{refused:?}");
    }
    assert_eq!(letters(set.claim(["a", "b"]).await), "nn");
}

#[tokio::test]
async fn a_claim_that_reached_no_server_is_still_halved() {
    let mut server = Server::builder().args(["--max-keys", "1"]).start();
    let client = Client::builder(server.url()).retry_for(Duration::ZERO);
    let set = client.build().unwrap().set("default").await.unwrap();
    server.kill();
    // This uses up the connection that was open.
    assert!(set.params().await.is_err());
    assert!(set.claim(["a", "b"]).await.is_err());
    server.restart();
    assert_eq!(letters(set.claim(["a", "b"]).await), "nn");
}

#[tokio::test]
async fn a_call_waits_for_a_server_that_is_down() {
    let mut server = Server::start();
    let set = default_set(server.url()).await;
    server.kill();
    let restart = async {
        tokio::time::sleep(Duration::from_millis(200)).await;
        server.restart();
    };
    assert_eq!(letters(tokio::join!(set.claim(["a"]), restart).0), "n");
}

#[tokio::test]
async fn an_answer_that_does_not_line_up_is_an_error() {
    let server = Server::start();
    default_set(server.url())
        .await
        .claim(["a", "b"])
        .await
        .unwrap();
    for forged in [
        "[false      ]",
        "[null, false]",
        "[0,0,0,0,0,0]",
        "false        ",
    ] {
        let url = proxy::start(server.addr(), move |piece| {
            if let Some(at) = proxy::find(piece, "[false,false]") {
                piece[at..at + forged.len()].copy_from_slice(forged.as_bytes());
            }
            false
        });
        let answer = default_set(&url).await.claim(["a", "b"]).await;
        assert!(
            matches!(answer, Err(Error::UnexpectedAnswer(_))),
            "{forged}: {answer:?}"
        );
    }
}

#[tokio::test]
async fn refusals_are_typed_and_name_no_token() {
    let server = Server::builder()
        .env("FIRSTSEEN_WORKER_TOKEN", "worker-secret")
        .env("FIRSTSEEN_ADMIN_TOKEN", "admin-secret")
        .start();
    let with = |token| Client::builder(server.url()).token(token).build().unwrap();
    let (worker, admin) = (with("worker-secret"), with("admin-secret"));
    let set = worker.put_set("pages", bytes()).await.unwrap();
    let forbidden = [
        with("wrong-secret").set("pages").await.err(),
        worker.delete_set("pages").await.err(),
        set.remove_prefix("a").await.err(),
        set.export().await.err(),
    ];
    for error in forbidden {
        assert!(matches!(error, Some(Error::Forbidden(_))), "{error:?}");
        assert!(!format!("{error:?} {worker:?}").contains("secret"));
    }
    let changed = admin.put_set("pages", of_kind(KeyKind::Url)).await;
    assert!(matches!(changed, Err(Error::Conflict(_))));
    assert!(matches!(
        admin.set("../backup").await,
        Err(Error::Invalid(_))
    ));
    admin.delete_set("pages").await.unwrap();
    assert_eq!(
        set.claim(["a"]).await,
        Err(Error::UnknownSet("pages".into()))
    );
}

#[tokio::test]
async fn a_wrong_scheme_fails_at_once() {
    let server = Server::start();
    let client = Client::new(&format!("https://{}", server.addr())).unwrap();
    assert!(matches!(client.set("default").await, Err(Error::Tls(_))));
    assert!(matches!(
        Client::new("localhost:7331"),
        Err(Error::Invalid(_))
    ));
}

#[tokio::test]
async fn a_backup_from_a_silent_server_times_out() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let client = firstseen::Client::builder(&format!("http://{}", silent.local_addr().unwrap()))
        .timeout(std::time::Duration::from_millis(100))
        .retry_for(std::time::Duration::ZERO);
    let client = client.build().unwrap();
    let backup = tokio::time::timeout(crate::support::PATIENCE, client.backup()).await;
    assert!(matches!(backup, Ok(Err(firstseen::Error::Unavailable(_)))));
}
