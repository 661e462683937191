//! What a folder holds, as read without changing it. Opening, verifying and repairing start here.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::sync::Arc;

use super::format_1;
use super::listing::{ListedExtent, Listing};
use crate::Result;
use crate::lsm::encoding::keys;
use crate::lsm::encoding::merge::{Cursor, MergingCursor};
use crate::lsm::files::damage::{Damage, Loss};
use crate::lsm::files::folder::{self, Folder, LOG, TABLE, cannot};
use crate::lsm::log::mark::Mark;
use crate::lsm::log::replay::{Log, Replay, Transcode};
use crate::lsm::memtable::Memtable;
use crate::lsm::run::extents::{self, Extent, Run, Runs};
use crate::lsm::run::manifest::{self, Manifest, ManifestText};
use crate::lsm::run::writer::{RunWriter, TableLimit};
use crate::lsm::table::{SsTable, TableContext, TableMeta};
use crate::lsm::version::Version;

pub struct ScannedFolder {
    pub format: u32,
    pub context: Arc<TableContext>,
    /// Newest first.
    pub runs: Vec<Run>,
    /// The last commit that the runs hold.
    pub flushed: u64,
    /// Oldest first.
    pub logs: Vec<Log>,
    /// The last commit that is known to have been made.
    pub last_commit: u64,
    /// What stands in the way of opening the folder. The tables' blocks have not been read.
    pub damage: Vec<Damage>,
}

impl ScannedFolder {
    /// Opens the tables that a manifest lists, and reads the logs. With `mend`, damaged frames are
    /// mended in memory where that is possible.
    pub fn read(folder: &Arc<Folder>, text: &ManifestText, mend: bool) -> Result<Self> {
        // Only format 1 needs readers of its own.
        let is_current = text.format > 1;
        let Listing {
            salt,
            flushed,
            runs,
        } = if is_current {
            Listing::parse(folder, text)?
        } else {
            format_1::listing(folder, text)?
        };

        // New ids come after every file and every listed table, as a crash may leave either alone.
        let listed_ids = runs.iter().flatten().map(|extent| extent.table.id);
        let last_id = listed_ids.chain(folder.list(TABLE)?).max().unwrap_or(0);
        let context = Arc::new(TableContext::new(folder, salt, last_id + 1));

        let mut damage = Vec::new();
        let marked = match Mark::read(folder, salt) {
            Ok(commit) => commit,
            Err(error) => {
                damage.push(Damage::from_error(error, Loss::Nothing)?);
                0
            }
        };

        let open_table = |meta| {
            if is_current {
                SsTable::open(&context, meta)
            } else {
                format_1::open_table(&context, text, meta)
            }
        };
        let runs = open_runs(runs, open_table, &mut damage)?;

        let transcode: Option<Transcode> = if is_current {
            None
        } else {
            Some(format_1::transcode_log)
        };
        let replay = Replay {
            folder,
            salt,
            transcode,
            mend,
            damage: &mut damage,
        };
        let logs = replay.read(flushed, marked)?;
        let last_commit = logs.last().expect("there is a log").last_commit;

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

    /// Writes the logs as a new run, or `with_runs` the logs and all runs as one. Returns the old
    /// runs. What the folder holds does not change until [`Self::commit`].
    pub fn flush_logs(&mut self, limit: TableLimit, with_runs: bool) -> Result<Vec<Run>> {
        // Newest first.
        let mut sources: Vec<Box<dyn Cursor>> = Vec::new();
        while let Some(log) = self.logs.pop() {
            let memtable = Arc::new(self.memtable(log, 0)?);
            sources.push(memtable.scan_whole(&keys::everything()));
        }
        let old = self.runs.clone();
        if with_runs {
            for run in self.runs.drain(..) {
                if let Some(cursor) = run.scan(&keys::everything(), false) {
                    sources.push(cursor);
                }
            }
        }

        let mut writer = RunWriter::new(&self.context, limit, self.runs.is_empty());
        writer.add_all(&mut MergingCursor::new(sources))?;
        extents::push_newest(&mut self.runs, writer.finish(&keys::everything())?);
        self.flushed = self.last_commit;
        Ok(old)
    }

    /// Writes a manifest that lists the runs in place of `old`, after [`Self::flush_logs`].
    pub fn commit(mut self, old: &[Run]) -> Result<()> {
        assert_eq!(
            self.flushed, self.last_commit,
            "the logs are flushed before a manifest drops them"
        );
        let folder = &self.context.folder;
        let next_log = folder.numbered(self.flushed + 1, LOG);
        // If the next log is there already, it has a torn frame at most.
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

    /// Whether the new manifest has taken the old one's place, which a failed write may have done.
    fn is_committed(&self) -> bool {
        let folder = &self.context.folder;
        let Ok(text) = ManifestText::read(&folder.manifest()) else {
            return false;
        };
        text.parse::<Manifest>(folder)
            .is_ok_and(|manifest| manifest.flushed == self.flushed)
    }

    /// All that the folder holds. The last log gets a memtable of at least `capacity` bytes.
    pub fn into_version(mut self, capacity: usize) -> Result<Version> {
        let last_log = self.logs.pop().expect("there is a log");
        let mut sealed = Vec::new();
        while let Some(log) = self.logs.pop() {
            sealed.push(Arc::new(self.memtable(log, 0)?));
        }
        Ok(Version {
            active: Arc::new(self.memtable(last_log, capacity)?),
            sealed,
            runs: Runs::new(self.runs),
        })
    }

    /// A memtable with a log's commits, and a capacity of at least `capacity` bytes.
    fn memtable(&self, log: Log, capacity: usize) -> Result<Memtable> {
        let memtable = Memtable::new(log.first_commit, capacity, &log.batches, self.context.salt)?;
        for batch in log.batches {
            memtable.apply(&batch);
        }
        Ok(memtable)
    }

    /// Deletes the tables and logs that the manifest does not need.
    pub fn delete_leftovers(&self) -> Result<()> {
        let folder = &self.context.folder;
        for id in self.unlisted_tables()? {
            folder::remove(&folder.numbered(id, TABLE))?;
        }
        for first_commit in folder.list(LOG)? {
            if first_commit <= self.flushed {
                folder::remove(&folder.numbered(first_commit, LOG))?;
            }
        }
        Ok(())
    }

    /// The ids of the table files that no run uses.
    pub fn unlisted_tables(&self) -> Result<Vec<u64>> {
        let extents = extents::extents(&self.runs);
        let listed: HashSet<u64> = extents.map(|extent| extent.table.meta.id).collect();
        let mut ids = self.context.folder.list(TABLE)?;
        ids.retain(|id| !listed.contains(id));
        Ok(ids)
    }
}

/// Opens each listed table once. An extent whose table is damaged or missing is left out, and noted
/// in `damage`.
fn open_runs(
    listed_runs: Vec<Vec<ListedExtent>>,
    open_table: impl Fn(TableMeta) -> Result<SsTable>,
    damage: &mut Vec<Damage>,
) -> Result<Vec<Run>> {
    let mut runs = Vec::new();
    let mut tables = HashMap::new();
    for listed_run in listed_runs.into_iter().rev() {
        let is_oldest = runs.is_empty();
        let mut extents = Vec::new();
        for listed in listed_run {
            let opened = tables
                .entry(listed.table.id)
                .or_insert_with(|| open_table(listed.table).map(Arc::new));
            match opened.clone() {
                Ok(table) => extents.push(Extent {
                    last_commit: listed.last_commit,
                    ..Extent::new(table, listed.keys, listed.is_cut)
                }),
                Err(error) => {
                    // Where an older run lies below the lost extent, its entries show again.
                    let loss = if is_oldest {
                        Loss::Keys(listed.keys)
                    } else {
                        Loss::Changes(listed.keys)
                    };
                    damage.push(Damage::from_error(error, loss)?);
                }
            }
        }
        extents::push_newest(&mut runs, extents);
    }

    for table in tables.values().flatten() {
        if let Err(error) = table.check_length() {
            damage.push(Damage::from_error(error, Loss::Nothing)?);
        }
    }
    Ok(runs)
}
