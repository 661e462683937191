//! Syncs a large file in steps as it is written, so that a commit's sync never has to wait for
//! much of that file's data.

use std::fs::File;
use std::io::{self, Write};

const STEP_BYTES: u64 = 8 << 20;

/// Counts the bytes that have been written to one file.
#[derive(Default)]
pub struct SyncPacer {
    written: u64,
    synced: u64,
}

impl SyncPacer {
    /// Writes all of `bytes`, and syncs the file if that completes a step.
    pub fn write(&mut self, mut file: &File, bytes: &[u8]) -> io::Result<()> {
        file.write_all(bytes)?;
        self.written += bytes.len() as u64;
        if self.written - self.synced >= STEP_BYTES {
            self.synced = self.written;
            file.sync_data()?;
        }
        Ok(())
    }

    /// Whether the file is at least one step long.
    pub fn has_synced(&self) -> bool {
        self.synced > 0
    }
}
