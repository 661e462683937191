//! Checks and repairs a folder that no store has open.
//!
//! A repair writes new tables beside the old ones, and changes the folder with one manifest at its
//! end. So one that is interrupted has changed nothing.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use super::scanned_folder::ScannedFolder;
use crate::lsm::LsmOptions;
use crate::lsm::encoding::block::BlockReader;
use crate::lsm::encoding::keys::{self, KeyRange};
use crate::lsm::encoding::merge::Cursor;
use crate::lsm::files::damage::{Damage, Loss};
use crate::lsm::files::folder::{self, Folder, LOG, TABLE, cannot};
use crate::lsm::log::mark::Mark;
use crate::lsm::reserve::Footprint;
use crate::lsm::run::extents::{self, Extent, Run};
use crate::lsm::run::manifest::{FORMAT, ManifestText};
use crate::lsm::run::writer::{RunWriter, TableLimit};
use crate::lsm::table::TableCursor;
use crate::{Error, Result};

/// Takes the bytes that have been read, and their total.
pub type Progress<'a> = &'a dyn Fn(u64, u64);

pub struct Repair<'a> {
    pub options: LsmOptions,
    pub progress: Progress<'a>,
    /// Hears of each piece of damage before anything is changed on its account.
    pub report: &'a mut dyn FnMut(&Damage) -> Result<()>,
    /// Whether a key is better lost than taken back to an older value.
    pub prefers_loss: fn(&[u8]) -> bool,
}

/// Reads every file, and changes nothing.
pub fn verify(folder: &Arc<Folder>, progress: Progress<'_>) -> Result<Vec<Damage>> {
    let (text, damaged_manifest) = match read_manifest(folder) {
        Err(error) => return Ok(vec![Damage::from_error(error, Loss::Commits)?]),
        Ok(read) => read,
    };
    let contents = ScannedFolder::read(folder, &text, false)?;
    read_tables(&contents.runs, progress)?;
    let in_tables = extents::extents(&contents.runs).flat_map(Extent::damage);
    let mut all = Vec::from_iter(damaged_manifest.into_iter().chain(contents.damage));
    all.extend(in_tables.map(|(_, damage)| damage));
    all.dedup();
    Ok(all)
}

/// Makes the folder sound, and keeps the damaged files in [`Folder::damaged`].
pub fn repair(folder: &Arc<Folder>, how: Repair<'_>) -> Result<()> {
    let (text, damaged_manifest) = read_manifest(folder).map_err(|error| match error {
        Error::Damaged { file, detail } => Error::Conflict(format!(
            "{} is damaged or missing ({detail}) and has no sound copy, so the tables cannot be \
             read: run `firstseen restore` with a backup into an empty folder",
            file.display()
        )),
        other => other,
    })?;
    let mut contents = ScannedFolder::read(folder, &text, true)?;
    read_tables(&contents.runs, how.progress)?;
    let mut found = std::mem::take(&mut contents.damage);
    if let Some(damage) = damaged_manifest {
        // The copy may be older than the manifest was, and the next start would delete these.
        for id in contents.unlisted_tables()? {
            keep(folder, &folder.numbered(id, TABLE))?;
        }
        found.insert(0, damage);
    }

    let is_damaged =
        |extent: &Extent| extent.table.has_flaws() || extent.table.check_length().is_err();
    if found.is_empty() && !extents::extents(&contents.runs).any(is_damaged) {
        return Ok(());
    }
    folder::remove(&folder.reserve())?;

    let (old, free) = (
        contents.runs.clone(),
        folder.free_bytes().unwrap_or(u64::MAX),
    );
    let used = Footprint::of(&old).table_bytes;
    let limit = TableLimit::new(used, free, how.options);
    // Oldest first, so that the runs under a damaged block are sound when it is their turn.
    for place in (0..old.len()).rev() {
        for extent in &old[place].extents {
            if is_damaged(extent) {
                let older = &contents.runs[place + 1..];
                let mut writer = RunWriter::new(&contents.context, limit, older.is_empty());
                let doubt = |key: &[u8]| {
                    let may_hold = extent.table.may_hold(contents.context.hash(key))?;
                    Some(may_hold && (how.prefers_loss)(key))
                };
                found.extend(salvage(extent, older, doubt, &mut writer)?);
                contents.runs[place].replace(&extent.keys, writer.finish(&extent.keys)?);
            }
        }
    }
    found.dedup();
    for damage in &found {
        keep(folder, &damage.file)?;
        (how.report)(damage)?;
    }
    if found.iter().any(|damage| damage.loss == Loss::Commits) {
        for first in folder.list(LOG)? {
            keep(folder, &folder.numbered(first, LOG))?;
        }
    }
    contents.flush_logs(limit, contents.format < FORMAT)?;
    Mark::create(folder, contents.context.salt, contents.last_commit)?;
    contents.commit(&old)
}

/// The manifest, or else its copy and what is wrong with the manifest.
fn read_manifest(folder: &Folder) -> Result<(ManifestText, Option<Damage>)> {
    match ManifestText::read(&folder.manifest()) {
        Ok(text) => Ok((text, None)),
        Err(error) => {
            let damage = Damage::from_error(error.clone(), Loss::Nothing)?;
            let copy = ManifestText::read(&folder.manifest_copy()).map_err(|_| error)?;
            Ok((copy, Some(damage)))
        }
    }
}

/// Reads all that is in use, so that each table knows its flaws.
fn read_tables(runs: &[Run], progress: Progress<'_>) -> Result<()> {
    let (total, mut done) = (Footprint::of(runs).table_bytes, 0);
    for extent in extents::extents(runs) {
        extent.table.check_summary();
        let mut keys = extent.keys.clone();
        while !keys.is_empty() {
            let mut entries = TableCursor::new(extent.table.clone(), keys.clone());
            let mut read_all = || {
                for count in 0u64.. {
                    if !entries.advance()? {
                        break;
                    } else if count % 100_000 == 0 {
                        progress(done + entries.offset() - extent.blocks.start, total);
                    }
                }
                Ok::<_, Error>(())
            };
            let Err(error) = read_all() else { break };
            let lost = extent
                .unreadable_ranges()
                .into_iter()
                .find(|lost| lost.end > keys.start);
            keys.start = lost.ok_or(error)?.end;
        }
        done += extent.bytes();
        progress(done, total);
    }
    Ok(())
}

/// Writes what can be had of an extent, and returns its damage.
///
/// A lost block may have deleted or replaced an entry of the `older` runs. Where `doubt` says that
/// it may have, that key is deleted. Where it cannot tell, the older entry stays.
fn salvage(
    extent: &Extent,
    older: &[Run],
    doubt: impl Fn(&[u8]) -> Option<bool>,
    writer: &mut RunWriter,
) -> Result<Vec<Damage>> {
    let copy = |writer: &mut RunWriter, keys: KeyRange| match keys.is_empty() {
        true => Ok(()),
        false => writer.add_all(&mut TableCursor::new(extent.table.clone(), keys)),
    };
    let (mut flaws, mut next) = (Vec::from_iter(extent.damage()), extent.keys.start.clone());
    flaws.sort_by_key(|(place, _)| place.start);
    let mut found: Vec<Damage> = Vec::new();
    for (place, mut damage) in flaws {
        if let Loss::Keys(lost) = damage.loss.clone() {
            copy(
                writer,
                std::mem::replace(&mut next, lost.end.clone())..lost.start.clone(),
            )?;
            if let Some(block) = extent.table.mended_block(place) {
                let (mut reader, mut key) = (BlockReader::default(), Vec::new());
                while let Ok(Some(_)) = reader.step_key(&block, &mut key) {
                    if lost.contains(&key) {
                        writer.add(&key, reader.value(&block))?;
                    }
                }
                damage.loss = Loss::Nothing;
            } else {
                let mut hidden = extents::merged(older, &lost);
                while hidden.advance()? {
                    match doubt(hidden.key()) {
                        Some(true) => writer.add(hidden.key(), None)?,
                        Some(false) => {}
                        None => damage.loss = Loss::Changes(lost.clone()),
                    }
                }
                // Neighbouring blocks make one loss.
                if let Some(earlier) = found.last_mut()
                    && let (Loss::Keys(last), Loss::Keys(_)) | (Loss::Changes(last), _) =
                        (&mut earlier.loss, &damage.loss)
                    && let [joined] = &keys::coalesce(vec![last.clone(), lost])[..]
                {
                    *last = joined.clone();
                    continue;
                }
            }
        }
        found.push(damage);
    }
    copy(writer, next..extent.keys.end.clone())?;
    Ok(found)
}

/// Gives a file a second name among the damaged ones, unless it is missing.
fn keep(folder: &Folder, file: &Path) -> Result<()> {
    let kept = folder.damaged().join(file.file_name().unwrap_or_default());
    fs::create_dir_all(folder.damaged()).map_err(cannot("create", &folder.damaged()))?;
    // The mark is rewritten in place, and holds nothing to keep.
    if !file.exists() || kept.exists() || file == folder.mark() {
        return Ok(());
    }
    let linked = fs::hard_link(file, &kept).or_else(|_| fs::copy(file, &kept).map(drop));
    linked.map_err(cannot("create", &kept))
}
