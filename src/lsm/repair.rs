//! Checks and repairs a folder that no store has open.

use super::{Damage, Folder};
use crate::Result;

/// Reads every file and changes nothing. `progress` gets the bytes read, and their total.
pub fn verify(_folder: &Folder, _progress: &dyn Fn(u64, u64)) -> Result<Vec<Damage>> {
    unimplemented!()
}

/// Makes the folder sound, and keeps the damaged files in [`Folder::damaged`]. `report` hears of
/// each piece of damage before anything is changed on its account.
pub fn repair(
    _folder: &Folder,
    _progress: &dyn Fn(u64, u64),
    _report: &mut dyn FnMut(&Damage) -> Result<()>,
) -> Result<()> {
    unimplemented!()
}
