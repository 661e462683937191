//! `dedup --data-dir`

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Command;

use serde_json::json;

use super::run::{Folder, expect_output, finish, urls};
use crate::support::wait_for;

const DEDUP: &str = "dedup --data-dir data";

#[test]
fn keys_are_remembered_across_runs_and_shared_with_the_server() {
    let folder = Folder::new();
    let first = folder.run(&format!("{DEDUP} --keys url"), "http://a.example\n/b\n/b\n");
    assert_eq!(first.ok(), "http://a.example\n/b\n");
    assert_eq!(folder.run(DEDUP, "HTTP://a.example/\n/c\n").ok(), "/c\n");

    let mut server = folder.serve("data");
    let reply = server.post("/check-and-add", json!({"keys": ["/c", "/d"]}));
    assert_eq!(reply.ok(), json!({"new": [false, true]}));
    assert_eq!(folder.run(DEDUP, "/e\n").exits(1).text(), "");
    server.terminate();
    assert_eq!(folder.run(DEDUP, "/d\n/e\n").ok(), "/e\n");
}

#[test]
fn a_set_keeps_its_kind_and_its_own_keys() {
    let folder = Folder::new();
    assert_eq!(folder.run(DEDUP, "1\n").ok(), "1\n");
    let clash = folder.run(&format!("{DEDUP} --keys integer"), "2\n");
    assert_eq!(clash.exits(1).says(r#"has "bytes" keys"#).text(), "");
    let other = folder.run(&format!("{DEDUP} --keys integer --set ids"), "1\n01\n");
    assert_eq!(other.says("started a new set").ok(), "1\n");
}

#[test]
fn lines_that_head_read_but_did_not_show_are_not_marked() {
    // The short input fits in one read of `head`, and the long one does not fit in the pipe.
    for input in [urls(0..3), urls(0..20_000)] {
        let folder = Folder::new();
        folder.write("in", &input);
        let mut dedup = folder.spawn(&format!("{DEDUP} in"));
        let mut head = Command::new("head");
        head.args(["-n", "1"]).stdin(dedup.stdout.take().unwrap());
        assert_eq!(head.output().unwrap().stdout, urls(0..1).as_bytes());
        drop(head);
        assert_eq!(finish(dedup, "").exits(0).stderr, "");
        assert!(folder.run(DEDUP, &input).ok() == input);
    }
}

#[test]
fn a_kill_marks_nothing_that_was_not_read() {
    let (folder, input) = (Folder::new(), urls(0..40_000));
    folder.write("in", &input);
    let mut child = folder.spawn(&format!("{DEDUP} in"));
    let taken = urls(0..20_000);
    expect_output(&mut child, &taken);
    child.kill().unwrap();
    child.wait().unwrap();

    let again = folder.run(DEDUP, &input);
    assert!(again.ok().ends_with(&input[taken.len()..]));
    assert!(again.ok().len() < input.len(), "nothing was remembered");
}

#[test]
fn only_output_that_was_written_is_marked() {
    let folder = Folder::new();
    let run_into = |file: File| finish(folder.command(DEDUP).stdout(file).spawn().unwrap(), "a\n");
    let full_disk = File::options().write(true).open("/dev/full").unwrap();
    run_into(full_disk).exits(1).says("cannot write");

    run_into(File::create(folder.path("out")).unwrap()).exits(0);
    assert_eq!(folder.read("out"), b"a\n");
    assert_eq!(folder.run(DEDUP, "a\n").ok(), "");
}

#[test]
fn a_closed_output_or_an_unread_socket_marks_nothing() {
    let folder = Folder::new();
    folder.write("in", "a\nb\n");
    let mut closed = Command::new("sh");
    closed.args([
        "-c",
        &format!("exec \"$0\" {DEDUP} in >&-"),
        env!("CARGO_BIN_EXE_firstseen"),
    ]);
    let closed = closed.current_dir(folder.path(".")).output().unwrap();
    assert_eq!(closed.status.code(), Some(1), "{closed:?}");

    let on_socket = || {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let child = folder
            .command(&format!("{DEDUP} in"))
            .stdout(OwnedFd::from(theirs))
            .spawn();
        (ours, child.unwrap())
    };
    let (unread, child) = on_socket();
    wait_for("the keys to be sent", || {
        (rustix::io::ioctl_fionread(&unread).unwrap() > 0).then_some(())
    });
    drop(unread);
    finish(child, "").exits(0);

    let (socket, child) = on_socket();
    assert_eq!(std::io::read_to_string(socket).unwrap(), "a\nb\n");
    finish(child, "").exits(0);
    assert_eq!(folder.run(DEDUP, "a\nb\n").ok(), "");
}
