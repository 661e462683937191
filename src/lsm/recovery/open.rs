//! Opens a data folder. Nothing in it changes until all that was read has been found sound.

use std::fs::File;
use std::sync::Arc;

use super::scanned_folder::ScannedFolder;
use super::upgrade::upgrade;
use crate::Result;
use crate::lsm::LsmOptions;
use crate::lsm::files::folder::{Folder, LOG, cannot};
use crate::lsm::log::mark::Mark;
use crate::lsm::log::wal::Wal;
use crate::lsm::run::manifest::{self, FORMAT, ManifestText};
use crate::lsm::state::TreeState;
use crate::lsm::table::TableContext;

/// A store that is ready for its next commit.
pub struct Recovered {
    pub state: TreeState,
    pub wal: Wal,
    pub mark: Mark,
}

/// Opens the store in a folder, after creating or upgrading it if need be.
pub fn recover(folder: Arc<Folder>, options: LsmOptions) -> Result<Recovered> {
    if !folder.has_store()? {
        create(&folder)?;
    }
    let text = ManifestText::read(&folder.manifest())?;
    let scanned = ScannedFolder::read(&folder, &text, false)?;
    if let Some(damage) = scanned.damage.first() {
        return Err(damage.to_error());
    }

    // Make the manifest that was read durable before deleting the files that it does not list.
    folder.sync()?;
    scanned.delete_leftovers()?;
    if scanned.format == 1 {
        upgrade(scanned, &text, options)?;
        return recover(folder, options);
    }
    manifest::refresh_copy(&folder);

    let salt = scanned.context.salt;
    let last_log = scanned.logs.last().expect("there is a log");
    let wal = Wal::open(&folder, last_log.first_commit, last_log.end, salt)?;
    let mut mark = Mark::open(&folder, salt)?;
    mark.advance(scanned.last_commit);

    let context = scanned.context.clone();
    let flushed = scanned.flushed;
    let version = scanned.into_version(options.write_buffer as usize)?;
    let state = TreeState::new(context, version, flushed, options);
    if text.format < FORMAT {
        // The tables and logs of format 2 are read as they are, so a new manifest is the upgrade.
        state.borrow_reserve(0, || state.install(None, |_| {}))?;
    }
    Ok(Recovered { state, wal, mark })
}

/// Creates an empty store. The manifest comes last: until it is there, the folder counts as new.
fn create(folder: &Arc<Folder>) -> Result<()> {
    let context = TableContext::new(folder, crate::util::random()?, 1);
    Mark::create(folder, context.salt, 0)?;
    let wal = folder.numbered(1, LOG);
    File::create(&wal).map_err(cannot("create", &wal))?;
    manifest::write(&context, 0, &[], &[])
}
