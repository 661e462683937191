//! The one error type.

use std::path::PathBuf;

/// The result of any operation of this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation failed. A message names the cause and the remedy, and never quotes a key.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The input makes no sense; nothing was changed.
    #[error("{0}")]
    Invalid(String),

    /// A prefix would match keys that it does not spell. The library reports it as `Invalid`.
    #[doc(hidden)]
    #[error(
        "`prefix` has a fragment or a query parameter that this set drops or reorders, so it would \
         match other keys too: spell it as an export does"
    )]
    AmbiguousPrefix,

    /// No set has this name.
    #[error("there is no set named {0:?}: check the name, or create it")]
    UnknownSet(String),

    /// The lease was not renewed in time, or was released. Its unfinished keys can be reclaimed.
    #[error("the lease has lapsed or does not exist in this set: open another")]
    LeaseLapsed,

    /// The caller may not do this; nothing was changed.
    #[error("{0}")]
    Forbidden(String),

    /// The input is sound but clashes with what is stored; nothing was changed.
    #[error("{0}")]
    Conflict(String),

    /// The input is past a stated limit; nothing was changed.
    #[error("{0}")]
    TooLarge(String),

    /// The memory or the queue for requests was full just now; nothing was changed.
    #[error("{0}")]
    Overloaded(String),

    /// The store or the server cannot answer. A write's outcome is unknown until it is retried.
    #[error("{0}")]
    Unavailable(String),

    /// No TLS connection could be made to the server, or its certificate is not trusted.
    #[error("{0}")]
    Tls(String),

    /// Whatever answered at the server's address does not answer as firstseen does.
    #[error("{0}")]
    UnexpectedAnswer(String),

    /// A file of the data folder cannot be trusted.
    #[error(
        "{} is damaged or missing ({detail}): stop the server and run `firstseen repair`, or run \
         `firstseen restore` with a backup into an empty folder",
        file.display()
    )]
    Damaged {
        /// The file.
        file: PathBuf,
        /// What is wrong with it.
        detail: String,
    },
}
