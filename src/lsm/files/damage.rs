//! What is known of a part of a file that cannot be read.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::lsm::encoding::keys::KeyRange;

/// Trying every bit takes time in the square of the length: seconds, at this one.
const MAX_MENDED_BYTES: usize = 128 << 10;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Damage {
    pub file: PathBuf,
    /// What is wrong with it. It quotes no key.
    pub detail: String,
    pub loss: Loss,
}

/// What a piece of damage costs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Loss {
    /// It can be worked out from the rest.
    Nothing,
    /// Some entries in this range. Its bounds need not be whole keys.
    Keys(KeyRange),
    /// As `Keys`, and nothing tells which, so older entries of those keys have taken their place.
    Changes(KeyRange),
    /// Whole commits, whose keys are unknown.
    Commits,
}

impl Damage {
    pub(in crate::lsm) fn new(file: &Path, detail: impl ToString, loss: Loss) -> Self {
        Self {
            file: file.into(),
            detail: detail.to_string(),
            loss,
        }
    }

    pub fn to_error(&self) -> Error {
        let (file, detail) = (self.file.clone(), self.detail.clone());
        Error::Damaged { file, detail }
    }

    /// Passes on any other error, such as a lack of permission.
    pub(in crate::lsm) fn from_error(error: Error, loss: Loss) -> Result<Self, Error> {
        match error {
            Error::Damaged { file, detail } => Ok(Self { file, detail, loss }),
            other => Err(other),
        }
    }
}

/// Looks among the first `len` bytes for one bit whose flipping makes `bytes` sound, and flips it.
/// Under a 64-bit checksum, a wrong bit passes less than once in 10^13 repairs.
pub fn mend_one_bit(bytes: &mut [u8], len: usize, is_sound: impl Fn(&[u8]) -> bool) -> bool {
    len <= MAX_MENDED_BYTES
        && (0..8 * len.min(bytes.len())).any(|bit| {
            bytes[bit / 8] ^= 1 << (bit % 8);
            is_sound(bytes) || {
                bytes[bit / 8] ^= 1 << (bit % 8);
                false
            }
        })
}
