//! Saved filters, which spare a restart its scan.
//!
//! A stale one would give a false "no". So the store holds a random nonce that ties the files to
//! it, and the number of the commit that they cover. A Bloom filter is brought up to date from the
//! rows written since; another kind is used only if there are none. In any doubt it is rebuilt.
//!
//! A clean stop saves all filters. A *checkpoint* saves the large Bloom filters while they serve.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::schema::{self, SAVED_FILTERS, SetId};
use super::state::{Core, SetState};
use super::writer::{Grouping, Writer};
use crate::filter::Rebuild;
use crate::lsm::{SYNC_BYTES, WriteBatch};
use crate::model::sizing::FilterKind;
use crate::{Error, Result};

/// A checkpoint is due once a restart would have to scan this many times its size.
const SCANNED_PER_SAVED_BYTE: u64 = 3;

/// A saved filter whose header is sound. Its filter already takes the set's inserts.
pub struct Loading {
    pub set: Arc<SetState>,
    pub rebuild: Rebuild,
    pub body: Body,
    /// The last commit that it covers.
    pub commit: u64,
    /// Whether rows may have been written since.
    pub lags: bool,
}

/// The rest of a file, opened at its first read: thousands may be waiting their turn.
pub struct Body {
    path: PathBuf,
    start: u64,
    file: Option<BufReader<File>>,
}

impl Read for Body {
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

/// Deletes the files that firstseen may have written, but for those of `kept`.
fn delete_others(dir: &Path, kept: &[Arc<SetState>]) -> io::Result<()> {
    for file in fs::read_dir(dir)? {
        let file = file?;
        let name = file.file_name().into_string().unwrap_or_default();
        let (id, extension) = name.split_once('.').unwrap_or_default();
        let is_unwanted = |id: SetId| match extension {
            "filter" => !kept.iter().any(|set| set.id == id),
            other => other == "filter.new",
        };
        if id.parse().is_ok_and(is_unwanted) {
            fs::remove_file(file.path())?;
        }
    }
    Ok(())
}

/// Must run before the first commit.
pub fn begin_loading(core: &Core, dir: &Path) -> Result<Vec<Loading>> {
    let record = core.store.snapshot().get(SAVED_FILTERS)?;
    let Some((nonce, commit)) = record.as_ref().and_then(|it| it.split_at_checked(8)) else {
        return Ok(Vec::new());
    };
    // Format 1 has no commit.
    let (Ok(nonce), Ok(commit)) = (schema::decode_number(nonce), schema::decode_number(commit))
    else {
        return Ok(Vec::new());
    };
    // The record itself is a commit.
    let lags = core.store.last_commit() != commit + 1;
    let begin = |set: Arc<SetState>| {
        if lags && set.settings.read().filter_spec().kind != FilterKind::Bloom {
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
            body: Body { path, start, file },
            commit,
            lags,
        })
    };
    Ok(core.all_sets().into_iter().filter_map(begin).collect())
}

/// Must run after the last commit.
pub fn save_all(core: &Core, dir: &Path) -> Result<()> {
    let mut sets = core.all_sets();
    sets.retain(|set| set.filter.is_worth_saving(set.counts().rows));
    // Filters that were still being loaded keep their files.
    if sets.is_empty() {
        return Ok(());
    }
    let commit_record = |record: Vec<u8>| {
        let mut batch = WriteBatch::default();
        batch.put(SAVED_FILTERS, &record);
        core.store.commit(&batch)
    };
    save(dir, &sets, core.store.last_commit(), commit_record)
}

/// Keeps the large Bloom filters on the disk, and no others.
pub struct Checkpoints {
    dir: PathBuf,
    /// The sets whose files are there, and the last commit that those cover.
    saved: Vec<Arc<SetState>>,
    commit: u64,
}

impl Checkpoints {
    pub fn new(dir: PathBuf) -> Self {
        let (saved, commit) = (Vec::new(), 0);
        Self { dir, saved, commit }
    }

    /// Takes over the files that were loaded, which cover `commit`.
    pub fn adopt(&mut self, core: &Core, loaded: Vec<Arc<SetState>>, commit: u64) {
        (self.saved, self.commit) = (loaded, commit);
        self.saved
            .retain(|set| is_large(core, set) && set.filter.bloom_bytes().is_some());
        // The folder may not exist.
        let _ = delete_others(&self.dir, &self.saved);
    }

    /// No filter may be rebuilt meanwhile.
    pub fn save_if_due(&mut self, core: &Core, writer: &Writer) -> Result<()> {
        // The files give way to keys, and so does the next checkpoint.
        let has_room = |bytes: u64| core.store.check_room(bytes as usize).is_ok();
        let before = self.saved.len();
        self.saved.retain(|set| is_large(core, set) && has_room(0));
        if self.saved.len() < before {
            delete_others(&self.dir, &self.saved).map_err(cannot_save(&self.dir))?;
        }
        let mut sets = core.all_sets();
        sets.retain(|set| is_large(core, set) && set.filter.bloom_bytes().is_some());
        let bytes: u64 = sets.iter().filter_map(|set| set.filter.bloom_bytes()).sum();
        let scanned = core.store.bytes_after(self.commit);
        let least = (SCANNED_PER_SAVED_BYTE * bytes).max(16 * core.options.write_buffer);
        if sets.is_empty() || scanned < least || !has_room(8 * bytes) {
            return Ok(());
        }
        // Between commits, so that the filters have every row up to this one.
        let commit =
            writer.run_blocking(Grouping::Alone, |txn| Ok(txn.core.store.last_commit()))?;
        save(&self.dir, &sets, commit, |record| {
            writer.run_blocking(Grouping::Grouped, move |txn| {
                txn.batch.put(SAVED_FILTERS, &record);
                Ok(())
            })
        })?;
        (self.saved, self.commit) = (sets, commit);
        Ok(())
    }
}

/// Whether a scan of it would take longer than some tens of flushes.
fn is_large(core: &Core, set: &SetState) -> bool {
    set.check_exists().is_ok() && set.counts().rows >= core.options.write_buffer / 2
}

/// The files saved before stay usable until the new record is committed.
fn save(
    dir: &Path,
    sets: &[Arc<SetState>],
    commit: u64,
    commit_record: impl FnOnce(Vec<u8>) -> Result<()>,
) -> Result<()> {
    let nonce = crate::util::random()?;
    let stage = |set: &Arc<SetState>| {
        let mut file = BufWriter::new(SyncedInSteps(File::create(staged_path(dir, set))?, 0));
        set.filter.save(nonce, &mut file)?;
        file.flush()
    };
    let publish = |set: &Arc<SetState>| fs::rename(staged_path(dir, set), path(dir, set));
    let saved = (fs::create_dir_all(dir).and_then(|()| sets.iter().try_for_each(stage)))
        .map_err(cannot_save(dir))
        .and_then(|()| commit_record([nonce, commit].map(u64::to_le_bytes).concat()))
        .and_then(|()| sets.iter().try_for_each(publish).map_err(cannot_save(dir)));
    let tidied = delete_others(dir, sets).map_err(cannot_save(dir));
    saved.and(tidied)
}

fn cannot_save(dir: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Error::Unavailable(format!("cannot save filters in {}: {error}", dir.display()))
}

/// A file and its length. A commit's sync never queues behind much of it. A short one is not synced
/// at all: its checksum catches whatever a power cut leaves of it.
struct SyncedInSteps(File, u64);

impl Write for SyncedInSteps {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (written, steps) = (self.0.write(bytes)?, self.1 / SYNC_BYTES);
        self.1 += written as u64;
        if self.1 / SYNC_BYTES > steps {
            self.0.sync_data()?;
        }
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.1 >= SYNC_BYTES {
            self.0.sync_data()?;
        }
        Ok(())
    }
}
