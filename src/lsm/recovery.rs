//! Opens a data folder. Nothing in it changes until all of it has been found sound.

use std::fs::{self, File};
use std::sync::Arc;

use super::folder::{self, Folder, LOG, TABLE, cannot, cannot_read, damaged};
use super::manifest::Manifest;
use super::mark::Mark;
use super::memtable::Memtable;
use super::runs::Runs;
use super::wal::{Wal, decode_frame};

use super::sstable::{SsTable, TableContext};
use crate::{Error, Result};

pub struct Recovered {
    pub tables: Arc<TableContext>,
    pub manifest: Manifest,
    pub runs: Runs,
    pub wal: Wal,
    pub mark: Mark,
    pub next_table: u64,
}

pub fn recover(folder: Folder, write_buffer: usize) -> Result<Recovered> {
    if !folder.has_store()? {
        create(&folder)?;
    }
    let manifest = Manifest::read(&folder)?;
    let tables = Arc::new(TableContext {
        folder,
        salt: manifest.salt,
        damage: Default::default(),
    });
    let folder = &tables.folder;
    let (mut mark, marked) = Mark::open(folder, manifest.salt)?;
    let opened = manifest
        .tables
        .iter()
        .map(|&entry| SsTable::open(&tables, entry).map(Arc::new));
    let opened = opened.collect::<Result<_>>()?;

    let (flushed_logs, logs): (Vec<_>, Vec<_>) = folder
        .list(LOG)?
        .into_iter()
        .partition(|&first| first <= manifest.flushed);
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

    // This also syncs the folder, so the manifest that we read outlasts the files deleted below.
    let wal = Wal::open(
        folder,
        active.first_commit,
        end,
        manifest.salt,
        write_buffer,
    )?;
    mark.advance(active.next_commit() - 1);
    let listed: Vec<u64> = manifest.tables.iter().map(|table| table.id).collect();
    for id in folder
        .list(TABLE)?
        .into_iter()
        .filter(|id| !listed.contains(id))
    {
        folder::remove(&folder.numbered(id, TABLE))?;
    }
    flushed_logs
        .iter()
        .try_for_each(|&first| folder::remove(&folder.numbered(first, LOG)))?;
    Ok(Recovered {
        next_table: listed.iter().max().map_or(1, |last| last + 1),
        runs: Runs {
            active: Arc::new(active),
            sealed,
            tables: opened,
        },
        tables,
        manifest,
        wal,
        mark,
    })
}

/// The manifest comes last: until it is there, the folder counts as new.
fn create(folder: &Folder) -> Result<()> {
    let salt = crate::util::random()?;
    let wal = folder.numbered(1, LOG);
    File::create(&wal).map_err(cannot("create", &wal))?;
    Mark::create(folder, salt)?;
    Manifest {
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
    let next_log = logs
        .iter()
        .copied()
        .find(|&wal| wal > first)
        .unwrap_or(u64::MAX);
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
