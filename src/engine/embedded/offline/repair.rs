//! Verifies and repairs the data folder of a stopped server.
//!
//! A repair first makes the files sound, and then the counts and leases. In between, a marker file
//! keeps the folder from being served, and remembers the damage for a repair that is run again.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use super::files::{cannot_write, sync_folder_of};
use super::{audit, reconcile, restore};
use crate::engine::EngineOptions;
use crate::engine::embedded::schema::{self, CLOCK_JUMP, Counts, SAVED_FILTERS, SetId, Space};
use crate::engine::embedded::state::damage;
use crate::engine::embedded::state::time::Jump;
use crate::engine::embedded::state::{EngineState, read_counts};
use crate::lsm::{self, Damage, Folder, Loss, LsmTree, OrderedMap, Progress, Verified, WriteBatch};
use crate::{Error, Result};

/// The marker's line for `--reset-clock`. Its other lines are JSON: a piece of damage, or the
/// sets' numbers of rows before the repair.
const RESET_CLOCK: &str = "reset-clock";

pub fn check_not_repairing(folder: &Folder) -> Result<()> {
    if !folder.repair_marker().exists() {
        return Ok(());
    }
    Err(Error::Conflict(format!(
        "a repair of {} did not finish: run `firstseen repair` again",
        folder.path().display()
    )))
}

/// Returns a line for each piece of damage, or else for each count or queue that is wrong.
pub fn verify(dir: &Path, progress: Progress<'_>) -> Result<Vec<String>> {
    let folder = lock(dir)?;
    check_not_repairing(&folder)?;
    match lsm::verify(&folder, progress)? {
        Verified::Sound(snapshot) => audit::audit(&*snapshot),
        Verified::Damaged(found) => Ok(found.iter().map(headline).collect()),
    }
}

/// Returns a report of the damage and of what it cost, which is empty if there was none.
///
/// With `reset_clock`, the present time is taken to be right, and any later one to be a mistake.
pub fn repair(
    dir: &Path,
    options: EngineOptions,
    reset_clock: bool,
    progress: Progress<'_>,
) -> Result<Vec<String>> {
    let folder = lock(dir)?;
    let marker = folder.repair_marker();
    repair_files(&folder, &options, progress)?;

    let store = LsmTree::open(folder.clone(), options.lsm())?;
    // With damage, or after an unfinished repair, the counts are expected to be wrong.
    let mut report = Vec::new();
    if !marker.exists() {
        report = audit::audit(&*store.snapshot())?;
    }
    let mut lines = vec![stated_rows(&store)?];
    if reset_clock {
        lines.push(RESET_CLOCK.into());
    }
    let lender = store.lender();
    let append_on_reserve = |path: &Path, lines: &[String]| {
        let bytes: usize = lines.iter().map(String::len).sum();
        let appended = lender.lend(bytes as u64, || append(path, lines));
        appended.map_err(cannot_write(path))
    };
    append_on_reserve(&marker, &lines)?;
    let noted = read_marker(&marker)?;

    let options = EngineOptions {
        cache_memory: 0,
        ..options
    };
    // This runs even if no file is damaged, as the counts may be wrong all the same.
    let engine = repair_contents(store, options, &noted)?;

    for damage in &noted.damage {
        report.extend(describe(&engine, damage));
    }
    report.extend(describe_dropped_keys(&engine, &noted));
    if !report.is_empty() {
        append_on_reserve(&folder.damaged().join("report.txt"), &report)?;
    }
    fs::remove_file(&marker).map_err(cannot_write(&marker))?;
    folder.sync()?;
    Ok(report)
}

/// Makes the store's files sound, and notes each piece of damage in the marker.
fn repair_files(
    folder: &Arc<Folder>,
    options: &EngineOptions,
    progress: Progress<'_>,
) -> Result<()> {
    let marker = folder.repair_marker();
    let note = |damage: &Damage| {
        let json = serde_json::to_string(damage).map_err(io::Error::other)?;
        append(&marker, &[json])
    };
    let how = lsm::Repair {
        options: options.lsm(),
        progress,
        report: &mut |damage| note(damage).map_err(cannot_write(&marker)),
        // An older row may be that of a key that was removed since, and must be new again. An
        // older record of a lease may show it as open after its end, and so hold back its keys.
        prefers_loss: |key| key[0] == Space::Row as u8 || key[0] == Space::Lease as u8,
    };
    lsm::repair(folder, how)?;
    Ok(())
}

/// What this repair, and any unfinished one before it, has noted in the marker.
#[derive(Default)]
struct Noted {
    damage: Vec<Damage>,
    reset_clock: bool,
    /// Each set's number of rows, as its counts had it before they were first emptied.
    rows_before: Option<BTreeMap<SetId, u64>>,
}

/// The marker's line for `Noted::rows_before`.
fn stated_rows(store: &LsmTree) -> Result<String> {
    let mut rows = BTreeMap::new();
    for pair in store.snapshot().scan(&[Space::Counts as u8]) {
        let (key, value) = pair?;
        rows.insert(schema::set_of(&key)?, Counts::decode(&value)?.rows);
    }
    Ok(serde_json::to_string(&rows).expect("numbers are plain data"))
}

fn read_marker(marker: &Path) -> Result<Noted> {
    let text = fs::read_to_string(marker).map_err(cannot_write(marker))?;
    let mut noted = Noted::default();
    for line in text.lines() {
        if line == RESET_CLOCK {
            noted.reset_clock = true;
        } else if let Ok(rows) = serde_json::from_str(line) {
            noted.rows_before.get_or_insert(rows);
        } else if let Ok(damage) = serde_json::from_str(line)
            && !noted.damage.contains(&damage)
        {
            noted.damage.push(damage);
        }
    }
    Ok(noted)
}

/// Makes the sets' settings, rows, lease indexes and counts agree again.
fn repair_contents(store: LsmTree, options: EngineOptions, noted: &Noted) -> Result<EngineState> {
    let wall = options.clock.wall();
    let mut batch = WriteBatch::default();
    batch.delete(SAVED_FILTERS);
    if noted.reset_clock {
        // The next start finds a jump that was taken back, and gives the rows their times.
        let jump = Jump {
            from: wall,
            to: wall,
        };
        batch.put(CLOCK_JUMP, &jump.encode());
    }
    store.commit(&batch)?;

    for set in reconcile::mend_catalog(&store, &noted.damage)? {
        let as_of = read_counts(&*store.snapshot(), set.id)?.as_of;
        let now = if noted.reset_clock {
            wall
        } else {
            wall.max(as_of)
        };
        reconcile::mend_set(&store, &set, now)?;
    }

    let engine = EngineState::open(Box::new(store), options)?;
    for set in engine.all_sets() {
        reconcile::recount(&engine, &set)?;
    }
    Ok(engine)
}

/// The report's lines for one piece of damage: where it was, and what it may have cost.
fn describe(engine: &EngineState, damage: &Damage) -> Vec<String> {
    let mut losses = Vec::new();
    if damage.loss == Loss::Commits {
        losses.push("any set may have lost the changes of those commits".into());
    } else {
        for set in engine.all_sets() {
            losses.extend(damage::describe_loss(damage, set.id, &set.settings()));
        }
    }
    if losses.is_empty() {
        losses.push("this part cost no key".into());
    }

    let mut lines = vec![headline(damage)];
    lines.extend(losses.iter().map(|loss| format!("  {loss}")));
    lines
}

/// The report's last lines: how many keys each set has lost.
fn describe_dropped_keys(engine: &EngineState, noted: &Noted) -> Vec<String> {
    let has_lost_commits = noted
        .damage
        .iter()
        .any(|damage| damage.loss == Loss::Commits);
    let mut lines = Vec::new();
    for set in engine.all_sets() {
        let touches = |space| {
            noted
                .damage
                .iter()
                .any(|it| damage::touches(it, space, set.id))
        };
        let name = set.settings().name;
        let kept = set.counts().rows;
        let before = noted
            .rows_before
            .as_ref()
            .and_then(|rows| rows.get(&set.id));
        let before = before.copied().unwrap_or(0);

        if has_lost_commits || (touches(Space::Row) && touches(Space::Counts)) {
            lines.push(format!(
                "the set {name:?} has {kept} keys; how many were dropped is unknown, because its \
                 count was lost too"
            ));
        } else if touches(Space::Row) {
            let dropped = before.saturating_sub(kept);
            lines.push(format!(
                "dropped {dropped} keys of the set {name:?}, and kept {kept}"
            ));
        }
    }
    lines
}

fn headline(damage: &Damage) -> String {
    format!("{}: {}", damage.file.display(), damage.detail)
}

/// Locks a data folder. Unlike a server, this does not make one that is missing.
fn lock(dir: &Path) -> Result<Arc<Folder>> {
    let no_store = || Error::Invalid(format!("{} is not a data folder", dir.display()));
    if !dir.is_dir() {
        return Err(no_store());
    }
    let folder = Folder::lock(dir)?;
    restore::check_not_restoring(&folder)?;
    if !folder.has_store()? || folder.check_no_clash().is_err() {
        return Err(no_store());
    }
    Ok(Arc::new(folder))
}

/// Appends lines to a file, and syncs the file and its folder. It makes both if they are missing.
fn append(path: &Path, lines: &[String]) -> io::Result<()> {
    if let Some(folder) = path.parent() {
        fs::create_dir_all(folder)?;
    }
    let mut file = File::options().create(true).append(true).open(path)?;
    // Each line starts with a line break, because an interrupted run may have left half a line.
    let text = String::from_iter(lines.iter().map(|line| format!("\n{line}")));
    file.write_all((text + "\n").as_bytes())?;
    file.sync_all()?;
    sync_folder_of(path)
}
