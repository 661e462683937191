//! Checks and repairs a folder that no store has open.
//!
//! A repair writes new tables beside the old ones, and changes the folder with one manifest at its
//! end. So one that is interrupted has changed nothing.

use std::fs;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::scanned_folder::ScannedFolder;
use crate::lsm::encoding::block::BlockReader;
use crate::lsm::encoding::keys::{self, KeyRange};
use crate::lsm::encoding::merge::Cursor;
use crate::lsm::files::damage::{Damage, Loss};
use crate::lsm::files::folder::{self, Folder, LOG, TABLE, cannot};
use crate::lsm::log::mark::Mark;
use crate::lsm::reserve::Footprint;
use crate::lsm::run::extents::{self, Extent, ExtentDamage, Run};
use crate::lsm::run::manifest::ManifestText;
use crate::lsm::run::unreadable;
use crate::lsm::run::writer::{RunWriter, TableLimit};
use crate::lsm::table::{TableContext, TableCursor};
use crate::lsm::version::TreeSnapshot;
use crate::lsm::{LsmOptions, Snapshot};
use crate::{Error, Result};

/// While a table is read, progress is reported after this many entries.
const ENTRIES_PER_REPORT: u64 = 100_000;

/// Takes the number of bytes that have been read, and the number to read in all.
pub type Progress<'a> = &'a dyn Fn(u64, u64);

pub struct Repair<'a> {
    pub options: LsmOptions,
    pub progress: Progress<'a>,
    /// Called with each piece of damage before anything is changed on its account.
    pub report: &'a mut dyn FnMut(&Damage) -> Result<()>,
    /// Whether a key is better lost than taken back to an older value.
    pub prefers_loss: fn(&[u8]) -> bool,
}

pub enum Verified {
    /// All that the store holds.
    Sound(Box<dyn Snapshot>),
    Damaged(Vec<Damage>),
}

/// Reads every file, and changes nothing.
pub fn verify(folder: &Arc<Folder>, progress: Progress<'_>) -> Result<Verified> {
    let manifest = match read_manifest(folder) {
        Ok(manifest) => manifest,
        Err(error) => {
            let damage = Damage::from_error(error, Loss::Commits)?;
            return Ok(Verified::Damaged(vec![damage]));
        }
    };
    let mut scanned = ScannedFolder::read(folder, &manifest.text, false)?;
    read_tables(&scanned.runs, progress)?;

    let mut all = Vec::from_iter(manifest.damage);
    all.append(&mut scanned.damage);
    let in_tables = extents::extents(&scanned.runs).flat_map(Extent::damage);
    all.extend(in_tables.map(|found| found.damage));
    all.dedup();
    if !all.is_empty() {
        return Ok(Verified::Damaged(all));
    }
    let version = Arc::new(scanned.into_version(0)?);
    Ok(Verified::Sound(Box::new(TreeSnapshot::new(version))))
}

/// Makes the folder sound, and keeps the damaged files in [`Folder::damaged`].
pub fn repair(folder: &Arc<Folder>, how: Repair<'_>) -> Result<()> {
    let manifest = read_manifest(folder).map_err(|error| match error {
        Error::Damaged { file, detail } => Error::Conflict(format!(
            "{} is damaged or missing ({detail}) and has no sound copy, so the tables cannot be \
             read: run `firstseen restore` with a backup into an empty folder",
            file.display()
        )),
        other => other,
    })?;
    let mut scanned = ScannedFolder::read(folder, &manifest.text, true)?;
    read_tables(&scanned.runs, how.progress)?;

    let mut found = std::mem::take(&mut scanned.damage);
    if let Some(damage) = manifest.damage {
        // The copy may be older than the manifest was, and the next start would delete the tables
        // that it does not list.
        for id in scanned.unlisted_tables()? {
            keep(folder, &folder.numbered(id, TABLE))?;
        }
        found.insert(0, damage);
    }
    if found.is_empty() && !extents::extents(&scanned.runs).any(is_damaged) {
        return Ok(());
    }

    folder::remove(&folder.reserve())?;
    let old = scanned.runs.clone();
    let free = folder.free_bytes().unwrap_or(u64::MAX);
    let limit = TableLimit::new(Footprint::of(&old).table_bytes, free, how.options);
    found.extend(rewrite_damaged_extents(
        &mut scanned,
        &old,
        limit,
        how.prefers_loss,
    )?);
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

    scanned.flush_logs(limit, scanned.format == 1)?;
    Mark::create(folder, scanned.context.salt, scanned.last_commit)?;
    scanned.commit(&old)
}

fn is_damaged(extent: &Extent) -> bool {
    extent.table.has_flaws() || extent.table.check_length().is_err()
}

struct UsableManifest {
    text: ManifestText,
    /// What is wrong with the manifest, if `text` had to come from its copy.
    damage: Option<Damage>,
}

fn read_manifest(folder: &Folder) -> Result<UsableManifest> {
    match ManifestText::read(&folder.manifest()) {
        Ok(text) => Ok(UsableManifest { text, damage: None }),
        Err(error) => {
            let damage = Some(Damage::from_error(error.clone(), Loss::Nothing)?);
            let text = ManifestText::read(&folder.manifest_copy()).map_err(|_| error)?;
            Ok(UsableManifest { text, damage })
        }
    }
}

/// Reads all that is in use, so that each table knows its flaws.
fn read_tables(runs: &[Run], progress: Progress<'_>) -> Result<()> {
    let total = Footprint::of(runs).table_bytes;
    let mut done = 0;
    for extent in extents::extents(runs) {
        extent.table.check_index_and_filter();
        let reached = |offset| progress(done + offset - extent.blocks.start, total);
        let mut keys = extent.keys.clone();
        while !keys.is_empty()
            && let Err(error) = read_entries(extent, &keys, reached)
        {
            // If a damaged block was the cause, its table now knows of it. Go on behind it.
            match unreadable::next_range(&extent.unreadable_ranges(), &keys.start) {
                Some(range) => keys.start = range.end.clone(),
                None => return Err(error),
            }
        }
        done += extent.bytes();
        progress(done, total);
    }
    Ok(())
}

/// Reads a range of an extent, and now and then tells `reached` the offset in the file.
fn read_entries(extent: &Extent, keys: &KeyRange, reached: impl Fn(u64)) -> Result<()> {
    let mut entries = TableCursor::new(extent.table.clone(), keys.clone());
    let mut count = 0;
    while entries.advance()? {
        if count % ENTRIES_PER_REPORT == 0 {
            reached(entries.offset());
        }
        count += 1;
    }
    Ok(())
}

/// Replaces each damaged extent in `scanned.runs`, of which `old` is a copy. Returns their damage.
fn rewrite_damaged_extents(
    scanned: &mut ScannedFolder,
    old: &[Run],
    limit: TableLimit,
    prefers_loss: fn(&[u8]) -> bool,
) -> Result<Vec<Damage>> {
    let mut found = Vec::new();
    // Oldest first, so that the runs under a damaged block are sound when it is their turn.
    for (place, run) in old.iter().enumerate().rev() {
        for extent in run.extents.iter().filter(|extent| is_damaged(extent)) {
            let older = &scanned.runs[place + 1..];
            let mut salvage = Salvage {
                extent,
                older,
                context: &scanned.context,
                prefers_loss,
                writer: RunWriter::new(&scanned.context, limit, older.is_empty()),
            };
            found.extend(salvage.write_all()?);
            let written = salvage.writer.finish(&extent.keys)?;
            scanned.runs[place].replace(&extent.keys, written);
        }
    }
    Ok(found)
}

/// Writes what can be saved of one damaged extent.
struct Salvage<'a> {
    extent: &'a Extent,
    /// The runs under the extent's own.
    older: &'a [Run],
    context: &'a TableContext,
    prefers_loss: fn(&[u8]) -> bool,
    writer: RunWriter,
}

impl Salvage<'_> {
    /// Returns the extent's damage, with what each piece has cost in the end.
    fn write_all(&mut self) -> Result<Vec<Damage>> {
        let mut flaws = self.extent.damage();
        flaws.sort_by_key(|flaw| flaw.place.start);

        let mut found: Vec<Damage> = Vec::new();
        let mut next_key = self.extent.keys.start.clone();
        for ExtentDamage { place, mut damage } in flaws {
            let Loss::Keys(unreadable) = damage.loss.clone() else {
                found.push(damage);
                continue;
            };
            self.copy_sound(next_key..unreadable.start.clone())?;
            next_key = unreadable.end.clone();

            if let Some(block) = self.extent.table.mended_block(place.clone()) {
                self.copy_mended(&block, &unreadable)?;
                damage.loss = Loss::Nothing;
            } else {
                damage.loss = self.give_up(&place, &unreadable)?;
                if let Some(earlier) = found.last_mut()
                    && join_losses(&mut earlier.loss, &damage.loss, unreadable)
                {
                    continue;
                }
            }
            found.push(damage);
        }
        self.copy_sound(next_key..self.extent.keys.end.clone())?;
        Ok(found)
    }

    fn copy_sound(&mut self, keys: KeyRange) -> Result<()> {
        if keys.is_empty() {
            return Ok(());
        }
        let mut entries = TableCursor::new(self.extent.table.clone(), keys);
        self.writer.add_all(&mut entries)
    }

    fn copy_mended(&mut self, block: &[u8], keys: &KeyRange) -> Result<()> {
        let mut reader = BlockReader::default();
        let mut key = Vec::new();
        while let Ok(Some(_)) = reader.step_key(block, &mut key) {
            if keys.contains(&key) {
                self.writer.add(&key, reader.value(block))?;
            }
        }
        Ok(())
    }

    /// Gives up a block that cannot be mended, and returns what that costs.
    ///
    /// The block may have deleted or replaced an entry of the older runs. If it held the entry's
    /// key, and the key is better lost, the key is deleted. Where the fingerprints are damaged too,
    /// the filter stands in for them. Where that is as well, the older entry stays.
    fn give_up(&mut self, place: &Range<u64>, keys: &KeyRange) -> Result<Loss> {
        let table = &self.extent.table;
        let mut loss = Loss::Keys(keys.clone());
        let mut older = extents::merged(self.older, keys);
        while older.advance()? {
            let key = older.key();
            let hash = self.context.hash(key);
            match table.has_lost(place, hash).or_else(|| table.may_hold(hash)) {
                Some(true) if (self.prefers_loss)(key) => self.writer.add(key, None)?,
                Some(_) => {}
                None => loss = Loss::Changes(keys.clone()),
            }
        }
        Ok(loss)
    }
}

/// Neighbouring blocks make one loss. Extends `earlier` over `keys`, the range of the `later` loss,
/// if the two touch and `earlier` is at least as grave. Returns whether it did.
fn join_losses(earlier: &mut Loss, later: &Loss, keys: KeyRange) -> bool {
    let ((Loss::Keys(range), Loss::Keys(_)) | (Loss::Changes(range), _)) = (earlier, later) else {
        return false;
    };
    let [joined] = &keys::coalesce(vec![range.clone(), keys])[..] else {
        return false;
    };
    *range = joined.clone();
    true
}

/// Gives a file a second name among the damaged ones, unless it is missing.
fn keep(folder: &Folder, file: &Path) -> Result<()> {
    let kept = folder.damaged().join(file.file_name().unwrap_or_default());
    fs::create_dir_all(folder.damaged()).map_err(cannot("create", &folder.damaged()))?;
    // The mark is rewritten in place, and holds nothing to keep.
    if !file.exists() || kept.exists() || file == folder.mark() {
        return Ok(());
    }
    if fs::hard_link(file, &kept).is_err() {
        fs::copy(file, &kept).map_err(cannot("create", &kept))?;
    }
    Ok(())
}
