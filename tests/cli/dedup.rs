//! `dedup` with no data folder.

use std::collections::HashSet;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::Command;

use flate2::write::GzEncoder;
use rustix::process::{Pid, Signal, kill_process};

use super::run::{Folder, expect_output, finish, send, urls};
use crate::support::wait_for;

/// Lines with repeats near and far, and their first occurrences.
fn with_repeats(count: usize, draw: impl Fn(&mut fastrand::Rng) -> String) -> (String, String) {
    let mut rng = fastrand::Rng::with_seed(1);
    let pool: Vec<_> = (0..count / 2).map(|_| draw(&mut rng) + "\n").collect();
    let lines = (0..count).map(|_| rng.choice(&pool).unwrap().as_str());
    let (lines, mut seen): (Vec<_>, _) = (lines.collect(), HashSet::new());
    let firsts = lines.iter().copied().filter(|line| seen.insert(*line));
    (lines.concat(), firsts.collect())
}

#[test]
fn first_occurrences_come_in_order_across_files() {
    let folder = Folder::new();
    let mut packed = GzEncoder::new(Vec::new(), Default::default());
    packed.write_all(b"a\nd\xe9\nd\xe8").unwrap();
    folder.write("one", "\u{feff}b\r\na\r\n\r\nb");
    folder.write("two.gz", packed.finish().unwrap());
    let ran = folder.run("dedup one - two.gz", "c\na \n");
    assert_eq!(ran.exits(0).stdout, b"b\na\nc\na \nd\xe9\nd\xe8\n");
    ran.says("read 8 keys: 6 new, 2 duplicates");
    assert_eq!(ran.stderr.lines().count(), 1);
    assert_eq!(folder.run("dedup --quiet one", "").stderr, "");
}

#[test]
fn urls_and_integers_are_printed_as_first_spelled() {
    let folder = Folder::new();
    let links = " HTTP://A.example:80/x#top \nhttp://a.example/x\nhttp://a.example/X\n";
    assert_eq!(
        folder.run("dedup --keys url", links).ok(),
        "HTTP://A.example:80/x#top\nhttp://a.example/X\n"
    );
    let numbers = "007\n 7\n0\n4294967303\n00\n18446744073709551615\n";
    assert_eq!(
        folder.run("dedup --keys integer", numbers).ok(),
        "007\n0\n4294967303\n18446744073709551615\n"
    );
}

#[test]
fn bad_lines_are_named_and_the_rest_goes_through() {
    let folder = Folder::new();
    let long = "9".repeat(2 << 20);
    folder.write(
        "ids",
        format!("1\n\nsecret\n{long}\n1\n18446744073709551616\n2"),
    );
    for args in ["", " --data-dir data"] {
        let ran = folder.run(&format!("dedup --keys integer ids{args}"), "");
        assert_eq!(ran.exits(3).text(), "1\n2\n");
        ran.says("ids:3: the key is not an integer")
            .says("ids:4: the line is too long")
            .says("ids:6: the key is above")
            .says("read 3 keys: 2 new, 1 duplicate, and left out 3 bad lines");
        assert!(!ran.stderr.contains("secret"));
    }
}

#[test]
fn a_column_of_a_table_is_read() {
    let table = b"name;url\r\ncaf\xe9;\"/caf\xe9;1\"\r\nb;/b\r\nc;/b\r\n";
    let args = "dedup --column url --delimiter ; --encoding latin1";
    assert_eq!(Folder::new().run(args, table).ok(), "/café;1\n/b\n");
}

#[test]
fn a_missing_file_stops_the_run_before_any_output() {
    let ran = Folder::new().run("dedup - typo.txt", "a\n");
    assert_eq!(ran.exits(1).says("cannot read typo.txt").text(), "");
}

#[test]
fn keys_past_the_memory_bound_spill_exactly_and_leave_nothing() {
    let strings = with_repeats(40_000, |rng| format!("https://a.example/{}", rng.u64(..)));
    let numbers = with_repeats(60_000, |rng| (rng.u64(..) >> rng.u8(..48)).to_string());
    for (kind, (input, firsts)) in [("bytes", strings), ("integer", numbers)] {
        let folder = Folder::new();
        let args = format!("dedup --keys {kind} --memory 100kB");
        assert!(folder.run(&args, &input).ok() == firsts);
        assert!(folder.list("tmp").is_empty());

        // With nowhere to spill, only the run that needs to is stopped.
        std::fs::remove_dir(folder.path("tmp")).unwrap();
        folder.run(&args, &input).exits(1).says("TMPDIR");
        assert!(folder.run(&format!("dedup --keys {kind}"), &input).ok() == firsts);
    }
}

#[test]
fn an_interrupted_run_removes_its_temporary_store() {
    for (signal, code) in [(Signal::INT, 130), (Signal::HUP, 129)] {
        let folder = Folder::new();
        let mut command = folder.command("dedup --memory 0");
        let mut child = on_hangup(&mut command, libc::SIG_DFL).spawn().unwrap();
        send(&mut child, "a\n");
        expect_output(&mut child, "a\n");
        assert_eq!(folder.list("tmp").len(), 1);
        kill_process(Pid::from_child(&child), signal).unwrap();
        let status = wait_for("dedup to exit", || child.try_wait().unwrap());
        assert_eq!((status.code(), folder.list("tmp").len()), (Some(code), 0));
    }
}

#[test]
fn a_run_under_nohup_outlives_a_hangup() {
    let folder = Folder::new();
    let mut command = folder.command("dedup --memory 0");
    let mut child = on_hangup(&mut command, libc::SIG_IGN).spawn().unwrap();
    send(&mut child, "a\n");
    expect_output(&mut child, "a\n");
    kill_process(Pid::from_child(&child), Signal::HUP).unwrap();
    assert_eq!(finish(child, "a\nb\n").ok(), "b\n");
}

fn on_hangup(command: &mut Command, action: libc::sighandler_t) -> &mut Command {
    // SAFETY: `signal` may be called between fork and exec.
    unsafe {
        command.pre_exec(move || {
            libc::signal(libc::SIGHUP, action);
            Ok(())
        })
    }
}

#[test]
fn output_keeps_up_with_input_that_trickles() {
    for args in ["", " --keys integer", " --column 1", " --data-dir data"] {
        let folder = Folder::new();
        let mut child = folder.spawn(&format!("dedup{args}"));
        for (input, output) in [("1\n", "1\n"), ("1\n2\n3", "2\n"), ("4\n", "34\n")] {
            send(&mut child, input);
            expect_output(&mut child, output);
        }
        assert_eq!(finish(child, "2\n").ok(), "");
    }
}

#[test]
fn a_closed_pipe_ends_the_run_quietly_though_input_stays_open() {
    let folder = Folder::new();
    let mut child = folder.spawn("dedup --memory 0");
    child.stdout.take();
    // Another test's child may hold the pipe for a moment, between its fork and its exec.
    let mut next = 0..;
    wait_for("dedup to exit", || {
        let number = next.next().unwrap();
        let _ = (child.stdin.as_mut().unwrap()).write_all(urls(number..number + 1).as_bytes());
        child.try_wait().unwrap()
    });
    assert_eq!(finish(child, "").exits(0).stderr, "");
    assert!(folder.list("tmp").is_empty());
}
