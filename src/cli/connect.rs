//! Where the server is, and what it takes to be let in: a token, and perhaps a private CA.

use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::runtime::Runtime;

use super::config::{DEFAULT_ADDRESS, read_text};
use super::console::{Console, ConsoleArgs};
use super::error::{CommandError, Outcome, runtime};
use super::input::unreadable;
use crate::client::{self, Client, DEFAULT_RETRY_FOR};
use crate::model::DEFAULT_SET;
use crate::util::Span;
use crate::{Error, Set};

pub const WORKER_TOKEN: &str = "FIRSTSEEN_WORKER_TOKEN";
pub const ADMIN_TOKEN: &str = "FIRSTSEEN_ADMIN_TOKEN";

/// How long to try a server that has never answered: its address is more likely wrong than late.
const FIRST_CONTACT: Duration = Duration::from_secs(3);

const NO_ANSWER_ADVICE: &str = "Check that the server is up, and that --server names it";

/// How long a connection may be silent. A whole answer may take any time.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
#[group(id = "connection")]
pub struct ServerArgs {
    #[arg(long, value_name = "URL")]
    #[arg(help = format!("The server's address [env: FIRSTSEEN_SERVER] [default: http://{DEFAULT_ADDRESS}]"))]
    pub server: Option<String>,

    /// A file that holds the token, in place of FIRSTSEEN_WORKER_TOKEN or FIRSTSEEN_ADMIN_TOKEN
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,

    /// Trust the certificates in this PEM file, in place of the public authorities
    /// [env: FIRSTSEEN_CA_FILE]
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,

    /// How long to keep trying a request while the server is down or busy
    #[arg(long, value_name = "TIME", default_value_t = Span(DEFAULT_RETRY_FOR))]
    retry_for: Span,
}

/// The set of a server that a command acts on.
#[derive(clap::Args)]
pub struct SetArgs {
    /// The set, which must exist
    #[arg(long, value_name = "NAME", default_value = DEFAULT_SET)]
    pub set: String,

    #[command(flatten)]
    pub console: ConsoleArgs,

    #[command(flatten)]
    server: ServerArgs,
}

impl SetArgs {
    pub fn connect(
        self,
        token_variable: &'static str,
        console: &Console,
    ) -> Outcome<(Remote, Set)> {
        let remote = self.server.connect(token_variable, console)?;
        let set = remote.call(remote.client.set(&self.set))?;
        Ok((remote, set))
    }
}

/// A client, with the runtime on which a command waits for its calls.
pub struct Remote {
    pub client: Client,
    pub runtime: Runtime,
    token_variable: &'static str,
}

impl ServerArgs {
    /// `token_variable` names the token that the command needs. The other one is tried if it is
    /// unset.
    pub fn connect(self, token_variable: &'static str, console: &Console) -> Outcome<Remote> {
        let url = self
            .server
            .or_else(|| variable("FIRSTSEEN_SERVER"))
            .unwrap_or_else(|| format!("http://{DEFAULT_ADDRESS}"));
        client::base_url(&url).map_err(|why| CommandError::Usage(format!("--server: {why}")))?;
        let warn = console.warner();
        let mut builder = Client::builder(&url)
            .timeout(SILENCE_TIMEOUT)
            .retry_for(self.retry_for.0)
            .interactive(FIRST_CONTACT, NO_ANSWER_ADVICE, move |why| {
                warn(&format_args!("{why}; trying again"))
            });

        if let Some(token) = find_token(self.token_file.as_deref(), token_variable)? {
            builder = builder.token(token);
        }
        let ca_file = self
            .ca_file
            .or_else(|| variable("FIRSTSEEN_CA_FILE").map(PathBuf::from));
        if let Some(path) = ca_file {
            builder = builder.ca_certificates(text_of(&path)?);
        }
        Ok(Remote {
            client: builder.build()?,
            runtime: runtime()?,
            token_variable,
        })
    }
}

impl Remote {
    /// Waits for a call, and adds to its error the flag that would help.
    pub fn call<T>(&self, call: impl Future<Output = crate::Result<T>>) -> Outcome<T> {
        self.runtime.block_on(call).map_err(|error| match error {
            Error::Forbidden(why) => CommandError::new(format!(
                "{why}. Put the token in {}, or in a file that --token-file names",
                self.token_variable
            )),
            Error::Tls(why) => CommandError::new(format!(
                "{why}. Give a private CA's certificate with --ca-file, or use http:// if the \
                 server has no TLS"
            )),
            Error::UnknownSet(name) => CommandError::new(format!(
                "there is no set named {name:?}: see `firstseen sets list`, or run `firstseen sets \
                 create {name}`"
            )),
            _ => error.into(),
        })
    }
}

/// An empty variable counts as unset, as it does for the server.
fn variable(name: &str) -> Option<String> {
    let value = env::var_os(name)?;
    if value.is_empty() {
        return None;
    }
    Some(value.to_string_lossy().into_owned())
}

fn text_of(path: &Path) -> Outcome<String> {
    Ok(read_text(path).map_err(|e| unreadable(&path.display().to_string(), e))?)
}

/// The token in `--token-file`, or else in the first variable that is set. Each variable has a
/// `_FILE` form, which names a file.
fn find_token(token_file: Option<&Path>, preferred_variable: &str) -> Outcome<Option<String>> {
    if let Some(path) = token_file {
        return token_in_file(path).map(Some);
    }
    for name in [preferred_variable, WORKER_TOKEN, ADMIN_TOKEN] {
        if let Some(text) = variable(name) {
            return first_token(&text, name).map(Some);
        }
        if let Some(path) = variable(&format!("{name}_FILE")) {
            return token_in_file(path.as_ref()).map(Some);
        }
    }
    Ok(None)
}

fn token_in_file(path: &Path) -> Outcome<String> {
    first_token(&text_of(path)?, &path.display().to_string())
}

/// A server's file has several tokens while one is being replaced.
/// `place` names where `text` is from.
fn first_token(text: &str, place: &str) -> Outcome<String> {
    let token = text.trim().lines().next().unwrap_or_default();
    if client::bearer(token).is_err() {
        return Err(CommandError::new(format!(
            "{place} must start with the token, as one line of ASCII"
        )));
    }
    Ok(token.to_owned())
}
