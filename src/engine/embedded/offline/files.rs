//! What a repair and a restore both need for their marker files.

use std::fs::File;
use std::io;
use std::path::Path;

use crate::Error;

/// Makes the creation or the removal of a file durable.
pub fn sync_folder_of(path: &Path) -> io::Result<()> {
    File::open(path.with_file_name("."))?.sync_all()
}

pub fn cannot_write(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |error| Error::Unavailable(format!("cannot write {}: {error}", path.display()))
}
