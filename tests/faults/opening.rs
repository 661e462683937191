//! What a start makes of the folder that it finds.

use std::path::PathBuf;

use firstseen::internals::lsm::wal::{FRAME_HEADER, frame_header};
use serde_json::json;

use super::folder::{Folder, Stop, used};
use crate::support::script::{History, server_on};

#[test]
fn a_torn_tail_of_the_log_is_dropped_and_written_over() {
    let sound = Folder::left_by(Stop::Kill);
    let log = sound.named("log").last().unwrap();
    let frame = [&frame_header(0, 0, &[1; 9000])[..], &[1; 9000]].concat();
    let hole = [&frame[..100], &[0; 4096], &frame[4196..]].concat();
    let tails = [&frame[..3], &frame[..5000], &hole, &[0xff; 64], &[0; 5000]];
    for tail in tails {
        let mut folder = sound.clone();
        let bytes = folder.files.get_mut(log).unwrap();
        bytes.truncate(end_of_frames(bytes));
        bytes.extend(tail);
        let data = folder.write();
        let mut server = server_on(data.path()).start();
        History::whole().verify(&server);

        // A commit behind a tail that was left in place would be lost by the next start.
        server.put("/sets/later", json!({})).ok();
        server.restart();
        server.get("/sets/later/params").ok();
    }
}

/// A frame's header starts with the length of the rest, whose last bytes may be zeros.
fn end_of_frames(log: &[u8]) -> usize {
    let (mut end, used) = (0, used(log));
    while end < used {
        end += FRAME_HEADER + u32::from_le_bytes(*log[end..].first_chunk().unwrap()) as usize;
    }
    end
}

#[test]
fn a_newer_format_is_refused_untouched() {
    let mut folder = Folder::left_by(Stop::Kill);
    let manifest = b"firstseen data format 4\nwhatever a later release keeps here\n";
    folder.files.insert("manifest".into(), manifest.into());
    // This release would clear such a file away.
    (folder.files).insert(PathBuf::from("0000000000009999.table"), vec![1]);
    let data = folder.write();
    let refusal = server_on(data.path()).refused();
    assert_eq!(refusal.code, Some(1));
    let says = |text| refusal.stderr.contains(text);
    assert!(says("format 4") && says("upgrade"), "{refusal:?}");
    assert!(Folder::read(data.path()) == folder, "the folder changed");
}

#[test]
fn a_folder_with_a_file_that_a_store_would_replace_is_refused_untouched() {
    for name in [
        "mark",
        "reserve",
        "manifest",
        "manifest.new",
        "restoring",
        "filters/1.filter",
    ] {
        let data = tempfile::tempdir().unwrap();
        let path = data.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, "mine").unwrap();
        let before = Folder::read(data.path());
        let refusal = server_on(data.path()).refused();
        assert!(refusal.stderr.contains("not a data folder"), "{refusal:?}");
        assert!(Folder::read(data.path()) == before, "{name}");
    }
}

#[test]
fn other_files_are_left_alone() {
    let data = tempfile::tempdir().unwrap();
    let [notes, rules] = ["notes.txt", "filters/ads.filter"].map(|name| data.path().join(name));
    std::fs::write(&notes, "mine").unwrap();
    let mut server = server_on(data.path()).start();
    std::fs::create_dir(rules.parent().unwrap()).unwrap();
    std::fs::write(&rules, "mine").unwrap();
    Stop::Clean.apply(&mut server);
    assert!(notes.exists() && rules.exists());
}

#[test]
fn a_second_process_is_refused_and_disturbs_nothing() {
    let data = Folder::left_by(Stop::Clean).write();
    let mut first = server_on(data.path()).start();
    let refusal = server_on(data.path()).refused();
    assert_eq!(refusal.code, Some(1));
    assert!(refusal.stderr.contains("in use"), "{refusal:?}");
    History::whole().verify(&first);
    first.restart();
    History::whole().verify(&first);
}

#[test]
fn a_saved_filter_of_an_earlier_stop_is_not_trusted() {
    let earlier = Folder::left_by(Stop::Clean);
    assert!(earlier.named("filter").next().is_some());
    for stop in [Stop::Clean, Stop::Kill] {
        let data = earlier.write();
        let mut server = server_on(data.path()).start();
        let body = json!({"key": "added since"});
        assert_eq!(server.post("/add", body.clone()).ok()["added"], 1);
        stop.apply(&mut server);
        for name in earlier.named("filter") {
            std::fs::write(data.path().join(name), &earlier.files[name]).unwrap();
        }
        server.restart();
        crate::support::wait_for("the filter", || {
            (server.get("/params").ok()["filter_complete"] == true).then_some(())
        });
        assert_eq!(server.post("/check-and-add", body).ok()["new"], false);
    }
}
