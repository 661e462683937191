//! The example crawler for Node.

use std::process::Command;

use crate::support::Server;
use crate::support::site::loses_no_page;

#[test]
fn a_kill_loses_no_page() {
    let mut node = Command::new("node");
    node.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/worker.mjs"));
    loses_no_page(node, Server::start().url());
}
