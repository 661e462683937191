//! Fills an empty data folder from a backup's records. A marker file, written first and deleted
//! last, keeps a folder that is only partly filled from being served.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;

use super::files::{cannot_write, sync_folder_of};
use crate::engine::embedded::keys::catalog;
use crate::engine::embedded::schema::{self, LAST_TIME};
use crate::engine::embedded::state::{EngineState, SetState};
use crate::engine::embedded::work::leases;
use crate::engine::embedded::write::txn::{RowKey, Txn};
use crate::engine::{EngineOptions, Restorer};
use crate::filter::LiveFilter;
use crate::lsm::{Folder, LsmTree};
use crate::model::Record;
use crate::util::blocking;
use crate::{Error, Result};

pub fn check_not_restoring(folder: &Folder) -> Result<()> {
    if !folder.is_restoring() {
        return Ok(());
    }
    Err(Error::Conflict(format!(
        "a restore into {} did not finish: run `firstseen restore` again, or choose another folder",
        folder.path().display()
    )))
}

/// Refuses a folder with anything in it, unless that is what an unfinished restore left.
pub fn restore_into(dir: &Path, options: EngineOptions) -> Result<Box<dyn Restorer>> {
    let folder = Folder::lock(dir)?;
    if !folder.is_restoring() {
        folder.check_no_clash()?;
        if folder.has_store()? {
            return Err(Error::Conflict(format!(
                "{} already holds firstseen data: restore into an empty folder",
                dir.display()
            )));
        }
    }
    folder.check_no_strangers()?;
    folder.delete_store()?;
    let marker = folder.restore_marker();
    create_marker(&marker).map_err(cannot_write(&marker))?;

    let options = EngineOptions {
        cache_memory: 0,
        ..options
    };
    let store = LsmTree::open(folder, options.lsm())?;
    let engine = Arc::new(EngineState::open(Box::new(store), options)?);
    Ok(Box::new(FolderRestorer {
        engine,
        marker,
        set: None,
    }))
}

fn create_marker(marker: &Path) -> io::Result<()> {
    File::create(marker)?;
    sync_folder_of(marker)
}

fn remove_marker(marker: &Path) -> io::Result<()> {
    fs::remove_file(marker)?;
    sync_folder_of(marker)
}

struct FolderRestorer {
    engine: Arc<EngineState>,
    marker: PathBuf,
    /// The set that records now belong to.
    set: Option<Arc<SetState>>,
}

#[async_trait]
impl Restorer for FolderRestorer {
    async fn write(&mut self, records: Vec<Record>) -> Result<()> {
        let engine = self.engine.clone();
        let set = self.set.take();
        self.set = blocking(move || write(&engine, set, records)).await?;
        Ok(())
    }

    async fn finish(self: Box<Self>) -> Result<()> {
        blocking(move || remove_marker(&self.marker).map_err(cannot_write(&self.marker))).await
    }
}

impl Drop for FolderRestorer {
    fn drop(&mut self) {
        self.engine.store.close();
    }
}

/// Commits records that belong to `set` until one starts another set. Returns the last set.
fn write(
    engine: &EngineState,
    mut set: Option<Arc<SetState>>,
    records: Vec<Record>,
) -> Result<Option<Arc<SetState>>> {
    let mut txn = Txn::begin(engine);
    for record in records {
        let no_set = || Error::Invalid("the backup has a record before its first set".into());
        let current = set.as_ref().ok_or_else(no_set);
        match record {
            Record::Set(settings) => {
                txn.commit()?;
                txn = Txn::begin(engine);
                let filter = LiveFilter::incomplete(
                    settings.filter_spec(),
                    settings.rules.seed,
                    &engine.budget,
                );
                set = Some(catalog::create(&mut txn, settings, filter)?);
            }
            Record::Lease(id, ttl) => leases::open(&mut txn, current?, id, ttl),
            Record::Receipt(lease, retry_id, keys) => {
                let key = schema::receipt_key(current?.id, lease, retry_id.0.get());
                txn.batch.put(&key, &schema::encode_receipt(&keys));
            }
            Record::Key(key, mut row, unfinished) => {
                row.expires_at = row.expires_at.map(|time| time.min(LAST_TIME));
                let at = RowKey::new(current?, &key);
                txn.write_row(at, None, Some((row, unfinished.as_ref())));
            }
        }
    }
    txn.commit()?;
    Ok(set)
}
