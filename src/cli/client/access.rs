//! Where the server is, and what it takes to be let in: a token, and perhaps a private CA.

use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ureq::Agent;
use ureq::http::HeaderValue;
use ureq::tls::{PemItem, RootCerts, TlsConfig, parse_pem};
use url::Url;

use super::Client;
use crate::cli::config::read_text;
use crate::cli::input::unreadable;
use crate::cli::{Failure, Outcome};
use crate::server::tls;
use crate::util::units::Span;

const LOCAL_SERVER: &str = "http://127.0.0.1:7331";

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// How long a connection may be silent. A whole answer may take any time.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct ServerArgs {
    #[arg(long, value_name = "URL")]
    #[arg(help = format!("The server's address [env: FIRSTSEEN_SERVER] [default: {LOCAL_SERVER}]"))]
    server: Option<String>,

    /// A file that holds the token, in place of FIRSTSEEN_WORKER_TOKEN or FIRSTSEEN_ADMIN_TOKEN
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,

    /// Trust the certificates in this PEM file, in place of the public authorities
    /// [env: FIRSTSEEN_CA_FILE]
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,

    /// How long to keep trying a request while the server is down or busy
    #[arg(long, value_name = "TIME", default_value = "1m")]
    retry_for: Span,
}

/// The token that a command needs.
#[derive(Clone, Copy)]
pub enum Role {
    Worker,
    Admin,
}

impl Role {
    pub(super) fn variable(self) -> &'static str {
        match self {
            Self::Worker => "FIRSTSEEN_WORKER_TOKEN",
            Self::Admin => "FIRSTSEEN_ADMIN_TOKEN",
        }
    }

    fn other(self) -> Self {
        match self {
            Self::Worker => Self::Admin,
            Self::Admin => Self::Worker,
        }
    }

    /// The token in this role's variable, or in the file that its `_FILE` variable names.
    fn token(self) -> Option<Outcome<HeaderValue>> {
        let name = self.variable();
        match variable(name) {
            Some(token) => Some(bearer(&token, name)),
            None => variable(&format!("{name}_FILE")).map(|path| token_in(path.as_ref())),
        }
    }
}

impl ServerArgs {
    pub fn client(self, role: Role) -> Outcome<Client> {
        let authorization = (self.token_file.as_deref().map(token_in))
            .or_else(|| role.token())
            .or_else(|| role.other().token());
        let server = self.server.or_else(|| variable("FIRSTSEEN_SERVER"));
        let ca_file = (self.ca_file).or_else(|| variable("FIRSTSEEN_CA_FILE").map(Into::into));
        let roots = ca_file.as_deref().map(roots_in).transpose()?;
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(tls::provider())
            .root_certs(roots.unwrap_or(RootCerts::WebPki));
        // Keys and tokens go to the server that was named and to no other. A crawler's machine
        // often has proxy variables that are meant for its fetching.
        let config = Agent::config_builder()
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .tls_config(tls.build())
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(SILENCE_TIMEOUT))
            .timeout_per_write(Some(SILENCE_TIMEOUT));
        Ok(Client {
            agent: config.build().new_agent(),
            url: base_url(server.as_deref().unwrap_or(LOCAL_SERVER))?,
            authorization: authorization.transpose()?,
            role,
            retry_for: self.retry_for.0,
            has_answered: false,
        })
    }
}

/// An empty variable counts as unset, as it does for the server.
fn variable(name: &str) -> Option<String> {
    let value = env::var_os(name).filter(|value| !value.is_empty())?;
    Some(value.to_string_lossy().into_owned())
}

/// The error does not quote the text, which may hold a password.
fn base_url(text: &str) -> Outcome<String> {
    let is_plain = |url: &Url| {
        matches!(url.scheme(), "http" | "https")
            && !url.authority().contains('@')
            && url.query().or(url.fragment()).is_none()
    };
    let url = Url::parse(text)
        .ok()
        .filter(is_plain)
        .ok_or(Failure::Usage(
            "--server takes a URL such as http://127.0.0.1:7331 or https://dedup.example, with no \
         user, password or query",
        ))?;
    Ok(url.as_str().trim_end_matches('/').to_owned())
}

fn text_of(path: &Path) -> Outcome<String> {
    Ok(read_text(path).map_err(|e| unreadable(&path.display().to_string(), e))?)
}

fn token_in(path: &Path) -> Outcome<HeaderValue> {
    bearer(&text_of(path)?, &path.display().to_string())
}

fn bearer(token: &str, source: &str) -> Outcome<HeaderValue> {
    let token = token.trim();
    let mut value = HeaderValue::try_from(format!("Bearer {token}"))
        .ok()
        .filter(|_| !token.is_empty() && token.is_ascii())
        .ok_or_else(|| format!("{source} must hold the token alone, as one line of ASCII"))?;
    value.set_sensitive(true);
    Ok(value)
}

fn roots_in(path: &Path) -> Outcome<RootCerts> {
    let name = path.display().to_string();
    let mut certificates = Vec::new();
    for item in parse_pem(text_of(path)?.as_bytes()) {
        if let PemItem::Certificate(certificate) = item.map_err(|e| unreadable(&name, e))? {
            certificates.push(certificate);
        }
    }
    match certificates.is_empty() {
        true => Err(unreadable(&name, "it holds no certificate in PEM form").into()),
        false => Ok(certificates.into()),
    }
}
