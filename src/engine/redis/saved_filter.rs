//! A set's filter, saved in the store as a row of bitmaps. It is tied to the fences as they stood,
//! so it is refused once anybody has added a key.

use std::io::{self, Cursor, Read, Write};
use std::sync::Arc;

use tokio::runtime::Handle;
use tokio::task::spawn_blocking;

use super::set::RedisSet;
use crate::{Error, Result};

const CHUNK_BYTES: usize = 4 << 20;

impl RedisSet {
    pub async fn save_filter(self: Arc<Self>) -> Result<()> {
        if self.set_status().await?.rows() == 0 || !self.mirror.filter.is_complete() {
            return Ok(());
        }
        self.keyspace.erase_chunks().await?;
        let mut chunks = Bitmaps::of(self.clone());
        blocking(move || {
            let saved = self.mirror.filter.save(self.mirror.nonce(), &mut chunks);
            (saved.and_then(|_| chunks.flush())).map_err(|e| Error::Unavailable(e.to_string()))
        })
        .await
    }

    /// Goes on in the background if there is a saved filter that fits the fences. It must come after
    /// a status and before the set is served, so that no key is added in between.
    pub async fn start_loading_filter(self: Arc<Self>) -> Result<()> {
        let (set, mut chunks) = (self.clone(), Bitmaps::of(self.clone()));
        let (mut rebuild, mut chunks) = blocking(move || {
            let mirror = &set.mirror;
            let rebuild = mirror.filter.begin_load(mirror.nonce(), &mut chunks)?;
            Ok((rebuild, chunks))
        })
        .await?;
        let set = self.clone();
        self.filter_task.start(async move {
            let loading = blocking(move || rebuild.load(&mut chunks).map(|()| rebuild));
            match loading.await.map(|rebuild| set.mirror.finish(rebuild)) {
                Ok(true) => tracing::info!(set = set.name(), "loaded the saved filter"),
                Ok(false) => {}
                Err(why) => tracing::warn!(set = set.name(), "{why}"),
            }
        });
        Ok(())
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let outcome = spawn_blocking(work).await;
    outcome.map_err(|e| Error::Unavailable(e.to_string()))?
}

/// The saved filter as a stream, for a blocking thread.
struct Bitmaps {
    set: Arc<RedisSet>,
    runtime: Handle,
    next: u32,
    chunk: Cursor<Vec<u8>>,
}

impl Bitmaps {
    fn of(set: Arc<RedisSet>) -> Self {
        Self {
            set,
            runtime: Handle::current(),
            next: 0,
            chunk: Cursor::default(),
        }
    }
}

impl Read for Bitmaps {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.chunk.position() == self.chunk.get_ref().len() as u64 {
            if self.set.filter_task.is_stopped() {
                return Err(io::Error::other("the set is closing"));
            }
            let chunk = self
                .runtime
                .block_on(self.set.keyspace.load_chunk(self.next));
            self.chunk = Cursor::new(chunk.map_err(io::Error::other)?);
            self.next += 1;
        }
        self.chunk.read(into)
    }
}

impl Write for Bitmaps {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.chunk.get_ref().len() == CHUNK_BYTES {
            self.flush()?;
        }
        let room = CHUNK_BYTES - self.chunk.get_ref().len();
        self.chunk.write(&bytes[..bytes.len().min(room)])
    }

    fn flush(&mut self) -> io::Result<()> {
        let chunk = std::mem::take(&mut self.chunk).into_inner();
        if !chunk.is_empty() {
            let saving = self.set.keyspace.save_chunk(self.next, &chunk);
            self.runtime.block_on(saving).map_err(io::Error::other)?;
            self.next += 1;
        }
        Ok(())
    }
}
