//! The manifest: the folder's format version, and which parts of which tables hold its commits.
//! Replacing it is the one atomic step of a flush or a merge.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD as BASE64;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::extents::{self, Run};
use crate::lsm::encoding::block::shared_len;
use crate::lsm::encoding::keys::KeyRange;
use crate::lsm::files::folder::{Folder, cannot, cannot_read, damaged};
use crate::lsm::table::{TableContext, TableMeta};
use crate::{Error, Result};

pub const HEADER: &str = "firstseen data format ";
pub const FORMAT: u32 = 3;

/// Enough for the JSON of one extent, without the text of its two bounds.
const EXTENT_JSON_BYTES: usize = 330;

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    /// A random number that seeds every hash and checksum, so that no key can pass for a frame,
    /// and no other folder's file for one of ours.
    pub salt: u64,
    /// The runs hold every commit up to this one, and the logs hold the rest.
    pub flushed: u64,
    /// Newest first.
    pub runs: Vec<Vec<ExtentMeta>>,
}

#[derive(Serialize, Deserialize)]
pub struct ExtentMeta {
    pub table: TableMeta,
    start: Bound,
    end: Bound,
    pub cut: bool,
    pub last_commit: u64,
}

/// How many bytes a bound shares with the run's previous bound, and the rest in base64. It is a
/// tuple because the file has it as a JSON array.
type Bound = (usize, String);

fn describe(run: &Run, flushed: u64) -> Vec<ExtentMeta> {
    let mut previous: &[u8] = &[];
    let mut encode = |bound| {
        let shared = shared_len(previous, bound);
        previous = bound;
        (shared, BASE64.encode(&bound[shared..]))
    };
    let described = run.extents.iter().map(|extent| ExtentMeta {
        table: extent.table.meta,
        start: encode(&extent.keys.start),
        end: encode(&extent.keys.end),
        cut: extent.is_cut,
        // An extent that a repair or an upgrade wrote has `u64::MAX`, for unknown.
        last_commit: extent.last_commit.min(flushed),
    });
    described.collect()
}

/// The ranges of a run's extents, unless a bound is malformed or the bounds are out of order.
pub fn ranges(run: &[ExtentMeta]) -> Option<Vec<KeyRange>> {
    let mut bound = Vec::new();
    let mut decode = |(shared, rest): &Bound| {
        bound.truncate(*shared);
        BASE64.decode_vec(rest, &mut bound).ok()?;
        Some(bound.clone())
    };
    let mut ranges = Vec::new();
    for extent in run {
        ranges.push(decode(&extent.start)?..decode(&extent.end)?);
    }
    // The store asserts this order from here on, so a file that lacks it must stop here.
    if !extents::are_ordered(&ranges) {
        return None;
    }
    Some(ranges)
}

/// At least the length of a manifest that lists `runs`.
pub fn length(runs: &[Run]) -> u64 {
    let mut bytes = 0;
    for extent in runs.iter().flat_map(|run| describe(run, 0)) {
        let (_, start) = extent.start;
        let (_, end) = extent.end;
        bytes += (EXTENT_JSON_BYTES + start.len() + end.len()) as u64;
    }
    bytes
}

/// A manifest of any released format, whose checksum matches.
pub struct ManifestText {
    /// The version of the files and of what the engine keeps in them.
    pub format: u32,
    json: String,
}

impl ManifestText {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = fs::read(path).map_err(cannot_read(path))?;
        let text = String::from_utf8_lossy(&bytes);
        let mut lines = text.lines();
        let stated: Option<u32> = lines
            .next()
            .and_then(|line| line.strip_prefix(HEADER)?.parse().ok());
        let json = lines.next().unwrap_or_default();
        let checksum = lines.next();

        // The checksum covers the version too, so a damaged one does not pass for a newer one.
        let format = (1..=FORMAT).find(|&format| encode(format, json).lines().last() == checksum);
        match (format, stated) {
            (Some(format), _) if encode(format, json).as_bytes() == bytes => Ok(Self {
                format,
                json: json.into(),
            }),
            (None, Some(newer)) if newer > FORMAT => Err(Error::Conflict(format!(
                "{} says data format {newer}, which is newer than this firstseen's format {FORMAT}: \
                 upgrade firstseen, or run `firstseen restore` with a backup into an empty folder",
                path.display()
            ))),
            _ => Err(damaged(path, "its checksum does not match")),
        }
    }

    pub fn parse<T: DeserializeOwned>(&self, folder: &Folder) -> Result<T> {
        serde_json::from_str(&self.json).map_err(|error| damaged(&folder.manifest(), error))
    }
}

/// Makes `runs` the folder's contents in place of `old`. Tables that are no longer listed are
/// deleted with their last reader.
pub fn write(context: &TableContext, flushed: u64, runs: &[Run], old: &[Run]) -> Result<()> {
    for run in runs {
        run.assert_ordered();
    }
    let manifest = Manifest {
        salt: context.salt,
        flushed,
        runs: runs.iter().map(|run| describe(run, flushed)).collect(),
    };
    let json = serde_json::to_string(&manifest).expect("a manifest is plain data");
    let text = encode(FORMAT, &json);

    let folder = &context.folder;
    let path = folder.manifest();
    let staged = path.with_extension("new");
    // A power cut during the rename may have left both names on the present manifest.
    let _ = fs::remove_file(&staged);
    if let Err(error) = write_synced(&staged, &text) {
        let _ = fs::remove_file(&staged);
        return Err(cannot("write", &staged)(error));
    }
    folder.sync()?;
    fs::rename(&staged, &path).map_err(cannot("replace", &path))?;

    // Until the folder is synced, a restart may find either manifest, so the tables of both stay.
    for extent in extents::extents(runs) {
        extent.table.set_listed(true);
    }
    folder.sync()?;
    write_copy(folder, text.as_bytes());

    let listed: HashSet<u64> = extents::extents(runs).map(|it| it.table.meta.id).collect();
    for extent in extents::extents(old) {
        if !listed.contains(&extent.table.meta.id) {
            extent.table.set_listed(false);
        }
    }
    Ok(())
}

fn write_synced(path: &Path, text: &str) -> io::Result<()> {
    let mut file = File::create(path)?;
    file.write_all(text.as_bytes())?;
    file.sync_all()
}

/// Brings the manifest's copy up to date, as a crash may have left it behind.
pub fn refresh_copy(folder: &Folder) {
    if let Ok(text) = fs::read(folder.manifest())
        && !fs::read(folder.manifest_copy()).is_ok_and(|copy| copy == text)
    {
        write_copy(folder, &text);
    }
}

/// The copy is not synced, and writing it may fail: only a repair reads it, and checks it first.
fn write_copy(folder: &Folder, text: &[u8]) {
    let _ = fs::write(folder.manifest_copy(), text);
}

fn encode(format: u32, json: &str) -> String {
    let checksum = xxh3_64_with_seed(json.as_bytes(), u64::from(format) - 1);
    format!("{HEADER}{format}\n{json}\n{checksum:016x}\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranges_of(bounds: &[[&str; 2]]) -> Option<Vec<KeyRange>> {
        let extent = |[start, end]: &[&str; 2]| ExtentMeta {
            table: TableMeta::default(),
            start: (0, BASE64.encode(start)),
            end: (0, BASE64.encode(end)),
            cut: false,
            last_commit: 0,
        };
        ranges(&bounds.iter().map(extent).collect::<Vec<_>>())
    }

    #[test]
    fn extents_that_would_trip_an_assertion_are_refused_when_read() {
        assert!(ranges_of(&[["", "b"], ["b", "c"], ["x", "y"]]).is_some());
        assert_eq!(ranges_of(&[["a", "c"], ["b", "d"]]), None);
        assert_eq!(ranges_of(&[["x", "y"], ["a", "b"]]), None);
        assert_eq!(ranges_of(&[["b", "a"]]), None);
        assert_eq!(ranges_of(&[["a", "a"]]), None);
    }
}
