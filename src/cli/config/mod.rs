//! The server's configuration: flags over `FIRSTSEEN_*` variables over the TOML file over defaults.

mod credentials;
mod settings;
mod source;
mod values;

use std::collections::BTreeMap;
use std::path::PathBuf;

pub use credentials::Credentials;
pub use settings::{Flags, NAMES, Settings};
pub use source::read_text;
use source::{Source, variable};
pub use values::{Address, LogFormat, Names, Switch};

use crate::engine::EngineOptions;
use crate::engine::redis::RedisOptions;
use crate::model::key::MAX_KEY_BYTES;
use crate::model::set::{DEFAULT_SET, SetChange};
use crate::{Error, Result};

pub struct Config {
    pub settings: Settings,
    /// What start-up puts to each set. `default` is always among them.
    pub sets: BTreeMap<String, SetChange>,
    flags: Flags,
}

impl Config {
    /// `file` is the `--config` flag, without which `FIRSTSEEN_CONFIG` may name one.
    pub fn load(flags: Flags, file: Option<PathBuf>) -> Result<Self> {
        let mut layers = vec![flags.clone(), Flags::read(&Source::Environment)?];
        let mut sets = BTreeMap::new();
        if let Some(path) = file.or(Source::Environment.get("config")?) {
            let source;
            (source, sets) = Source::file(&path)?;
            layers.push(Flags::read(&source)?);
        }
        let settings = merge(layers)?;
        check(&settings)?;

        let default: &mut SetChange = sets.entry(DEFAULT_SET.to_owned()).or_default();
        default.capacity = settings.capacity.or(default.capacity);
        default.fpr = settings.fpr.or(default.fpr);
        default.memory = settings.filter_memory.or(default.memory);
        Ok(Self {
            settings,
            sets,
            flags,
        })
    }
}

impl Default for Settings {
    fn default() -> Self {
        Flags::default().or_defaults()
    }
}

impl Settings {
    pub fn redis_options(&self) -> RedisOptions {
        RedisOptions {
            replicas: self.store_replicas,
            partitions: self.store_partitions,
            assume_durable: self.store_assume_durable.0,
            timeout: self.store_timeout.0,
        }
    }

    pub fn engine_options(&self) -> EngineOptions {
        let defaults = EngineOptions::default();
        EngineOptions {
            total_filter_memory: (self.total_filter_memory)
                .map_or(defaults.total_filter_memory, |size| size.0),
            cache_memory: (self.cache_memory).map_or(defaults.cache_memory, |size| size.0),
            write_buffer: (self.write_buffer).map_or(defaults.write_buffer, |size| size.0),
            max_attempts: self.max_attempts.0.try_into().unwrap_or(u32::MAX),
            ..defaults
        }
    }
}

/// Variables that look like settings and are none, which are probably typing mistakes.
pub fn unknown_variables() -> Vec<String> {
    let others = ["config", "worker_token", "admin_token", "server", "ca_file"];
    let known: Vec<_> = NAMES.iter().chain(&others).map(|n| variable(n)).collect();
    std::env::vars_os()
        .filter_map(|(name, _)| name.into_string().ok())
        .filter(|name| name.starts_with("FIRSTSEEN_") && !known.contains(name))
        .collect()
}

/// `layers` start with the strongest.
fn merge(layers: Vec<Flags>) -> Result<Settings> {
    let mut merged = Flags::default();
    for mut layer in layers {
        // These two are one choice, which the strongest layer that names either makes.
        if merged.data_dir.is_some() || merged.store.is_some() {
            (layer.data_dir, layer.store) = (None, None);
        } else if layer.data_dir.is_some() && layer.store.is_some() {
            return invalid("`data_dir` and `store` are both set: keep one");
        }
        merged = merged.over(layer);
    }
    Ok(merged.or_defaults())
}

fn check(settings: &Settings) -> Result<()> {
    let write_buffer = settings.engine_options().write_buffer;
    let ranges = [
        ("write_buffer", write_buffer, 4 << 10, 1 << 30),
        (
            "max_key_bytes",
            settings.max_key_bytes.0,
            1,
            MAX_KEY_BYTES as u64,
        ),
        ("max_keys", settings.max_keys.0, 1, 10_000_000),
        ("max_body_bytes", settings.max_body_bytes.0, 16, 1 << 30),
        (
            "max_payload_bytes",
            settings.max_payload_bytes.0,
            1,
            1 << 20,
        ),
        ("max_connections", settings.max_connections.0, 1, 1_000_000),
        (
            "max_in_flight_bytes",
            settings.max_in_flight_bytes.0,
            1 << 10,
            1 << 40,
        ),
        ("max_attempts", settings.max_attempts.0, 1, u32::MAX.into()),
    ];
    for (name, value, least, most) in ranges {
        if !(least..=most).contains(&value) {
            return invalid(format!(
                "`{name}` is {value}, and must be from {least} to {most}"
            ));
        }
    }
    if settings.data_dir.as_os_str().is_empty() {
        return invalid("`data_dir` is empty: name a folder");
    }
    if settings.tls_cert.is_some() != settings.tls_key.is_some() {
        return invalid("`tls_cert` and `tls_key` go together: set both or neither");
    }
    if let Some(host) = (settings.allowed_hosts.0.iter()).find(|h| h.contains([':', '/', '*'])) {
        return invalid(format!(
            "`allowed_hosts` holds {host:?}: write whole names with no port, such as dedup.example"
        ));
    }
    let is_origin = |text: &str| {
        url::Url::parse(text).is_ok_and(|url| url.origin().ascii_serialization() == text)
    };
    if let Some(origin) = settings.allowed_origins.0.iter().find(|o| !is_origin(o)) {
        return invalid(format!(
            "`allowed_origins` holds {origin:?}: write origins as browsers send them, in lower \
             case and with no path, such as https://dedup.example"
        ));
    }
    Ok(())
}

fn invalid<T>(message: impl Into<String>) -> Result<T> {
    Err(Error::Invalid(message.into()))
}
