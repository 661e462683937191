//! Moving a deployment between stores.

use std::io::Write;
use std::process::{Output, Stdio};

use serde_json::json;
use tempfile::{NamedTempFile, TempDir};

use super::helpers::back_up;
use crate::support::sample::Sample;
use crate::support::set::{Set, sorted};
use crate::support::stores::{Kind, Store, server_on_store};
use crate::support::{Server, firstseen, wait_for};

fn restore(backup: &NamedTempFile, flag: &str, target: &str) -> Output {
    let mut command = firstseen();
    command.arg("restore").arg(backup.path());
    command.args([flag, target]).output().unwrap()
}

#[track_caller]
fn move_to(store: &Store, from: &Server) -> Server {
    let restored = restore(&back_up(from), "--store", &store.url);
    assert!(restored.status.success(), "{restored:?}");
    server_on_store(store).start()
}

#[test]
fn a_deployment_moves_from_the_embedded_store_to_shared_ones_and_back() {
    let embedded = Server::start();
    let sample = Sample::write(&embedded);

    let cluster = Store::builder(Kind::Valkey).cluster(2).replicas(1).start();
    let on_cluster = move_to(&cluster, &embedded);
    sample.verify(&on_cluster);

    let kvrocks = Store::lone(Kind::Kvrocks);
    let on_kvrocks = move_to(&kvrocks, &on_cluster);
    sample.verify(&on_kvrocks);

    let dir = TempDir::new().unwrap();
    let folder = dir.path().to_str().unwrap();
    let restored = restore(&back_up(&on_kvrocks), "--data-dir", folder);
    assert!(restored.status.success(), "{restored:?}");
    let back = Server::builder().data_dir(folder).start();
    sample.verify(&back);
    for server in [on_cluster, on_kvrocks, back] {
        sample.finish_its_work(&server);
    }
}

#[test]
fn a_store_in_use_is_not_restored_into() {
    let store = Store::lone(Kind::Redis);
    let server = server_on_store(&store).start();
    let backup = back_up(&server);
    let set = Set::at(&[&server], "default");
    set.claim(["later"]);

    let refused = restore(&backup, "--store", &store.url);
    assert!(!refused.status.success());
    assert!(String::from_utf8_lossy(&refused.stderr).contains("already holds"));
    assert_eq!(set.claim(["later"]), [false]);
}

#[test]
fn an_unfinished_restore_never_serves_and_may_be_run_again() {
    let source = Server::start();
    let sample = Sample::write(&source);
    let filler = Set::at(&[&source], "zz");
    filler.create(json!({}));
    let noise = |_| format!("{:x}", fastrand::u128(..));
    filler.claim((0..60_000).map(noise).collect::<Vec<_>>());
    let backup = back_up(&source);

    let store = Store::lone(Kind::Valkey);
    let mut command = firstseen();
    command.args(["restore", "-", "--store", &store.url]);
    command.stdin(Stdio::piped()).stderr(Stdio::null());
    let mut cut_short = command.spawn().unwrap();
    let bytes = std::fs::read(backup.path()).unwrap();
    let mut input = cut_short.stdin.take().unwrap();
    input.write_all(&bytes[..bytes.len() - 1]).unwrap();
    let rows = || sorted(store.keys().iter().filter(|key| key.ends_with(":rows")));
    wait_for("some keys", || rows().pop());
    drop(input);
    assert!(!cut_short.wait().unwrap().success());
    let left_over = rows();

    let refusal = server_on_store(&store).refused();
    assert!(refusal.stderr.contains("has not finished"), "{refusal:?}");
    assert!(restore(&backup, "--store", &store.url).status.success());
    sample.verify(&server_on_store(&store).start());
    assert!(rows().iter().all(|key| !left_over.contains(key)));
}
