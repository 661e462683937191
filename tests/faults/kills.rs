//! Repeated `kill -9` under load.

use std::env;
use std::time::Duration;

use tempfile::TempDir;

use super::load::{self, Plan};
use crate::support::script::server_on;
use crate::support::setting;

#[test]
fn each_key_is_new_exactly_once() {
    let data = TempDir::new().unwrap();
    let plan = Plan {
        kills: 20,
        mixed: false,
        longest_life: Duration::from_millis(150),
        seed: 1,
    };
    let report = load::run(&server_on(data.path()), &plan);
    assert!(report.retried > 0 && report.contested > 0, "{report}");
}

/// Short by default; docs/development.md has the command for a long run.
#[test]
fn soak() {
    let data = TempDir::new().unwrap();
    let plan = Plan {
        kills: setting("SOAK_KILLS", 12),
        mixed: true,
        longest_life: Duration::from_millis(setting("SOAK_LIFE_MS", 500) as u64),
        seed: setting("SOAK_SEED", 1) as u64,
    };
    let mut server = server_on(data.path()).env("FIRSTSEEN_WRITE_BUFFER", "256KiB");
    if let Some(binary) = env::var_os("SOAK_BINARY") {
        // A wrapper is handed the usual binary, which this one drops.
        let script = r#"shift; exec "$0" "$@""#;
        server = server.wrapper(["sh".into(), "-c".into(), script.into(), binary]);
    }
    let report = load::run(&server, &plan);
    println!("{report}");
    assert!(report.retried > 0 && report.contested > 0);
}
