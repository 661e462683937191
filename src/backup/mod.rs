//! The backup file: a header, then frames of records, then an empty frame that marks the end.
//!
//! Each checksum is seeded with the one before it, so a frame that is lost, repeated or moved is
//! caught like one that is damaged. docs/format.md gives the layout byte by byte.

mod check;
mod codec;
mod read;
#[cfg(test)]
mod tests;
mod write;

use xxhash_rust::xxh3::xxh3_64_with_seed;

pub use read::BackupReader;
pub use write::encode;

/// The format that this release writes, and the newest that it reads.
pub const VERSION: u32 = 2;

const MAGIC: &[u8; 16] = b"firstseen backup";

/// No record starts this far into its frame, which bounds the records that one frame decodes to.
const FRAME_BYTES: usize = 256 << 10;

/// A frame's last record may be long: a receipt, or a key with a large payload.
const MAX_FRAME_BYTES: usize = 64 << 20;

/// The checksum that follows the version. Every format starts alike, so that a newer file can be
/// told from a damaged one.
fn header_checksum(version: u32) -> u64 {
    xxh3_64_with_seed(MAGIC, version.into())
}
