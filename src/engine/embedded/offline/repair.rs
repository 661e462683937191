//! Verifies and repairs the data folder of a stopped server.
//!
//! A repair first makes the files sound, and then the counts and leases. In between, a marker file
//! keeps the folder from being served, and remembers the damage for a repair that is run again.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use super::{reconcile, restore};
use crate::engine::EngineOptions;
use crate::engine::embedded::schema::{CLOCK_JUMP, SAVED_FILTERS, Space};
use crate::engine::embedded::state::damage;
use crate::engine::embedded::state::time::Jump;
use crate::engine::embedded::state::{EngineState, read_counts};
use crate::lsm::{self, Damage, Folder, Loss, LsmTree, OrderedMap, Progress, WriteBatch};
use crate::{Error, Result};

/// A line of the marker. The others are pieces of damage, as JSON.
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

/// A line for each piece of damage.
pub fn verify(dir: &Path, progress: Progress<'_>) -> Result<Vec<String>> {
    let folder = lock(dir)?;
    check_not_repairing(&folder)?;
    Ok(lsm::verify(&folder, progress)?
        .iter()
        .map(headline)
        .collect())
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
    let mut report = |damage: &Damage| {
        let json = serde_json::to_string(damage).map_err(io::Error::other);
        json.and_then(|json| append(&marker, &[json]))
            .map_err(cannot_write(&marker))
    };
    let how = lsm::Repair {
        options: options.lsm(),
        progress,
        report: &mut report,
        // An older row may be that of a key that was removed since, and must be new again.
        prefers_loss: |key| key[0] == Space::Row as u8,
    };
    lsm::repair(&folder, how)?;
    let reset = Vec::from_iter(reset_clock.then(|| RESET_CLOCK.into()));
    append(&marker, &reset).map_err(cannot_write(&marker))?;
    let noted = fs::read_to_string(&marker).map_err(cannot_write(&marker))?;
    let mut found: Vec<Damage> = Vec::new();
    for line in noted.lines() {
        found.extend(
            serde_json::from_str(line)
                .ok()
                .filter(|damage| !found.contains(damage)),
        );
    }

    let reset_clock = noted.lines().any(|line| line == RESET_CLOCK);
    let store = LsmTree::open(folder.clone(), options.lsm())?;
    let options = EngineOptions {
        cache_memory: 0,
        ..options
    };
    // Even with no damage left: a server goes on past a count that it cannot read for a while.
    let engine = reconciled(store, options, &found, reset_clock)?;
    let lines = Vec::from_iter(found.iter().flat_map(|damage| describe(&engine, damage)));
    if !lines.is_empty() {
        let kept = folder.damaged().join("report.txt");
        append(&kept, &lines).map_err(cannot_write(&kept))?;
    }
    fs::remove_file(&marker).map_err(cannot_write(&marker))?;
    folder.sync().map(|()| lines)
}

fn reconciled(
    store: LsmTree,
    options: EngineOptions,
    found: &[Damage],
    reset: bool,
) -> Result<EngineState> {
    let (mut batch, wall) = (WriteBatch::default(), options.clock.wall());
    batch.delete(SAVED_FILTERS);
    if reset {
        // The next start finds a jump that was taken back, and gives the rows their times.
        batch.put(
            CLOCK_JUMP,
            &Jump {
                from: wall,
                to: wall,
            }
            .encode(),
        );
    }
    store.commit(&batch)?;
    for (set, ttl) in reconcile::mend_catalog(&store, found)? {
        let as_of = read_counts(&*store.snapshot(), set)?.as_of;
        reconcile::mend_set(&store, set, ttl, if reset { wall } else { wall.max(as_of) })?;
    }
    let engine = EngineState::open(Box::new(store), options)?;
    (engine.all_sets().iter()).try_for_each(|set| reconcile::recount(&engine, set))?;
    Ok(engine)
}

fn describe(engine: &EngineState, damage: &Damage) -> Vec<String> {
    let sets = engine.all_sets().into_iter();
    let mut losses = match damage.loss {
        Loss::Commits => vec!["any set may have lost the changes of those commits".into()],
        _ => Vec::from_iter(
            sets.flat_map(|set| damage::describe_loss(damage, set.id, &set.settings())),
        ),
    };
    if losses.is_empty() {
        losses.push("this part cost no key".into());
    }
    let indented = losses.into_iter().map(|loss| format!("  {loss}"));
    [headline(damage)].into_iter().chain(indented).collect()
}

fn headline(damage: &Damage) -> String {
    format!("{}: {}", damage.file.display(), damage.detail)
}

/// Unlike a server, makes no folder.
fn lock(dir: &Path) -> Result<Arc<Folder>> {
    let no_store = || Error::Invalid(format!("{} is not a data folder", dir.display()));
    let folder = Folder::lock(dir.is_dir().then_some(dir).ok_or_else(no_store)?)?;
    restore::check_not_restoring(&folder)?;
    if !folder.has_store()? || folder.check_no_clash().is_err() {
        return Err(no_store());
    }
    Ok(Arc::new(folder))
}

/// Syncs the file and its folder.
fn append(path: &Path, lines: &[String]) -> io::Result<()> {
    let mut file = File::options().create(true).append(true).open(path)?;
    // An interrupted run may have left half a line.
    let text = String::from_iter(lines.iter().map(|line| format!("\n{line}")));
    file.write_all((text + "\n").as_bytes())?;
    file.sync_all()?;
    File::open(path.with_file_name("."))?.sync_all()
}

fn cannot_write(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |error| Error::Unavailable(format!("cannot write {}: {error}", path.display()))
}
