//! The HTTP API, configuration and `serve`, on the real binary.

#[path = "../support/server.rs"]
pub mod server;

#[test]
fn completions_name_the_subcommands() {
    let output = server::firstseen().args(["completions", "bash"]).output();
    let script = String::from_utf8(output.unwrap().stdout).unwrap();
    assert!(script.contains("completions"), "{script}");
}
