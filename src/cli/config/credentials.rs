//! The bearer tokens, from the environment or from files. No message here quotes one.

use std::path::Path;

use super::settings::{ServerFlags, ServerSettings};
use super::source::{SettingSource, invalid, read_text, variable};
use crate::Result;
use crate::server::Credentials;

/// Also refuses to expose a server that has no tokens, unless that was asked for.
pub fn load(settings: &ServerSettings, flags: &ServerFlags) -> Result<Credentials> {
    let (worker, admin) = (
        settings.worker_token_file.as_deref(),
        settings.admin_token_file.as_deref(),
    );
    let worker = tokens("worker_token", worker, flags.worker_token_file.is_some())?;
    let admin = tokens("admin_token", admin, flags.admin_token_file.is_some())?;
    let tokens = Credentials { worker, admin };
    if tokens
        .worker
        .iter()
        .any(|token| tokens.admin.contains(token))
    {
        return invalid(
            "`worker_token` and `admin_token` are the same, which would make every worker an \
                 admin: change one, or set the admin token alone",
        );
    }
    let listen = settings.listen.0;
    if !(tokens.any() || settings.allow_anonymous.0 || listen.ip().to_canonical().is_loopback()) {
        return invalid(format!(
            "`listen` is {listen}, which other machines can reach, and no token is set: set \
                 FIRSTSEEN_WORKER_TOKEN and FIRSTSEEN_ADMIN_TOKEN, or pass --allow-anonymous"
        ));
    }
    Ok(tokens)
}

fn tokens(name: &str, file: Option<&Path>, file_is_a_flag: bool) -> Result<Vec<String>> {
    let file_setting = format!("{name}_file");
    let direct: Option<String> = SettingSource::Environment.get(name)?;
    let direct = direct.filter(|_| !file_is_a_flag);
    let (text, place) = match (direct, file) {
        (Some(_), _)
            if SettingSource::Environment
                .get::<String>(&file_setting)?
                .is_some() =>
        {
            let (one, other) = (variable(name), variable(&file_setting));
            return invalid(format!("{one} and {other} are both set: keep one"));
        }
        (Some(text), _) => (text, variable(name)),
        (None, Some(path)) => {
            let place = format!("`{file_setting}` ({})", path.display());
            match read_text(path) {
                Ok(text) => (text, place),
                Err(error) => return invalid(format!("{place} cannot be read: {error}")),
            }
        }
        (None, None) => return Ok(Vec::new()),
    };
    let lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
    let tokens = Vec::from_iter(lines.map(String::from));
    let is_usable =
        |token: &String| token.len() <= 4096 && token.bytes().all(|b| b.is_ascii_graphic());
    if tokens.is_empty() || !tokens.iter().all(is_usable) {
        return invalid(format!(
            "{place} must hold one token per line, of 1 to 4096 ASCII characters with no spaces, \
             such as the output of `openssl rand -hex 32`"
        ));
    }
    Ok(tokens)
}
