//! How a subcommand ends.

use std::fmt::Display;
use std::io;
use std::process::ExitCode;

pub type Outcome<T = ExitCode> = Result<T, CommandError>;

#[derive(Debug, thiserror::Error)]
pub enum CommandError {
    /// One line for the user, with the cause and the remedy. The exit code is 1.
    #[error("{0}")]
    Message(String),

    /// Such a line for arguments that could never work. The exit code is 2, as for the parser's own.
    #[error("{0}")]
    Usage(String),

    /// Whoever read standard output has had enough, as `head` does. The command ends quietly.
    #[error("standard output was closed")]
    ClosedPipe,
}

impl CommandError {
    pub fn new(message: impl Display) -> Self {
        Self::Message(message.to_string())
    }

    /// For an error in writing to standard output. There is no `From<io::Error>`, because a broken
    /// pipe anywhere else, such as a socket, must not pass for success.
    pub fn stdout(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Self::ClosedPipe,
            _ => Self::Message(format!("cannot write to standard output: {error}")),
        }
    }
}

/// Hides the user and password of each URL. A message may quote a value that was given in the wrong
/// place, and that may be a store's URL.
pub fn without_passwords(message: &str) -> String {
    let mut safe = String::new();
    for word in message.split_inclusive(char::is_whitespace) {
        if let Some((scheme, rest)) = word.split_once("://")
            && let Some((_user_and_password, host)) = rest.rsplit_once('@')
        {
            safe += &format!("{scheme}://***@{host}");
        } else {
            safe += word;
        }
    }
    safe
}

impl From<crate::Error> for CommandError {
    fn from(error: crate::Error) -> Self {
        Self::new(error)
    }
}

impl From<String> for CommandError {
    fn from(message: String) -> Self {
        Self::Message(message)
    }
}

/// For a subcommand that calls an engine or a server.
pub fn runtime() -> Outcome<tokio::runtime::Runtime> {
    tokio::runtime::Runtime::new()
        .map_err(|e| CommandError::new(format!("cannot start threads: {e}")))
}
