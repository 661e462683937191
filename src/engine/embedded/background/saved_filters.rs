//! Saved filters, which spare a restart its scan.
//!
//! A stale one would give a false "no". So the store holds a random nonce that ties the files to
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
use crate::engine::embedded::write::writer::{Grouping, Writer};
use crate::filter::Rebuild;
use crate::lsm::{SyncPacer, WriteBatch};
use crate::model::sizing::FilterKind;
use crate::{Error, Result};

/// A checkpoint is due once a restart would have to scan this many times its size.
const SCANNED_PER_SAVED_BYTE: u64 = 3;
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(300);

/// A saved filter whose header is sound. Its filter already takes the set's inserts.
pub struct Loading {
    pub set: Arc<SetState>,
    pub rebuild: Rebuild,
    pub body: SavedBody,
    /// Whether it must be given the rows that were written since.
    pub is_bloom: bool,
}

/// The rest of a file, opened at its first read: thousands may be waiting their turn.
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

/// Deletes the files that firstseen may have written, but for those of `kept`. One that stays does
/// no harm.
fn delete_others(dir: &Path, kept: &[Arc<SetState>]) {
    let kept = HashSet::<SetId>::from_iter(kept.iter().map(|set| set.id));
    for file in fs::read_dir(dir).into_iter().flatten().flatten() {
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

/// Also returns the last commit that they cover. Must run before the first commit.
pub fn begin_loading(engine: &EngineState, dir: &Path) -> Result<(Vec<Loading>, u64)> {
    let record = engine.store.snapshot().get(SAVED_FILTERS)?;
    // That of format 1 is shorter.
    let Some((&[nonce, commit], [])) = record.as_deref().map(|it| it.as_chunks()) else {
        return Ok(Default::default());
    };
    let [nonce, commit] = [nonce, commit].map(u64::from_le_bytes);
    // At a clean stop, the record is the last commit.
    let is_current = engine.store.last_commit() == commit + 1;
    let begin = |set: Arc<SetState>| {
        let is_bloom = set.settings.read().filter_spec().kind == FilterKind::Bloom;
        if !is_bloom && !is_current {
            return None;
        }
        let path = path(dir, &set);
        let mut file = BufReader::new(File::open(&path).ok()?);
        let rebuild = set.filter.begin_load(nonce, &mut file);
        let rebuild = rebuild.inspect_err(|e| tracing::warn!("not using {}: {e}", path.display()));
        let (start, file) = (file.stream_position().ok()?, None);
        Some(Loading {
            rebuild: rebuild.ok()?,
            set,
            body: SavedBody { path, start, file },
            is_bloom,
        })
    };
    Ok((
        engine.all_sets().into_iter().filter_map(begin).collect(),
        commit,
    ))
}

/// Must run after the last commit.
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
    if engine
        .store
        .check_free_disk(engine.budget.used() as usize)
        .is_err()
    {
        delete_others(dir, &[]);
    }
    save(
        dir,
        &sets,
        engine.store.last_commit(),
        &|| Ok(()),
        |record| {
            let mut batch = WriteBatch::default();
            batch.put(SAVED_FILTERS, &record);
            engine.store.commit(&batch)
        },
    )
}

/// Keeps the large Bloom filters on the disk, and no others.
pub struct Checkpoints {
    dir: PathBuf,
    /// The sets whose files are there, and the last commit that those cover.
    saved: Vec<Arc<SetState>>,
    commit: u64,
    next_try: Instant,
}

impl Checkpoints {
    pub fn new(dir: PathBuf) -> Self {
        let (saved, commit, next_try) = (Vec::new(), 0, Instant::now());
        Self {
            dir,
            saved,
            commit,
            next_try,
        }
    }

    /// Takes over the files that were loaded, which cover `commit`.
    pub fn adopt(&mut self, engine: &EngineState, loaded: Vec<Arc<SetState>>, commit: u64) {
        (self.saved, self.commit) = (loaded, commit);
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
        let bytes: u64 = sets
            .iter()
            .filter_map(|set| checkpoint_bytes(engine, set))
            .sum();
        // The files give way before the largest claim would be refused.
        let margin = 2 * engine
            .options
            .requests
            .largest
            .min(engine.options.requests.in_flight);
        let has_free_disk = |bytes: u64| {
            engine
                .store
                .check_free_disk(margin + bytes as usize)
                .is_ok()
        };
        let before = self.saved.len();
        self.saved
            .retain(|set| checkpoint_bytes(engine, set).is_some() && has_free_disk(0));
        if self.saved.len() < before {
            delete_others(&self.dir, &self.saved);
        }
        if sets.is_empty() || Instant::now() < self.next_try || !has_free_disk(4 * bytes) {
            return Ok(());
        }
        let is_whole = self.saved.len() == sets.len();
        let scanned = engine
            .store
            .bytes_after(if is_whole { self.commit } else { 0 });
        if scanned < (SCANNED_PER_SAVED_BYTE * bytes).max(16 * engine.options.write_buffer) {
            return Ok(());
        }
        // Between commits, so that the filters have every row up to this one.
        let commit =
            writer.submit_and_block(Grouping::Alone, |txn| Ok(txn.engine.store.last_commit()))?;
        let saved = save(&self.dir, &sets, commit, check_running, |record| {
            writer.submit_and_block(Grouping::Alone, move |txn| {
                txn.batch.put(SAVED_FILTERS, &record);
                Ok(())
            })
        });
        saved.inspect_err(|_| self.next_try = Instant::now() + PAUSE_AFTER_FAILURE)?;
        (self.saved, self.commit) = (sets, commit);
        Ok(())
    }
}

/// Whether a scan of it would take longer than some tens of flushes.
fn is_large(engine: &EngineState, set: &SetState) -> bool {
    set.check_exists().is_ok() && set.counts().rows >= engine.options.write_buffer / 2
}

/// The size of a set's filter, if that belongs in a checkpoint.
fn checkpoint_bytes(engine: &EngineState, set: &SetState) -> Option<u64> {
    is_large(engine, set).then(|| set.filter.bloom_bytes())?
}

/// The files saved before stay usable until the new record is committed.
fn save(
    dir: &Path,
    sets: &[Arc<SetState>],
    commit: u64,
    check_running: &dyn Fn() -> Result<()>,
    commit_record: impl FnOnce(Vec<u8>) -> Result<()>,
) -> Result<()> {
    let nonce = crate::util::random()?;
    let stage = |set: &Arc<SetState>| {
        let file = File::create(staged_path(dir, set))?;
        let mut file = BufWriter::new(StagedFile {
            file,
            pacer: SyncPacer::default(),
            check_running,
        });
        set.filter.save(nonce, &mut file)?;
        file.flush()
    };
    let publish = |set: &Arc<SetState>| fs::rename(staged_path(dir, set), path(dir, set));
    let saved = (fs::create_dir_all(dir).and_then(|()| sets.iter().try_for_each(stage)))
        .map_err(cannot_save(dir))
        .and_then(|()| commit_record([nonce, commit].map(u64::to_le_bytes).concat()))
        .and_then(|()| sets.iter().try_for_each(publish).map_err(cannot_save(dir)));
    delete_others(dir, sets);
    saved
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
