//! `firstseen health`: a probe for images that hold no other HTTP client.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use ureq::tls::TlsConfig;

use super::{Failure, Outcome};
use crate::cli::config::{Address, Config, Flags};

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
    let flags = Flags {
        listen: args.listen,
        ..Flags::default()
    };
    let mut address = Config::load(flags, args.config)?.settings.listen.0;
    if address.ip().is_unspecified() {
        address.set_ip(match address {
            SocketAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
            SocketAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
        });
    }
    // The certificate names the server as others reach it, and a probe sends no secret.
    let tls = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(crate::server::tls::provider())
        .disable_verification(true);
    let agent = ureq::Agent::config_builder()
        .tls_config(tls.build())
        .proxy(None)
        .max_redirects(0)
        .http_status_as_error(false)
        .timeout_global(Some(Duration::from_secs(5)));
    let agent = agent.build().new_agent();

    // TLS may have been turned on by a flag of `serve`, which this process cannot see.
    let path = if args.live { "healthz" } else { "readyz" };
    let ask = |scheme| agent.get(format!("{scheme}://{address}/{path}")).call();
    let mut response = ask("http")
        .or_else(|error| match error {
            ureq::Error::Timeout(_) => Err(error),
            _ => ask("https"),
        })
        .map_err(|error| format!("no answer from {address}: {error}"))?;
    if response.status().is_success() {
        return Ok(ExitCode::SUCCESS);
    }
    let problem: serde_json::Value =
        serde_json::from_reader(response.body_mut().as_reader()).unwrap_or_default();
    let (status, detail) = (
        response.status(),
        problem["detail"].as_str().unwrap_or_default(),
    );
    Err(Failure::new(format!(
        "{address} answers {status}: {detail}"
    )))
}
