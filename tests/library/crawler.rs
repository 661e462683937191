//! The example crawler in Rust.

use std::path::Path;
use std::process::Command;

use crate::support::Server;
use crate::support::site::loses_no_page;

/// A whole `cargo test` builds the examples beside the program.
fn crawler() -> Command {
    let path = Path::new(env!("CARGO_BIN_EXE_firstseen")).with_file_name("examples/crawler");
    assert!(path.exists(), "run `cargo build --example crawler` first");
    Command::new(path)
}

#[test]
fn in_a_folder() {
    loses_no_page(
        crawler(),
        tempfile::tempdir().unwrap().path().to_str().unwrap(),
    );
}

#[test]
fn on_a_server() {
    loses_no_page(crawler(), Server::start().url());
}
