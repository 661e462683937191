//! `firstseen serve`

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use tokio::signal::unix::{SignalKind, signal};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use super::{CommandError, Outcome};
use crate::cli::config::{
    self, Config, LogFormat, ServerFlags, ServerSettings, StoreFlags, StoreSettings, process,
};
use crate::engine::embedded::EmbeddedEngine;
use crate::engine::redis::RedisEngine;
use crate::engine::{Engine, EngineOptions, Put};
use crate::model::memory::MemoryPlan;
use crate::server::{self, Access, Credentials, Gate, Listener, Tls};
use crate::service::{Role, Service};
use crate::util::Size;

#[derive(clap::Args)]
#[command(after_help = "Flags win over variables, which win over the file. \
    Tokens come from FIRSTSEEN_WORKER_TOKEN and FIRSTSEEN_ADMIN_TOKEN, or from files. \
    SIGHUP reloads the token files and the certificate.")]
pub struct ServeArgs {
    /// A TOML file of settings and sets [env: FIRSTSEEN_CONFIG]
    #[arg(long, value_name = "FILE", display_order = 0)]
    config: Option<PathBuf>,

    #[command(flatten)]
    settings: ServerFlags,

    #[command(flatten)]
    store: StoreFlags,
}

pub fn run(args: ServeArgs) -> Outcome {
    let config = Config::load(args.settings, args.store, args.config)?;
    let credentials = config.credentials()?;
    let mut plan = config.memory_plan()?;
    process::fit_allocator(plan.total);
    start_logging(&config.server);
    for name in config::unknown_variables() {
        tracing::warn!(
            name,
            "ignoring a variable that is not a setting of the server"
        );
    }
    let wanted = plan.max_connections;
    let fit = server::connections_that_fit(wanted);
    plan.max_connections = fit;
    if fit < wanted {
        tracing::warn!("`ulimit -n` leaves room for only {fit} connections");
    }

    log_plan(plan, config.server.memory);

    let runtime = process::runtime_within(plan.total)?;
    let outcome = runtime.block_on(serve(config, plan, credentials));
    // The store is closed, and whatever still runs was cut off.
    runtime.shutdown_background();
    outcome
}

fn log_plan(plan: MemoryPlan, asked: Option<Size>) {
    let memory = Size(plan.total);
    if asked.is_some_and(|asked| asked.0 > plan.total) {
        tracing::warn!("`memory` is more than the machine or the container has, so {memory} holds");
    }
    tracing::info!(
        total_filter_memory = %Size(plan.filters),
        cache_memory = %Size(plan.cache),
        write_buffer = %Size(plan.write_buffer),
        max_in_flight_bytes = %Size(plan.requests.in_flight as u64),
        max_connections = plan.max_connections,
        max_sets = plan.max_sets,
        "keeping to {memory} of memory"
    );
}

async fn serve(config: Config, plan: MemoryPlan, credentials: Credentials) -> Outcome {
    let no_signals = |error| format!("cannot listen for signals: {error}");
    let stop = stop_signal().map_err(no_signals)?;
    let mut hangups = signal(SignalKind::hangup()).map_err(no_signals)?;

    // All that can be refused without the store comes first, so that a mistake leaves no folder.
    let address = config.server.listen.0;
    let cannot_listen = |error| format!("cannot listen on {address} (`listen`): {error}");
    let tls = match (&config.server.tls_cert, &config.server.tls_key) {
        (Some(cert), Some(key)) => Some(Arc::new(Tls::read(cert, key)?)),
        _ => None,
    };
    let listener = Listener::bind(address, tls.clone()).map_err(cannot_listen)?;
    let url = listener.url().map_err(cannot_listen)?;

    let options = config.server.engine_options(plan);
    let commit_seconds = options.commit_seconds.clone();
    let service = Service::new(
        open_engine(&config.store, options).await?,
        config.server.limits(),
        plan.requests,
    );
    if let Err(failure) = put_sets(&service, &config).await {
        service.close().await?;
        return Err(failure);
    }

    let version = env!("CARGO_PKG_VERSION");
    tracing::info!(version, tokens = credentials.any(), "listening on {url}");
    let page = url
        .replace("//0.0.0.0:", "//localhost:")
        .replace("//[::]:", "//localhost:");
    tracing::info!("the status page is at {page}/");

    let options = config.server.server_options(plan);
    let access = Access {
        credentials: credentials.into(),
        hosts: config.server.allowed_hosts.0.clone(),
        origins: config.server.allowed_origins.0.clone(),
    };
    let gate = Arc::new(Gate::new(service, options, access, commit_seconds));
    let reloading = gate.clone();
    tokio::spawn(async move {
        while hangups.recv().await.is_some() {
            tokio::task::block_in_place(|| reload(&config, &reloading.app.access, tls.as_deref()));
        }
    });

    listener.serve(&gate, stop).await;
    gate.app.service.close().await?;
    tracing::info!("stopped");
    Ok(ExitCode::SUCCESS)
}

/// Reads the token files and the certificate again. What cannot be used stays as it was.
fn reload(config: &Config, access: &Access, tls: Option<&Tls>) {
    match config.credentials() {
        Ok(credentials) => {
            let worker = credentials.worker.len();
            let admin = credentials.admin.len();
            *access.credentials.write() = credentials;
            tracing::info!(worker, admin, "reloaded the tokens");
        }
        Err(why) => tracing::error!("keeping the old tokens: {why}"),
    }
    if let Some(tls) = tls {
        match tls.reload() {
            Ok(()) => tracing::info!("reloaded the certificate"),
            Err(why) => tracing::error!("keeping the old certificate: {why}"),
        }
    }
}

async fn open_engine(settings: &StoreSettings, options: EngineOptions) -> Outcome<Arc<dyn Engine>> {
    if let Some(url) = &settings.store {
        let engine = RedisEngine::connect(url, settings.redis_options(), options).await?;
        return Ok(Arc::new(engine));
    }
    let dir = &settings.data_dir;
    let engine = tokio::task::block_in_place(|| EmbeddedEngine::open(dir, options))?;
    tracing::info!(data_dir = ?std::path::absolute(dir).as_ref().unwrap_or(dir), "opened the store");
    Ok(Arc::new(engine))
}

async fn put_sets(service: &Service, config: &Config) -> Outcome<()> {
    for (set, change) in &config.sets {
        match service.put_set(Role::Admin, set, change.clone()).await {
            Ok((Put::Created, _)) => tracing::info!(set, "created a set"),
            Ok((Put::Changed, _)) => tracing::info!(set, "changed a set's settings"),
            Ok(_) => {}
            Err(error) => return Err(CommandError::new(format!("the set {set:?}: {error}"))),
        }
    }
    Ok(())
}

/// Listens from this call on, so that a signal during start-up also ends in a clean stop.
fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("stopping: finishing the requests under way");
    })
}

fn start_logging(settings: &ServerSettings) {
    // Libraries may print keys at their lower levels.
    let levels = Targets::new()
        .with_target("firstseen", settings.log_level)
        .with_default(settings.log_level.min(LevelFilter::WARN));
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    let lines = match settings.log_format {
        LogFormat::Text if io::stderr().is_terminal() => lines.boxed(),
        LogFormat::Text => lines.with_ansi(false).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry()
        .with(lines)
        .with(levels)
        .init();
}
