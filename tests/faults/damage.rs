//! Any one file damaged, cut short or missing: right answers, or a refusal that helps; and
//! after a repair, a folder that agrees with itself.

use std::panic::catch_unwind;
use std::path::Path;

use super::folder::{Folder, Stop, run, used};
use crate::support::script::{History, NO_ANSWER, server_on};
use crate::support::set::Set;
use crate::support::{setting, wait_for};

const PAGE: usize = 4096;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Harm {
    FlipBit { at: usize },
    ZeroPage { at: usize },
    Truncate { to: usize },
    Delete,
}

impl Harm {
    /// `SWEEP=N` spreads N more of each kind over the file.
    fn all_for(bytes: &[u8]) -> Vec<Self> {
        let mut harms = vec![Self::Delete];
        let Some(last) = used(bytes).checked_sub(1) else {
            return harms;
        };
        let parts = 2 + setting("SWEEP", 0);
        for at in (0..=parts).map(|part| last * part / parts) {
            let page = at - at % PAGE;
            harms.extend([Self::FlipBit { at }, Self::ZeroPage { at: page }]);
            harms.push(Self::Truncate { to: at });
        }
        // Where files keep their indexes and trailers.
        let near_end = [last * 15 / 16, last.saturating_sub(40)];
        harms.extend(near_end.map(|at| Self::FlipBit { at }));
        harms.sort();
        harms.dedup();
        harms
    }

    fn apply(self, folder: &mut Folder, name: &Path) {
        let bytes = folder.files.get_mut(name).unwrap();
        match self {
            Self::FlipBit { at } => bytes[at] ^= 1 << (at % 8),
            Self::ZeroPage { at } => bytes.iter_mut().skip(at).take(PAGE).for_each(|b| *b = 0),
            Self::Truncate { to } => bytes.truncate(to),
            Self::Delete => drop(folder.files.remove(name)),
        }
    }
}

/// Whether the server refused, at start-up or later. Panics if it did anything else wrong.
fn is_refused(folder: &Folder, harmed: &Path) -> bool {
    let data = folder.write();
    let file = data.path().join(harmed).display().to_string();
    let helps = |message: &str| message.contains(&file) && message.contains("firstseen restore");
    match server_on(data.path()).try_start() {
        Err(refusal) => {
            assert!(refusal.code == Some(1), "{refusal:?}");
            assert!(helps(&refusal.stderr), "{}", refusal.stderr);
            // An operator's first move is to try again, and a supervisor's too.
            let again = server_on(data.path()).refused();
            assert!(helps(&again.stderr), "the second start: {}", again.stderr);
            true
        }
        Ok(server) => {
            let refusals = History::whole().audit(&server);
            for message in &refusals {
                match message.starts_with(NO_ANSWER) {
                    // A stream that has begun can only break off.
                    true if message.contains("/export") => {
                        wait_for("the log to say why", || helps(&server.logs()).then_some(()));
                    }
                    _ => assert!(helps(message), "{message}"),
                }
            }
            !refusals.is_empty()
        }
    }
}

/// Panics unless a repair makes the folder sound, and loses only what it says.
fn assert_repairs(folder: &Folder, harm: Harm, was_refused: bool) {
    let data = folder.write();
    let (found, _) = run("verify", data.path());
    assert!(found == 1 || !was_refused, "verify saw nothing");
    let (code, said) = run("repair", data.path());
    assert_eq!((code, run("verify", data.path()).0), (0, 0), "{said}");
    let server = server_on(data.path()).start();
    if !said.contains("may have lost") {
        return History::whole().verify(&server);
    }
    assert!(!matches!(harm, Harm::FlipBit { .. }), "{said}");
    for set in server.get("/sets").ok()["sets"].as_array().unwrap() {
        let set = Set::at(&[&server], set["name"].as_str().unwrap());
        let lease = set.lease("1h");
        let (params, reclaimed) = (set.params(), set.reclaim(&lease, 1000));
        assert_eq!(params["count"], set.export().len());
        assert_eq!(params["reclaimable"], reclaimed.len());
    }
}

fn harm_every_file(stop: Stop) {
    let sound = Folder::left_by(stop);
    assert!(!is_refused(&sound, Path::new("")));
    let (mut cases, mut refused, mut wrong) = (0, 0, Vec::new());
    // Tables differ little, so only some are harmed, unless `SWEEP` is set.
    let skipped = sound.named("table").enumerate();
    let skipped = skipped.filter(|(nth, _)| nth % 24 > 0 && setting("SWEEP", 0) == 0);
    let skipped = Vec::from_iter(skipped.map(|(_, name)| name));
    for (name, bytes) in sound.files.iter().filter(|file| !skipped.contains(&file.0)) {
        for harm in Harm::all_for(bytes) {
            let mut folder = sound.clone();
            harm.apply(&mut folder, name);
            let case = format!("{} ({} bytes): {harm:?}", name.display(), bytes.len());
            eprintln!("{case}");
            cases += 1;
            let check = || {
                let was_refused = is_refused(&folder, name);
                if name.extension().is_none_or(|kind| kind != "filter") {
                    assert_repairs(&folder, harm, was_refused);
                }
                was_refused
            };
            match catch_unwind(check) {
                Ok(was_refused) => refused += usize::from(was_refused),
                Err(_) => wrong.push(case),
            }
        }
    }
    eprintln!(
        "{} files, {cases} cases, {refused} refused",
        sound.files.len()
    );
    assert!(wrong.is_empty(), "handled wrongly: {wrong:#?}");
    assert!(refused > 0, "the harm never reached the keys");
}

#[test]
fn no_harm_after_a_clean_stop_loses_keys_silently() {
    harm_every_file(Stop::Clean);
}

#[test]
fn no_harm_after_a_kill_loses_keys_silently() {
    harm_every_file(Stop::Kill);
}
