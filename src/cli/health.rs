//! `firstseen health`: a probe for images that hold no other HTTP client.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;

use super::{CommandError, Outcome, runtime};
use crate::cli::config::{Address, Config, ServerFlags, StoreFlags};
use crate::client::root_cause;
use crate::util::tls_provider;
use crate::wire::problem::Problem;

const PROBE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct HealthArgs {
    /// The server's address, found as `serve` finds it [env: FIRSTSEEN_LISTEN]
    #[arg(long, value_name = "ADDR")]
    listen: Option<Address>,

    /// The server's TOML file [env: FIRSTSEEN_CONFIG]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// Ask only whether the process is alive (/healthz), not whether it can serve (/readyz)
    #[arg(long)]
    live: bool,
}

pub fn run(args: HealthArgs) -> Outcome {
    let flags = ServerFlags {
        listen: args.listen,
        ..ServerFlags::default()
    };
    let config = Config::load(flags, StoreFlags::default(), args.config)?;
    let mut address = config.server.listen.0;
    if address.ip().is_unspecified() {
        address.set_ip(match address {
            SocketAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
            SocketAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
        });
    }

    let path = if args.live { "healthz" } else { "readyz" };
    let (status, body) = runtime()?
        .block_on(probe(address, path))
        .map_err(|error| format!("no answer from {address}: {}", root_cause(&error)))?;
    if status.is_success() {
        return Ok(ExitCode::SUCCESS);
    }
    let detail = match serde_json::from_slice::<Problem>(&body) {
        Ok(problem) => problem.detail,
        Err(_) => String::new(),
    };
    Err(CommandError::new(format!(
        "{address} answers {status}: {detail}"
    )))
}

async fn probe(address: SocketAddr, path: &str) -> reqwest::Result<(StatusCode, Bytes)> {
    let _ = Arc::unwrap_or_clone(tls_provider()).install_default();
    let http = reqwest::Client::builder()
        // The certificate names the server as others reach it, and a probe sends no secret.
        .tls_danger_accept_invalid_certs(true)
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .timeout(PROBE_TIMEOUT)
        .build()?;
    // TLS may have been turned on by a flag of `serve`, which this process cannot see.
    let ask = |scheme| http.get(format!("{scheme}://{address}/{path}")).send();
    let response = match ask("http").await {
        Err(error) if !error.is_timeout() => ask("https").await?,
        outcome => outcome?,
    };
    Ok((response.status(), response.bytes().await?))
}
