//! What a folder holds, as read without changing it. Opening, verifying and repairing start here.

use std::collections::HashMap;
use std::fs::File;
use std::sync::Arc;

use super::format_1;
use super::listing::{ListedExtent, listed_runs};
use crate::Result;
use crate::lsm::encoding::keys;
use crate::lsm::encoding::merge::{Cursor, MergingCursor};
use crate::lsm::files::damage::{Damage, Loss};
use crate::lsm::files::folder::{self, Folder, LOG, TABLE, cannot};
use crate::lsm::log::mark::Mark;
use crate::lsm::log::replay::{Log, Replay};
use crate::lsm::memtable::Memtable;
use crate::lsm::run::extents::{self, Extent, Run};
use crate::lsm::run::manifest::{self, FORMAT, Manifest, ManifestText};
use crate::lsm::run::writer::{RunWriter, TableLimit};
use crate::lsm::table::{SsTable, TableContext, TableMeta};

pub struct ScannedFolder {
    pub format: u32,
    pub context: Arc<TableContext>,
    /// Newest first.
    pub runs: Vec<Run>,
    pub flushed: u64,
    /// Oldest first.
    pub logs: Vec<Log>,
    pub last_commit: u64,
    /// What stands in the way of opening it. The tables' blocks have not been read.
    pub damage: Vec<Damage>,
}

impl ScannedFolder {
    pub fn read(folder: &Arc<Folder>, text: &ManifestText, mend: bool) -> Result<Self> {
        let is_current = text.format == FORMAT;
        let (salt, flushed, listed) = if is_current {
            listed_runs(folder, text.parse(folder)?)?
        } else {
            format_1::listed_runs(folder, text)?
        };
        // Past every file and every listed table, as either may be left from a crash.
        let ids = listed.iter().flatten().map(|it| it.table.id);
        let last_id = ids.chain(folder.list(TABLE)?).max().unwrap_or(0);
        let context = Arc::new(TableContext::new(folder, salt, last_id + 1));

        let mut damage = Vec::new();
        let marked = Mark::read(folder, salt).or_else(|error| {
            damage.push(Damage::from_error(error, Loss::Nothing)?);
            Ok::<_, crate::Error>(0)
        })?;
        let open = |meta| match is_current {
            true => SsTable::open(&context, meta),
            false => format_1::open_table(&context, text, meta),
        };
        let runs = open_runs(listed, open, &mut damage)?;
        let replay = Replay {
            folder,
            salt,
            transcode: if is_current {
                |log, _, _| log
            } else {
                format_1::transcode_log
            },
            mend,
            damage: &mut damage,
        };
        let (logs, last_commit) = replay.read(flushed, marked)?;
        Ok(Self {
            format: text.format,
            context,
            runs,
            flushed,
            logs,
            last_commit,
            damage,
        })
    }

    /// Writes the logs as a run, or with `all` the logs and the runs as one. Returns the old runs.
    /// The folder does not change until [`Self::commit`].
    pub fn flush_logs(&mut self, limit: TableLimit, all: bool) -> Result<Vec<Run>> {
        let mut sources: Vec<Box<dyn Cursor>> = Vec::new();
        while let Some(log) = self.logs.pop() {
            sources.push(Arc::new(self.memtable(log, 0)?).scan_whole(&keys::everything()));
        }
        let old = self.runs.clone();
        if all {
            sources.extend(
                self.runs
                    .drain(..)
                    .filter_map(|run| Some(run.scan(&keys::everything(), false)? as _)),
            );
        }
        let mut writer = RunWriter::new(&self.context, limit, self.runs.is_empty());
        writer.add_all(&mut MergingCursor::new(sources))?;
        extents::push_newest(&mut self.runs, writer.finish(&keys::everything())?);
        self.flushed = self.last_commit;
        Ok(old)
    }

    /// Makes the runs the folder's contents in place of `old`, after [`Self::flush_logs`].
    pub fn commit(mut self, old: &[Run]) -> Result<()> {
        let folder = &self.context.folder;
        let next_log = folder.numbered(self.flushed + 1, LOG);
        // If it is there, it has a torn frame at most.
        let is_new = !next_log.exists();
        if is_new {
            File::create(&next_log).map_err(cannot("create", &next_log))?;
        }
        self.runs.retain(|run| !run.extents.is_empty());
        let written = manifest::write(&self.context, self.flushed, &self.runs, old);
        if written.is_err() && is_new && !self.is_committed() {
            let _ = folder::remove(&next_log);
        }
        written
    }

    fn is_committed(&self) -> bool {
        let folder = &self.context.folder;
        let text = ManifestText::read(&folder.manifest());
        let manifest = text.and_then(|text| text.parse::<Manifest>(folder));
        manifest.is_ok_and(|manifest| manifest.flushed == self.flushed)
    }

    pub fn memtable(&self, log: Log, capacity: usize) -> Result<Memtable> {
        let memtable = Memtable::new(log.first_commit, capacity, &log.batches, self.context.salt)?;
        log.batches
            .into_iter()
            .for_each(|batch| memtable.apply(&batch));
        Ok(memtable)
    }

    /// Deletes the tables and logs that the manifest does not need.
    pub fn delete_leftovers(&self) -> Result<()> {
        let folder = &self.context.folder;
        for id in self.unlisted_tables()? {
            folder::remove(&folder.numbered(id, TABLE))?;
        }
        let mut flushed = folder
            .list(LOG)?
            .into_iter()
            .filter(|&log| log <= self.flushed);
        flushed.try_for_each(|first| folder::remove(&folder.numbered(first, LOG)))
    }

    pub fn unlisted_tables(&self) -> Result<Vec<u64>> {
        let listed =
            Vec::from_iter(extents::extents(&self.runs).map(|extent| extent.table.meta.id));
        let mut ids = self.context.folder.list(TABLE)?;
        ids.retain(|id| !listed.contains(id));
        Ok(ids)
    }
}

fn open_runs(
    listed: Vec<Vec<ListedExtent>>,
    open: impl Fn(TableMeta) -> Result<SsTable>,
    damage: &mut Vec<Damage>,
) -> Result<Vec<Run>> {
    let (mut runs, mut tables) = (Vec::new(), HashMap::new());
    for run in listed.into_iter().rev() {
        let mut extents = Vec::new();
        for ListedExtent {
            table: meta,
            keys,
            is_cut,
            last_commit,
        } in run
        {
            let table = tables
                .entry(meta.id)
                .or_insert_with(|| open(meta).map(Arc::new));
            match table.clone() {
                Ok(table) => extents.push(Extent {
                    last_commit,
                    ..Extent::new(table, keys, is_cut)
                }),
                Err(error) => {
                    let loss = if runs.is_empty() {
                        Loss::Keys
                    } else {
                        Loss::Changes
                    };
                    damage.push(Damage::from_error(error, loss(keys))?);
                }
            }
        }
        extents::push_newest(&mut runs, extents);
    }
    for error in tables
        .values()
        .flatten()
        .filter_map(|table| table.check_length().err())
    {
        damage.push(Damage::from_error(error, Loss::Nothing)?);
    }
    Ok(runs)
}
