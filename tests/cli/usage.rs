//! Mistakes in the arguments.

use super::run::{Folder, finish};

#[test]
fn wrong_usage_exits_with_2() {
    let cases = [
        ("plan --capacity 1M", "two of"),
        ("restore -", "--data-dir or --store"),
        ("import --format jsonl --column url", "--column"),
        ("export --server 127.0.0.1:7331", "http://"),
        ("dedup --set pages", "--server"),
        ("dedup --token-file f", "--server"),
        ("dedup --data-dir d --server http://127.0.0.1:1", "--server"),
        ("remove f --prefix a", "--prefix"),
        ("requeue f --all", "--all"),
        ("dedup --nonsense", "--nonsense"),
    ];
    let folder = Folder::new();
    for (args, words) in cases {
        let child = folder.command(args).env("FIRSTSEEN_STORE", "").spawn();
        finish(child.unwrap(), "").exits(2).says(words);
    }
}

#[test]
fn a_misplaced_store_url_keeps_its_password() {
    let folder = Folder::new();
    for place in ["serve", "serve --fpr", "serve --config", "dedup --data-dir"] {
        let ran = folder.run(&format!("{place} redis://:hunter2@localhost"), "");
        assert!(
            ran.code != Some(0) && !ran.stderr.contains("hunter2"),
            "{}",
            ran.stderr
        );
    }
    assert_eq!(folder.list("."), ["tmp"]);
}

#[test]
fn no_folder_is_named_after_a_tilde() {
    let folder = Folder::new();
    folder
        .run("dedup --data-dir=~/seen", "")
        .exits(1)
        .says("`~`");
    assert_eq!(folder.list("."), ["tmp"]);
}

#[test]
fn a_plan_for_one_key_names_no_cap() {
    let ran = Folder::new().run("plan --capacity 1 --fpr 1%", "");
    assert!(ran.ok().contains(" 1 key\n") && !ran.ok().contains("the cap"));
}
