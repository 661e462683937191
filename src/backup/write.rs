//! Turns an engine's dump into a backup, a chunk at a time.

use bytes::{BufMut, Bytes};
use futures_util::stream::{self, BoxStream, StreamExt};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{FRAME_BYTES, MAGIC, MAX_FRAME_BYTES, VERSION, codec, header_checksum};
use crate::engine::Chunks;
use crate::model::Record;
use crate::{Error, Result};

/// The bytes of a backup. If the dump fails, so does this stream, and it has no end marker.
///
/// # Panics
/// Unless each set's record comes first, then its leases, and then its receipts and keys.
pub fn encode(records: Chunks<Record>) -> BoxStream<'static, Result<Bytes>> {
    let encoder = Encoder {
        records,
        framer: Framer::new(VERSION),
        section: Section::Start,
    };
    stream::try_unfold(Some(encoder), |encoder| async move {
        match encoder {
            Some(encoder) => encoder.next_piece().await.map(Some),
            None => Ok(None),
        }
    })
    .boxed()
}

struct Encoder {
    records: Chunks<Record>,
    framer: Framer,
    section: Section,
}

/// The part of the backup that the last record was in.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Section {
    Start,
    SetAndLeases,
    ReceiptsAndKeys,
}

impl Encoder {
    /// The frames for the dump's next chunk and the encoder to go on with, or else the end marker.
    async fn next_piece(mut self) -> Result<(Bytes, Option<Self>)> {
        let Some(chunk) = self.records.next().await.transpose()? else {
            self.framer.frame(&[]);
            return Ok((self.framer.take(), None));
        };
        for record in &chunk {
            self.assert_order(record);
        }
        self.framer.records(&chunk)?;
        Ok((self.framer.take(), Some(self)))
    }

    /// The order of the kinds of record comes from an engine's code, not from its data. What the
    /// records hold may be damaged, so only the reader checks that.
    fn assert_order(&mut self, record: &Record) {
        match record {
            Record::Set(_) => self.section = Section::SetAndLeases,
            Record::Lease(..) => assert!(
                self.section == Section::SetAndLeases,
                "a set's leases directly follow the set"
            ),
            Record::Receipt(..) | Record::Key(..) => {
                assert!(self.section != Section::Start, "a backup starts with a set");
                self.section = Section::ReceiptsAndKeys;
            }
        }
    }
}

/// Writes the header, and then frames.
pub(super) struct Framer {
    out: Vec<u8>,
    /// The last checksum, which seeds the next.
    checksum: u64,
}

impl Framer {
    pub fn new(version: u32) -> Self {
        let checksum = header_checksum(version);
        let out = [&MAGIC[..], &version.to_le_bytes(), &checksum.to_le_bytes()].concat();
        Self { out, checksum }
    }

    /// Writes records as whole frames. No records make no frame, since an empty one marks the end.
    pub fn records(&mut self, records: &[Record]) -> Result<()> {
        let mut body = Vec::new();
        for (index, record) in records.iter().enumerate() {
            codec::put(&mut body, record);
            // This also refuses any string whose length overflowed its field.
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
