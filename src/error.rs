//! The one error type. Each message names the cause and the remedy, and never quotes a key.

use std::path::PathBuf;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The input makes no sense; nothing was changed.
    #[error("{0}")]
    Invalid(String),

    #[error("there is no set named {0:?}: check the name, or create it with PUT /sets/{0}")]
    UnknownSet(String),

    #[error("the lease has lapsed or does not exist in this set: open another with POST /leases")]
    LeaseLapsed,

    /// The input is sound but clashes with what is stored; nothing was changed.
    #[error("{0}")]
    Conflict(String),

    /// The input is past a stated limit; nothing was changed.
    #[error("{0}")]
    TooLarge(String),

    /// Overload, or a store that cannot answer. A write's outcome is unknown until it is retried.
    #[error("{0}")]
    Unavailable(String),

    #[error(
        "{} is damaged or missing ({detail}): put back a good copy of the data folder, or run \
         `firstseen restore` with a backup into an empty one",
        file.display()
    )]
    Damaged { file: PathBuf, detail: String },
}
