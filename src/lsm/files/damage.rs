//! What is known of a part of a file that cannot be read.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::lsm::encoding::keys::KeyRange;

/// Trying every bit takes time in the square of the length: seconds, at this length.
const MAX_MENDED_BYTES: usize = 128 << 10;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Damage {
    pub file: PathBuf,
    /// What is wrong with the file. The text quotes no key.
    pub detail: String,
    pub loss: Loss,
}

/// What a piece of damage costs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Loss {
    /// The damaged part can be worked out from the rest.
    Nothing,
    /// Some entries in this range. Its bounds need not be whole keys.
    Keys(KeyRange),
    /// Like `Keys`, but nothing tells which keys were lost, so their older entries show again.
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
        Error::Damaged {
            file: self.file.clone(),
            detail: self.detail.clone(),
        }
    }

    /// Converts `Error::Damaged`, and passes on any other error, such as a lack of permission.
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
    if len > MAX_MENDED_BYTES {
        return false;
    }
    for at in 0..len.min(bytes.len()) {
        for bit in 0..8 {
            bytes[at] ^= 1 << bit;
            if is_sound(bytes) {
                return true;
            }
            bytes[at] ^= 1 << bit;
        }
    }
    false
}
