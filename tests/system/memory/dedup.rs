use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::process::Command;

use super::container::Container;
use super::url;
use crate::support::setting;

/// Runs `dedup` on distinct lines and then a repeat of the first and the last.
fn dedup(mebibytes: usize, flags: &[&str], lines: usize, line: fn(usize) -> String) {
    let container = Container::of(mebibytes);
    let (input, output) = (container.dir().join("in"), container.dir().join("out"));
    let mut file = BufWriter::new(File::create(&input).unwrap());
    for number in (0..lines).chain([0, lines - 1]) {
        writeln!(file, "{}", line(number)).unwrap();
    }
    drop(file);
    let docker = container.docker_run(&[]);
    let mut command = Command::new(&docker[0]);
    command.args(&docker[1..]);
    command.args([env!("CARGO_BIN_EXE_firstseen"), "dedup"]);
    command.args(flags).arg(&input);
    let ended = command
        .stdout(File::create(&output).unwrap())
        .output()
        .unwrap();
    assert!(ended.status.success(), "{ended:?}");
    let size = |path| fs::metadata(path).unwrap().len() as usize;
    assert_eq!(
        size(input) - size(output),
        line(0).len() + line(lines - 1).len() + 2
    );
}

#[test]
fn dedup_keeps_to_its_container() {
    let long = |n| url(n) + &"x".repeat(400);
    dedup(64, &[], setting("MEMORY_LINES", 200_000), long);
}

#[test]
fn dedup_of_sparse_integers_keeps_to_its_container() {
    let sparse = |n| (n as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_string();
    dedup(
        48,
        &["--keys", "integer"],
        setting("MEMORY_LINES", 200_000) * 3,
        sparse,
    );
}
