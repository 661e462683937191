//! The manifest: the folder's format version, and which parts of which tables hold its commits.
//! Replacing it is the one atomic step of a flush or a merge.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::Write;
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
pub const FORMAT: u32 = 2;

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    /// Random. It seeds every hash and checksum, so that no key can pass for a frame and no other
    /// folder's file for one of ours.
    pub salt: u64,
    /// The runs hold every commit up to this one, and the logs hold the rest.
    pub flushed: u64,
    /// Newest first.
    pub runs: Vec<Vec<ExtentMeta>>,
}

#[derive(Serialize, Deserialize)]
pub struct ExtentMeta {
    pub table: TableMeta,
    /// Each is how much it shares with the run's previous bound, and the rest in base64.
    start: (usize, String),
    end: (usize, String),
    pub cut: bool,
    pub last_commit: u64,
}

fn describe(run: &Run, flushed: u64) -> Vec<ExtentMeta> {
    let mut previous: &[u8] = &[];
    let mut encode = |bound| {
        let shared = shared_len(std::mem::replace(&mut previous, bound), bound);
        (shared, BASE64.encode(&bound[shared..]))
    };
    let described = run.extents.iter().map(|extent| ExtentMeta {
        table: extent.table.meta,
        start: encode(&extent.keys.start),
        end: encode(&extent.keys.end),
        cut: extent.is_cut,
        // A repair or an upgrade leaves it unknown.
        last_commit: extent.last_commit.min(flushed),
    });
    described.collect()
}

/// The ranges of a run's extents, unless one is malformed.
pub fn ranges(run: &[ExtentMeta]) -> Option<Vec<KeyRange>> {
    let mut bound = Vec::new();
    let mut decode = |(shared, rest): &(usize, String)| {
        bound.truncate(*shared);
        BASE64
            .decode_vec(rest, &mut bound)
            .ok()
            .map(|()| bound.clone())
    };
    run.iter()
        .map(|extent| Some(decode(&extent.start)?..decode(&extent.end)?))
        .collect()
}

/// At least the length of a manifest that lists `runs`.
pub fn length(runs: &[Run]) -> u64 {
    let extents = runs.iter().flat_map(|run| describe(run, 0));
    extents
        .map(|it| (230 + it.start.1.len() + it.end.1.len()) as u64)
        .sum()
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
        let stated = lines
            .next()
            .and_then(|line| line.strip_prefix(HEADER)?.parse().ok());
        let json = lines.next().unwrap_or_default();
        let checksum = lines.next();
        // The checksum covers the version too, so a damaged one does not pass for a newer one.
        let format = (1..=FORMAT).find(|&format| encode(format, json).lines().last() == checksum);
        match (format, stated.filter(|&stated: &u32| stated > FORMAT)) {
            (Some(format), _) if encode(format, json).as_bytes() == bytes => Ok(Self {
                format,
                json: json.into(),
            }),
            (None, Some(newer)) => Err(Error::Conflict(format!(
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
    let manifest = Manifest {
        salt: context.salt,
        flushed,
        runs: runs.iter().map(|run| describe(run, flushed)).collect(),
    };
    let json = serde_json::to_string(&manifest).expect("a manifest is plain data");
    let (text, folder) = (encode(FORMAT, &json), &context.folder);
    let (path, staged) = (folder.manifest(), folder.manifest().with_extension("new"));
    let written = File::create(&staged).and_then(|mut file| {
        file.write_all(text.as_bytes())?;
        file.sync_all()
    });
    written
        .map_err(cannot("write", &staged))
        .inspect_err(|_| drop(fs::remove_file(&staged)))?;
    folder.sync()?;
    fs::rename(&staged, &path).map_err(cannot("replace", &path))?;
    // Until the folder is synced, a restart may find either manifest.
    extents::extents(runs).for_each(|extent| extent.table.set_listed(true));
    folder.sync()?;
    write_copy(folder, text.as_bytes());
    let listed =
        HashSet::<u64>::from_iter(extents::extents(runs).map(|extent| extent.table.meta.id));
    let unlisted = extents::extents(old).filter(|extent| !listed.contains(&extent.table.meta.id));
    unlisted.for_each(|extent| extent.table.set_listed(false));
    Ok(())
}

/// Brings the copy up to date, as a crash may have left it behind.
pub fn refresh_copy(folder: &Folder) {
    if let Ok(text) = fs::read(folder.manifest())
        && !fs::read(folder.manifest_copy()).is_ok_and(|copy| copy == text)
    {
        write_copy(folder, &text);
    }
}

/// Not synced, and allowed to fail: only a repair reads it, and checks it.
fn write_copy(folder: &Folder, text: &[u8]) {
    let _ = fs::write(folder.manifest_copy(), text);
}

fn encode(format: u32, json: &str) -> String {
    let checksum = xxh3_64_with_seed(json.as_bytes(), u64::from(format) - 1);
    format!("{HEADER}{format}\n{json}\n{checksum:016x}\n")
}
