//! The bearer tokens, from the environment or from files. No message here quotes one.

use std::path::Path;

use super::settings::{ServerFlags, ServerSettings};
use super::source::{SettingSource, invalid, read_text, variable};
use crate::Result;
use crate::server::Credentials;

const MAX_TOKEN_BYTES: usize = 4096;

/// Reads the tokens. It refuses to expose a server that has none, unless that was asked for.
pub fn load(settings: &ServerSettings, flags: &ServerFlags) -> Result<Credentials> {
    let worker = read_tokens(
        "worker_token",
        settings.worker_token_file.as_deref(),
        flags.worker_token_file.is_some(),
    )?;
    let admin = read_tokens(
        "admin_token",
        settings.admin_token_file.as_deref(),
        flags.admin_token_file.is_some(),
    )?;
    if worker.iter().any(|token| admin.contains(token)) {
        return invalid(
            "`worker_token` and `admin_token` are the same, which would make every worker an \
                 admin: change one, or set the admin token alone",
        );
    }

    let tokens = Credentials { worker, admin };
    let listen = settings.listen.0;
    let is_exposed = !listen.ip().to_canonical().is_loopback();
    if is_exposed && !tokens.any() && !settings.allow_anonymous.0 {
        return invalid(format!(
            "`listen` is {listen}, which other machines can reach, and no token is set: set \
                 FIRSTSEEN_WORKER_TOKEN and FIRSTSEEN_ADMIN_TOKEN, or pass --allow-anonymous"
        ));
    }
    Ok(tokens)
}

/// The tokens of one role. A file that a flag names wins over the variable, and the variable wins
/// over a file that the TOML file names.
fn read_tokens(name: &str, file: Option<&Path>, file_is_a_flag: bool) -> Result<Vec<String>> {
    let environment = SettingSource::Environment;
    let file_setting = format!("{name}_file");
    if let Some(text) = environment.get::<String>(name)?
        && !file_is_a_flag
    {
        if environment.get::<String>(&file_setting)?.is_some() {
            return invalid(format!(
                "{} and {} are both set: keep one",
                variable(name),
                variable(&file_setting)
            ));
        }
        return parse_tokens(&text, &variable(name));
    }

    let Some(path) = file else {
        return Ok(Vec::new());
    };
    let place = format!("`{file_setting}` ({})", path.display());
    match read_text(path) {
        Ok(text) => parse_tokens(&text, &place),
        Err(error) => invalid(format!("{place} cannot be read: {error}")),
    }
}

/// `place` names where `text` is from.
fn parse_tokens(text: &str, place: &str) -> Result<Vec<String>> {
    let lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
    let tokens = Vec::from_iter(lines.map(String::from));
    let is_usable = |token: &String| {
        token.len() <= MAX_TOKEN_BYTES && token.bytes().all(|b| b.is_ascii_graphic())
    };
    if tokens.is_empty() || !tokens.iter().all(is_usable) {
        return invalid(format!(
            "{place} must hold one token per line, of 1 to {MAX_TOKEN_BYTES} ASCII characters with \
             no spaces, such as the output of `openssl rand -hex 32`"
        ));
    }
    Ok(tokens)
}
