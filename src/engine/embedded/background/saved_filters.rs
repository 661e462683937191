//! Saved filters, which spare a restart its scan.
//!
//! A stale filter would give a false "no". So the store holds a random nonce that ties the files to
//! it, and the number of the commit that they cover. A Bloom filter is brought up to date from the
//! rows written since; another kind is used only if there are none. In any doubt it is rebuilt.
//!
//! A clean stop saves all filters. A *checkpoint* saves the large Bloom filters while they serve.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::engine::embedded::schema::{SAVED_FILTERS, SetId};
use crate::engine::embedded::state::{EngineState, SetState};
use crate::engine::embedded::write::room::{Demand, check_room};
use crate::engine::embedded::write::writer::{Grouping, Writer};
use crate::filter::Rebuild;
use crate::lsm::{Purpose, SyncPacer, WriteBatch};
use crate::model::sizing::FilterKind;
use crate::{Error, Result};

/// A checkpoint is due once a restart would have to scan this many times its size.
const SCANNED_PER_SAVED_BYTE: u64 = 3;
/// A checkpoint is not due before a restart would have to scan this many write buffers.
const MIN_SCANNED_BUFFERS: u64 = 16;
/// A checkpoint is written only if the disk has this many times its size free.
const FREE_PER_SAVED_BYTE: u64 = 4;
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(300);

/// The saved filters that a start can use.
#[derive(Default)]
pub struct SavedFilters {
    pub filters: Vec<Loading>,
    /// The last commit that they cover.
    pub commit: u64,
}

/// A saved filter whose header is sound. Its filter already takes the set's inserts.
pub struct Loading {
    pub set: Arc<SetState>,
    pub rebuild: Rebuild,
    pub body: SavedBody,
    /// Whether the filter must be given the rows that were written since.
    pub is_bloom: bool,
}

/// What follows a file's header. The file is opened at the first read, because thousands may be
/// waiting their turn.
pub struct SavedBody {
    path: PathBuf,
    start: u64,
    file: Option<BufReader<File>>,
}

impl Read for SavedBody {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if let Some(file) = &mut self.file {
            return file.read(into);
        }
        let mut file = File::open(&self.path)?;
        file.seek(SeekFrom::Start(self.start))?;
        self.file.insert(BufReader::new(file)).read(into)
    }
}

fn path(dir: &Path, set: &SetState) -> PathBuf {
    dir.join(format!("{}.filter", set.id))
}

fn staged_path(dir: &Path, set: &SetState) -> PathBuf {
    path(dir, set).with_extension("filter.new")
}

/// Deletes the files that firstseen may have written, except those of `kept`. Errors are ignored,
/// since a file that stays does no harm.
fn delete_others(dir: &Path, kept: &[Arc<SetState>]) {
    let kept = HashSet::<SetId>::from_iter(kept.iter().map(|set| set.id));
    let Ok(files) = fs::read_dir(dir) else {
        return;
    };
    for file in files.flatten() {
        let name = file.file_name().into_string().unwrap_or_default();
        let (id, extension) = name.split_once('.').unwrap_or_default();
        let is_unwanted = |id| match extension {
            "filter" => !kept.contains(&id),
            other => other == "filter.new",
        };
        if id.parse().is_ok_and(is_unwanted) {
            let _ = fs::remove_file(file.path());
        }
    }
}

/// Reads the headers of the saved filters. This must run before the first commit.
pub fn begin_loading(engine: &EngineState, dir: &Path) -> Result<SavedFilters> {
    let record = engine.store.snapshot().get(SAVED_FILTERS)?;
    let record = record.unwrap_or_default();
    // The record of format 1 is shorter, and its files are not used.
    let (&[nonce, commit], []) = record.as_chunks() else {
        return Ok(SavedFilters::default());
    };
    let nonce = u64::from_le_bytes(nonce);
    let commit = u64::from_le_bytes(commit);
    // At a clean stop, the record is the last commit.
    let is_current = engine.store.last_commit() == commit + 1;

    let sets = engine.all_sets().into_iter();
    let filters = sets.filter_map(|set| begin_loading_set(dir, set, nonce, is_current));
    Ok(SavedFilters {
        filters: filters.collect(),
        commit,
    })
}

/// Gives `None` if the set has no file that can be used.
fn begin_loading_set(
    dir: &Path,
    set: Arc<SetState>,
    nonce: u64,
    is_current: bool,
) -> Option<Loading> {
    let is_bloom = set.settings.read().filter_spec().kind == FilterKind::Bloom;
    if !is_bloom && !is_current {
        return None;
    }
    let path = path(dir, &set);
    let mut file = BufReader::new(File::open(&path).ok()?);
    let rebuild = match set.filter.begin_load(nonce, &mut file) {
        Ok(rebuild) => rebuild,
        Err(error) => {
            tracing::warn!("not using {}: {error}", path.display());
            return None;
        }
    };
    let body = SavedBody {
        path,
        start: file.stream_position().ok()?,
        file: None,
    };
    Some(Loading {
        set,
        rebuild,
        body,
        is_bloom,
    })
}

/// Saves the filters at a clean stop. This must run after the last commit.
pub fn save_all(engine: &EngineState, dir: &Path) -> Result<()> {
    let mut sets = engine.all_sets();
    // A new nonce would void a checkpoint that was still being loaded.
    let is_loading = |set: &Arc<SetState>| {
        is_large(engine, set) && !set.filter.is_complete() && path(dir, set).exists()
    };
    if sets.iter().any(is_loading) {
        return Ok(());
    }
    sets.retain(|set| set.filter.is_worth_saving(set.counts().rows));
    let bytes = engine.budget.used() as usize;
    if check_room(engine, bytes / 2).is_err() {
        delete_others(dir, &[]);
    }

    let commit_record = |record: Vec<u8>| {
        let mut batch = WriteBatch::default();
        batch.put(SAVED_FILTERS, &record);
        engine.store.commit(&batch)
    };
    let commit = engine.store.last_commit();
    save(dir, &sets, commit, &|| Ok(()), commit_record)
}

/// Keeps the large Bloom filters on the disk, and no others.
pub struct Checkpoints {
    dir: PathBuf,
    /// The sets whose files are there.
    saved: Vec<Arc<SetState>>,
    /// The last commit that the files cover.
    commit: u64,
    next_try: Instant,
}

impl Checkpoints {
    pub fn new(dir: PathBuf) -> Self {
        Self {
            dir,
            saved: Vec::new(),
            commit: 0,
            next_try: Instant::now(),
        }
    }

    /// Takes over the files that were loaded, which cover `commit`.
    pub fn adopt(&mut self, engine: &EngineState, loaded: Vec<Arc<SetState>>, commit: u64) {
        self.saved = loaded;
        self.commit = commit;
        self.saved
            .retain(|set| checkpoint_bytes(engine, set).is_some());
        delete_others(&self.dir, &self.saved);
    }

    /// No filter may be rebuilt meanwhile. An error of `check_running` abandons the work.
    pub fn save_if_due(
        &mut self,
        engine: &EngineState,
        writer: &Writer,
        check_running: &dyn Fn() -> Result<()>,
    ) -> Result<()> {
        let mut sets = engine.all_sets();
        sets.retain(|set| checkpoint_bytes(engine, set).is_some());
        self.delete_unwanted(engine);
        if !self.is_due(engine, &sets) {
            return Ok(());
        }

        // Between commits, so that the filters have every row up to this one.
        let commit = writer.submit_and_block(Grouping::Alone, Demand::Nothing, |txn| {
            Ok(txn.engine.store.last_commit())
        })?;
        let commit_record = |record: Vec<u8>| {
            writer.submit_and_block(Grouping::Alone, Demand::Room(Purpose::Add, 0), move |txn| {
                txn.batch.put(SAVED_FILTERS, &record);
                Ok(())
            })
        };
        if let Err(error) = save(&self.dir, &sets, commit, check_running, commit_record) {
            self.next_try = Instant::now() + PAUSE_AFTER_FAILURE;
            return Err(error);
        }
        self.saved = sets;
        self.commit = commit;
        Ok(())
    }

    /// Deletes the files of sets that no longer belong in a checkpoint, and all files if the disk
    /// is nearly full.
    fn delete_unwanted(&mut self, engine: &EngineState) {
        let before = self.saved.len();
        self.saved
            .retain(|set| checkpoint_bytes(engine, set).is_some() && has_free_disk(engine, 0));
        if self.saved.len() < before {
            delete_others(&self.dir, &self.saved);
        }
    }

    /// Whether a checkpoint of these sets is possible, and would spare a restart enough scanning.
    fn is_due(&self, engine: &EngineState, sets: &[Arc<SetState>]) -> bool {
        if sets.is_empty() || Instant::now() < self.next_try {
            return false;
        }
        let sizes = sets.iter().filter_map(|set| checkpoint_bytes(engine, set));
        let bytes: u64 = sizes.sum();
        if !has_free_disk(engine, FREE_PER_SAVED_BYTE * bytes) {
            return false;
        }

        let has_all = self.saved.len() == sets.len();
        let covered_commit = if has_all { self.commit } else { 0 };
        let scanned = engine.store.bytes_after(covered_commit);
        scanned >= SCANNED_PER_SAVED_BYTE * bytes
            && scanned >= MIN_SCANNED_BUFFERS * engine.options.write_buffer
    }
}

/// Whether the disk could take `bytes` and still the largest claim, to which the files must give
/// way.
fn has_free_disk(engine: &EngineState, bytes: u64) -> bool {
    let requests = &engine.options.requests;
    let largest_claim = requests.largest.min(requests.in_flight);
    // A file takes its length once, and a batch about twice.
    check_room(engine, largest_claim + bytes as usize / 2).is_ok()
}

/// Whether a scan of the set would take longer than some tens of flushes.
fn is_large(engine: &EngineState, set: &SetState) -> bool {
    set.check_exists().is_ok() && set.counts().rows >= engine.options.write_buffer / 2
}

/// The size of a set's filter, if that belongs in a checkpoint.
fn checkpoint_bytes(engine: &EngineState, set: &SetState) -> Option<u64> {
    if !is_large(engine, set) {
        return None;
    }
    set.filter.bloom_bytes()
}

/// Writes the sets' filters under temporary names, commits their record, and then renames them.
/// The files saved before stay usable until the new record is committed.
fn save(
    dir: &Path,
    sets: &[Arc<SetState>],
    commit: u64,
    check_running: &dyn Fn() -> Result<()>,
    commit_record: impl FnOnce(Vec<u8>) -> Result<()>,
) -> Result<()> {
    let nonce = crate::util::random()?;
    let replace_files = || {
        stage_files(dir, sets, nonce, check_running).map_err(cannot_save(dir))?;
        commit_record([nonce, commit].map(u64::to_le_bytes).concat())?;
        for set in sets {
            fs::rename(staged_path(dir, set), path(dir, set)).map_err(cannot_save(dir))?;
        }
        Ok(())
    };
    let saved = replace_files();
    // This also deletes the staged files that a failure left.
    delete_others(dir, sets);
    saved
}

fn stage_files(
    dir: &Path,
    sets: &[Arc<SetState>],
    nonce: u64,
    check_running: &dyn Fn() -> Result<()>,
) -> io::Result<()> {
    fs::create_dir_all(dir)?;
    for set in sets {
        let mut file = BufWriter::new(StagedFile {
            file: File::create(staged_path(dir, set))?,
            pacer: SyncPacer::default(),
            check_running,
        });
        set.filter.save(nonce, &mut file)?;
        file.flush()?;
    }
    Ok(())
}

fn cannot_save(dir: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Error::Unavailable(format!("cannot save filters in {}: {error}", dir.display()))
}

/// A filter's file while it is written. A short one is not synced at all: its checksum catches
/// whatever a power cut leaves of it.
struct StagedFile<'a> {
    file: File,
    pacer: SyncPacer,
    check_running: &'a dyn Fn() -> Result<()>,
}

impl Write for StagedFile<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (self.check_running)().map_err(io::Error::other)?;
        self.pacer.write(&self.file, bytes)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.pacer.has_synced() {
            self.file.sync_data()?;
        }
        Ok(())
    }
}
