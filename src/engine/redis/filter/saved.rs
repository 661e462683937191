//! A set's filter, saved in the store as a series of chunks. It is tied to the fences as they
//! stood, so it is refused once anybody has added a key.

use std::io::{self, Cursor, Read, Write};
use std::sync::Arc;

use tokio::runtime::Handle;

use crate::engine::redis::partitions::handle::Partitions;
use crate::engine::redis::partitions::status;
use crate::util::blocking;
use crate::{Error, Result};

const CHUNK_BYTES: usize = 4 << 20;

pub async fn save_filter(partitions: Arc<Partitions>) -> Result<()> {
    let rows = status::read(&partitions).await?.rows();
    if !partitions.mirror.filter.is_worth_saving(rows) {
        return Ok(());
    }
    partitions.keyspace.erase_chunks().await?;
    let mut chunks = ChunkStream::of(partitions.clone());
    blocking(move || {
        let mirror = &partitions.mirror;
        let unavailable = |error: io::Error| Error::Unavailable(error.to_string());
        mirror
            .filter
            .save(mirror.nonce(), &mut chunks)
            .map_err(unavailable)?;
        chunks.flush().map_err(unavailable)
    })
    .await
}

/// Starts to load the saved filter in the background, if it matches the fences. Call this after
/// `status::read` has recorded the fences and before the set is served, so that no key is added in
/// between.
pub async fn start_loading_filter(partitions: Arc<Partitions>) -> Result<()> {
    let mirror = partitions.mirror.clone();
    let mut chunks = ChunkStream::of(partitions.clone());
    let (mut rebuild, mut chunks) = blocking(move || {
        let rebuild = mirror.filter.begin_load(mirror.nonce(), &mut chunks)?;
        Ok((rebuild, chunks))
    })
    .await?;

    let set = partitions.name.clone();
    let mirror = partitions.mirror.clone();
    partitions.filter_task.start(async move {
        let loading = blocking(move || {
            rebuild.load(&mut chunks)?;
            Ok(rebuild)
        });
        match loading.await {
            Ok(rebuild) => {
                if mirror.finish(rebuild) {
                    tracing::info!(set, "loaded the saved filter");
                }
            }
            Err(why) => tracing::warn!(set, "{why}"),
        }
    });
    Ok(())
}

/// The saved filter as a stream, for a blocking thread.
struct ChunkStream {
    partitions: Arc<Partitions>,
    runtime: Handle,
    /// The number of the next chunk to load or save.
    next: u32,
    chunk: Cursor<Vec<u8>>,
}

impl ChunkStream {
    fn of(partitions: Arc<Partitions>) -> Self {
        Self {
            partitions,
            runtime: Handle::current(),
            next: 0,
            chunk: Cursor::default(),
        }
    }
}

impl Read for ChunkStream {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.chunk.position() == self.chunk.get_ref().len() as u64 {
            if self.partitions.filter_task.is_stopped() {
                return Err(io::Error::other("the set is closing"));
            }
            let loading = self.partitions.keyspace.load_chunk(self.next);
            let chunk = self.runtime.block_on(loading).map_err(io::Error::other)?;
            self.chunk = Cursor::new(chunk);
            self.next += 1;
        }
        self.chunk.read(into)
    }
}

impl Write for ChunkStream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.chunk.get_ref().len() == CHUNK_BYTES {
            self.flush()?;
        }
        let unfilled = CHUNK_BYTES - self.chunk.get_ref().len();
        self.chunk.write(&bytes[..bytes.len().min(unfilled)])
    }

    fn flush(&mut self) -> io::Result<()> {
        let chunk = std::mem::take(&mut self.chunk).into_inner();
        if !chunk.is_empty() {
            let saving = self.partitions.keyspace.save_chunk(self.next, &chunk);
            self.runtime.block_on(saving).map_err(io::Error::other)?;
            self.next += 1;
        }
        Ok(())
    }
}
