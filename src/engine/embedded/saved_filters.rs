//! Saved filters, which spare a restart its scan.
//!
//! A stale one would give a false "no", so they are written only at a clean stop, under a random
//! nonce that the store holds until its next commit. In any doubt the filter is rebuilt instead.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::schema::{self, SAVED_FILTERS_NONCE};
use super::state::{Core, SetState};
use crate::Result;
use crate::filter::Rebuild;
use crate::lsm::WriteBatch;

/// A saved filter whose header is sound. Its filter already takes the set's inserts.
pub struct Loading {
    pub set: Arc<SetState>,
    pub rebuild: Rebuild,
    pub body: Body,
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

fn is_saved_filter(path: &Path) -> bool {
    let id = (path.file_name()).and_then(|name| name.to_str()?.strip_suffix(".filter"));
    id.is_some_and(|id| id.parse::<u64>().is_ok())
}

/// Must run before the first commit.
pub fn begin_loading(core: &Core, dir: &Path) -> Result<Vec<Loading>> {
    let Some(nonce) = schema::read_number(&*core.store.snapshot(), SAVED_FILTERS_NONCE)? else {
        return Ok(Vec::new());
    };
    let begin = |set: Arc<SetState>| {
        let path = path(dir, &set);
        let mut file = BufReader::new(File::open(&path).ok()?);
        let rebuild = set.filter.begin_load(nonce, &mut file);
        let rebuild = rebuild.inspect_err(|e| tracing::warn!("not using {}: {e}", path.display()));
        let (start, file) = (file.stream_position().ok()?, None);
        Some(Loading {
            rebuild: rebuild.ok()?,
            set,
            body: Body { path, start, file },
        })
    };
    Ok(core.all_sets().into_iter().filter_map(begin).collect())
}

pub fn delete_all(dir: &Path) -> io::Result<()> {
    for old in fs::read_dir(dir)? {
        let old = old?.path();
        if is_saved_filter(&old) {
            fs::remove_file(old)?;
        }
    }
    Ok(())
}

/// Must run after the last commit.
pub fn save(core: &Core, dir: &Path) -> io::Result<()> {
    let nonce = crate::util::random().map_err(io::Error::other)?;
    fs::create_dir_all(dir)?;
    delete_all(dir)?;
    let sets = core.all_sets();
    for set in sets
        .iter()
        .filter(|set| set.filter.is_worth_saving(set.counts().rows))
    {
        // Not synced: its checksum catches whatever a power cut leaves of it.
        let mut file = BufWriter::new(File::create(path(dir, set))?);
        let saved = set.filter.save(nonce, &mut file).and_then(|_| file.flush());
        saved.inspect_err(|_| drop(fs::remove_file(path(dir, set))))?;
    }
    let mut batch = WriteBatch::default();
    batch.put(SAVED_FILTERS_NONCE, &nonce.to_le_bytes());
    core.store.commit(&batch).map_err(io::Error::other)
}
