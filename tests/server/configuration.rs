use std::io::Write;

use firstseen::internals::cli::config::{Config, names};
use serde_json::json;
use tempfile::NamedTempFile;

use crate::support::{Builder, Server};

const SHIPPED: &str = include_str!("../../config/firstseen.toml");

fn file(text: &str) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(text.as_bytes()).unwrap();
    file
}

fn load(text: &str) -> Config {
    let file = file(text);
    Config::load(
        Default::default(),
        Default::default(),
        Some(file.path().into()),
    )
    .unwrap()
}

#[test]
fn the_shipped_file_holds_the_defaults_and_its_examples_are_valid() {
    let (shipped, defaults) = (load(SHIPPED), load(""));
    assert!(shipped.server == defaults.server && shipped.store == defaults.store);
    // `store` takes the place of `data_dir`.
    let examples = (SHIPPED.lines())
        .filter(|line| !line.starts_with("data_dir") && !line.starts_with("# ") && *line != "#")
        .map(|line| line.trim_start_matches('#'));
    let config = load(&examples.collect::<Vec<_>>().join("\n"));
    assert!(config.store.store.is_some());
    config.sets["pages"].create("pages").unwrap();
}

#[test]
fn the_shipped_file_and_the_manual_have_every_setting() {
    let manual = include_str!("../../docs/configuration.md");
    for name in names() {
        let sets_it = |line: &str| {
            line.trim_start_matches('#')
                .starts_with(&format!("{name} = "))
        };
        assert!(
            SHIPPED.lines().any(sets_it),
            "config/firstseen.toml lacks {name}"
        );
        assert!(
            manual.contains(&format!("`{name}`")),
            "docs/configuration.md lacks {name}"
        );
    }
}

#[test]
fn flags_win_over_variables_which_win_over_the_file() {
    let file = file("\u{feff}capacity = 1e3\r\nfpr = 0.1\r\n[sets.ids]\r\nkeys = \"integer\"\r\n");
    let from_file = Server::builder().env("FIRSTSEEN_CONFIG", file.path());
    let from_variable = from_file.clone().env("FIRSTSEEN_CAPACITY", "2k");
    let from_flag = from_variable.clone().args(["--capacity", "3_000"]);
    for (builder, capacity) in [(from_file, 1000), (from_variable, 2000), (from_flag, 3000)] {
        let server = builder.start();
        let params = server.get("/params").ok();
        assert_eq!(
            (&params["capacity"], &params["target_fpr"]),
            (&json!(capacity), &json!(0.1))
        );
        assert_eq!(server.get("/sets/ids").ok()["filter"], "bitmap");
    }
}

#[test]
fn a_data_folder_flag_wins_over_a_store_variable() {
    let server = Server::builder().env("FIRSTSEEN_STORE", "nonsense").start();
    assert!(server.data_dir().is_dir());
}

#[test]
fn a_restart_keeps_stored_sizes_unless_flags_change_them() {
    let dir = tempfile::tempdir().unwrap();
    let run = |flags: &[&str]| {
        let mut server = Server::builder().data_dir(dir.path()).args(flags).start();
        let added = server.post("/add", json!({"key": "a"})).ok()["added"].clone();
        let set = server.get("/sets/default").ok();
        assert!(server.terminate().success());
        json!([added, set["capacity"], set["memory"]])
    };
    assert_eq!(
        run(&["--capacity", "5k", "--filter-memory", "8KB"]),
        json!([1, 5000, 8000])
    );
    assert_eq!(run(&[]), json!([0, 5000, 8000]));
    assert_eq!(
        run(&["--capacity", "6k", "--fpr", "2%"]),
        json!([0, 6000, null])
    );
}

#[track_caller]
fn assert_refused(builder: Builder, words: &str) {
    let refusal = builder.refused();
    assert!(matches!(refusal.code, Some(1 | 2)), "{refusal:?}");
    assert!(
        refusal.stderr.contains(words),
        "no {words:?} in {refusal:?}"
    );
    assert!(!refusal.stderr.contains("hunter2"), "{refusal:?}");
}

#[test]
fn a_bad_flag_or_variable_stops_start_up_with_its_name() {
    let flags: [(&[&str], &str); 10] = [
        (&["--fpr", "3"], "--fpr"),
        (&["--fpr", "-1"], "--fpr"),
        (&["--capacity", "0"], "--capacity"),
        (&["--capacity", "1e15"], "capacity"),
        (
            &["--capacity", "100M", "--total-filter-memory", "1MB"],
            "`total_filter_memory`",
        ),
        (&["--listen", "7331"], "--listen"),
        (&["--max-key-bytes", "1MB"], "`max_key_bytes`"),
        (&["--allowed-hosts", "a.example:80"], "`allowed_hosts`"),
        (
            &["--data-dir", "a", "--store", "redis://:hunter2@localhost"],
            "keep one",
        ),
        (&["--config", "missing.toml"], "missing.toml"),
    ];
    for (flags, words) in flags {
        assert_refused(Server::builder().args(flags), words);
    }
    let variables = [
        ("FIRSTSEEN_FPR", "1"),
        ("FIRSTSEEN_BODY_TIMEOUT", "30"),
        ("FIRSTSEEN_ALLOW_ANONYMOUS", "perhaps"),
        ("FIRSTSEEN_ADMIN_TOKEN", "hunter2 hunter2"),
    ];
    for (name, value) in variables {
        assert_refused(Server::builder().env(name, value), name);
    }
    assert_refused(
        super::with_tokens().env("FIRSTSEEN_ADMIN_TOKEN", super::WORKER),
        "the same",
    );
}

#[test]
fn a_bad_file_stops_start_up_with_the_field_s_name() {
    let files = [
        ("fpr = 0", "`fpr`"),
        ("capcity = 5", "`capcity`"),
        ("[listen]\nport = 1", "`listen`"),
        ("\ncache_memory = 50MB", "line 2, `cache_memory`"),
        ("store = \"redis://:hunter2@localhost", "line 1, `store`"),
        ("admin_token = \"hunter2\"", "`admin_token_file`"),
        ("[sets.pages]\nfpr = 2", "`sets.pages.fpr`"),
        ("[sets.pages]\nlisten = 2", "`sets.pages.listen`"),
        ("[sets.pages]\nfilter = \"bitmap\"", "\"pages\": `filter`"),
    ];
    for (text, words) in files {
        assert_refused(
            Server::builder().env("FIRSTSEEN_CONFIG", file(text).path()),
            words,
        );
    }
}

#[test]
fn a_mistyped_variable_is_named_in_the_log() {
    let logs = Server::builder()
        .env("FIRSTSEEN_ADMIN_TOKN", "hunter2")
        .start()
        .logs();
    assert!(
        logs.contains("FIRSTSEEN_ADMIN_TOKN") && !logs.contains("hunter2"),
        "{logs}"
    );
}
