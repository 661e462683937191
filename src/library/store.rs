//! The public handle of a data folder that is open in this process.

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::local::LocalBackend;
use super::set::{Session, Set};
use crate::Result;
use crate::engine::EngineOptions;
use crate::engine::embedded::EmbeddedEngine;
use crate::model::SetChange;
use crate::service::{Limits, Service};
use crate::util::blocking;

/// A data folder, open in this process. Clones are cheap.
///
/// It is the folder that `firstseen serve` uses, and one process has it at a time. Every answer is
/// on disk before it is given, so a crash loses nothing.
#[derive(Clone)]
pub struct Store(Arc<Session<LocalBackend>>);

impl Store {
    /// Opens a data folder, or makes one with no sets. The leases of its last user lapse, so their
    /// unfinished keys can be reclaimed at once.
    pub async fn open(dir: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(dir, EngineOptions::default()).await
    }

    /// Like [`open`](Self::open), with other than the default options.
    pub async fn open_with(dir: impl AsRef<Path>, options: EngineOptions) -> Result<Self> {
        let dir = dir.as_ref().to_owned();
        let memory = options.requests;
        let engine = blocking(move || EmbeddedEngine::open(&dir, options)).await?;
        // No holder of an earlier lease can reach the folder while this process has it.
        engine.lapse_leases();

        // The program's own calls wait their turn instead of being refused.
        let limits = Limits {
            max_key_bytes: Limits::MAX_KEY_BYTES,
            max_payload_bytes: Limits::MAX_PAYLOAD_BYTES,
            max_keys: Limits::MAX_KEYS,
            overload_timeout: Duration::MAX,
        };
        let service = Service::new(Arc::new(engine), limits, memory);
        Ok(Self(Session::new(LocalBackend::new(service))))
    }

    /// A set that exists. Any other name is [`Error::UnknownSet`](crate::Error::UnknownSet).
    pub async fn set(&self, name: &str) -> Result<Set> {
        self.0.set(name).await
    }

    /// Creates a set, or changes its settings. Repeating the call changes nothing.
    pub async fn put_set(&self, name: &str, change: SetChange) -> Result<Set> {
        self.0.put_set(name, change).await
    }

    /// Deletes a set with all its keys.
    pub async fn delete_set(&self, name: &str) -> Result<()> {
        self.0.delete_set(name).await
    }

    /// Saves the filters, which makes the next start quicker, and unlocks the folder. Later calls
    /// on its sets fail. Without this, the folder is unlocked when the last of its sets is dropped.
    pub async fn close(self) -> Result<()> {
        self.0.backend.close().await
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Store").finish_non_exhaustive()
    }
}
