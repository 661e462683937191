//! Opens a data folder. Nothing in it changes until all of it has been found sound.

use std::fs::{self, File};
use std::sync::Arc;

use super::folder::{self, Folder, LOG, TABLE, cannot, cannot_read, damaged};
use super::manifest::{FORMAT, Manifest};
use super::mark::Mark;
use super::memtable::Memtable;
use super::runs::Runs;
use super::sstable::{SsTable, TableContext};
use super::state::State;
use super::wal::{Wal, decode_frame};
use crate::{Error, Result};

pub fn recover(folder: Folder, write_buffer: usize) -> Result<(State, Wal, Mark)> {
    if !folder.has_store()? {
        create(&folder)?;
    }
    let mut manifest = Manifest::read(&folder)?;
    let tables = Arc::new(TableContext {
        folder,
        salt: manifest.salt,
        damage: Default::default(),
    });
    let folder = &tables.folder;
    let (mut mark, marked) = Mark::open(folder, manifest.salt)?;
    let open = |&entry| SsTable::open(&tables, entry).map(Arc::new);
    let opened = manifest.tables.iter().map(open).collect::<Result<_>>()?;

    let mut flushed_logs = folder.list(LOG)?;
    let logs =
        flushed_logs.split_off(flushed_logs.partition_point(|&first| first <= manifest.flushed));
    let mut sealed = Vec::new();
    let (mut active, mut end) =
        replay(folder, &manifest, manifest.flushed + 1, &logs, write_buffer)?;
    for &first in logs.iter().skip(1) {
        if active.next_commit() != first {
            return Err(ends_early(folder, &active, first - 1));
        }
        sealed.insert(0, Arc::new(active));
        (active, end) = replay(folder, &manifest, first, &logs, write_buffer)?;
    }
    if active.next_commit() <= marked {
        return Err(ends_early(folder, &active, marked));
    }

    // Before any commit, so that an earlier release refuses what it would misread.
    if manifest.format < FORMAT {
        manifest.format = FORMAT;
        manifest.stage(folder)?;
        Manifest::switch(folder)?;
    }

    // This also syncs the folder, so the manifest that we read outlasts the files deleted below.
    let first = active.first_commit;
    let wal = Wal::open(folder, first, end, manifest.salt, write_buffer)?;
    mark.advance(active.next_commit() - 1);
    let listed: Vec<u64> = manifest.tables.iter().map(|table| table.id).collect();
    for &id in folder.list(TABLE)?.iter().filter(|id| !listed.contains(id)) {
        folder::remove(&folder.numbered(id, TABLE))?;
    }
    for first in flushed_logs {
        folder::remove(&folder.numbered(first, LOG))?;
    }
    let runs = Runs {
        active: Arc::new(active),
        sealed,
        tables: opened,
    };
    let state = State {
        next_table: listed.iter().max().map_or(1, |last| last + 1).into(),
        runs: Arc::new(runs).into(),
        tables,
        manifest: manifest.into(),
        background: Default::default(),
        changed: Default::default(),
        closing: false.into(),
    };
    Ok((state, wal, mark))
}

/// The manifest comes last: until it is there, the folder counts as new.
fn create(folder: &Folder) -> Result<()> {
    let salt = crate::util::random()?;
    let wal = folder.numbered(1, LOG);
    File::create(&wal).map_err(cannot("create", &wal))?;
    Mark::create(folder, salt)?;
    Manifest {
        format: FORMAT,
        salt,
        flushed: 0,
        tables: Vec::new(),
    }
    .stage(folder)?;
    Manifest::switch(folder)?;
    folder.sync()
}

/// Reads a log up to its first bad frame, and returns where that starts. A frame whose number the
/// next log has taken is a failed commit.
fn replay(
    folder: &Folder,
    manifest: &Manifest,
    first: u64,
    logs: &[u64],
    write_buffer: usize,
) -> Result<(Memtable, u64)> {
    let path = folder.numbered(first, LOG);
    let bytes = fs::read(&path).map_err(cannot_read(&path))?;
    let next_log = *logs.iter().find(|&&log| log > first).unwrap_or(&u64::MAX);
    let mut rest = &bytes[..];
    let frames =
        (first..next_log).map_while(|commit| decode_frame(&mut rest, manifest.salt, commit));
    let batches: Vec<_> = frames.collect();
    let end = (bytes.len() - rest.len()) as u64;
    drop(bytes);
    let memtable = Memtable::new(first, write_buffer, &batches, manifest.salt)?;
    batches.iter().for_each(|batch| memtable.apply(batch));
    Ok((memtable, end))
}

fn ends_early(folder: &Folder, read: &Memtable, last_commit: u64) -> Error {
    let (first, next) = (read.first_commit, read.next_commit());
    let mut detail =
        format!("it ends before commit {next}, but commits up to {last_commit} were made");
    if next > first {
        detail += &format!("; or {} is missing", folder.numbered(next, LOG).display());
    }
    damaged(&folder.numbered(first, LOG), detail)
}
