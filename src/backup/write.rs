//! Turns an engine's dump into a backup, a chunk at a time.

use bytes::{BufMut, Bytes};
use futures_util::stream::{self, BoxStream, StreamExt};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{FRAME_BYTES, MAGIC, MAX_FRAME_BYTES, VERSION, codec, header_checksum};
use crate::engine::Chunks;
use crate::model::Record;
use crate::{Error, Result};

/// The bytes of a backup. If the dump fails, so does this stream, and it has no end marker.
pub fn encode(records: Chunks<Record>) -> BoxStream<'static, Result<Bytes>> {
    let start = Some((records, Framer::new(VERSION)));
    stream::try_unfold(start, |state| async move {
        let Some((mut records, mut framer)) = state else {
            return Ok(None);
        };
        let Some(chunk) = records.next().await.transpose()? else {
            framer.frame(&[]);
            return Ok(Some((framer.take(), None)));
        };
        framer.records(&chunk)?;
        Ok(Some((framer.take(), Some((records, framer)))))
    })
    .boxed()
}

pub(super) struct Framer {
    out: Vec<u8>,
    checksum: u64,
}

impl Framer {
    pub fn new(version: u32) -> Self {
        let checksum = header_checksum(version);
        let out = [&MAGIC[..], &version.to_le_bytes(), &checksum.to_le_bytes()].concat();
        Self { out, checksum }
    }

    fn records(&mut self, records: &[Record]) -> Result<()> {
        let mut body = Vec::new();
        for (index, record) in records.iter().enumerate() {
            codec::put(&mut body, record);
            if body.len() > MAX_FRAME_BYTES {
                return Err(Error::TooLarge(format!(
                    "a payload is too large for a backup, which takes {} MiB a key: acknowledge \
                     its key first",
                    MAX_FRAME_BYTES >> 20
                )));
            }
            if body.len() >= FRAME_BYTES || index + 1 == records.len() {
                self.frame(&body);
                body.clear();
            }
        }
        Ok(())
    }

    pub fn frame(&mut self, body: &[u8]) {
        self.checksum = xxh3_64_with_seed(body, self.checksum);
        self.out.put_u32_le(body.len() as u32);
        self.out.put_slice(body);
        self.out.put_u64_le(self.checksum);
    }

    /// What was written since the last call.
    pub fn take(&mut self) -> Bytes {
        std::mem::take(&mut self.out).into()
    }
}
