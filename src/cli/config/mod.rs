//! The server's configuration: flags over `FIRSTSEEN_*` variables over the TOML file over defaults.

mod credentials;
pub mod process;
mod settings;
mod source;
mod values;

use std::collections::BTreeMap;
use std::path::PathBuf;

pub use settings::{DEFAULT_ADDRESS, ServerFlags, ServerSettings, StoreFlags, StoreSettings};
pub use source::read_text;
use source::{ConfigFile, SettingSource, invalid, variable};
pub use values::{Address, LogFormat, named};

use crate::Result;
use crate::engine::EngineOptions;
use crate::engine::redis::RedisOptions;
use crate::lsm::WRITE_BUFFER;
use crate::model::memory::{MemoryPlan, MemorySettings};
use crate::model::sizing::Sizing;
use crate::model::{DEFAULT_SET, MAX_KEY_BYTES, MAX_PAYLOAD_BYTES, SetChange};
use crate::server::{Credentials, ServerOptions};
use crate::service::Limits;

pub struct Config {
    pub server: ServerSettings,
    pub store: StoreSettings,
    /// Whether any source names a data folder or a shared store.
    pub names_a_store: bool,
    /// What start-up puts to each set. `default` is always among them.
    pub sets: BTreeMap<String, SetChange>,
    /// The flags alone, since a token file that a flag names wins over a token variable.
    flags: ServerFlags,
}

impl Config {
    /// `file` is the `--config` flag, without which `FIRSTSEEN_CONFIG` may name one.
    pub fn load(
        flags: ServerFlags,
        store_flags: StoreFlags,
        file: Option<PathBuf>,
    ) -> Result<Self> {
        let mut sources = vec![SettingSource::Environment];
        let mut sets = BTreeMap::new();
        if let Some(path) = file.or(SettingSource::Environment.get("config")?) {
            let file = ConfigFile::read(&path, &names())?;
            sources.push(file.settings);
            sets = file.sets;
        }

        let mut server = flags.clone();
        let mut store = choose_store(StoreFlags::default(), store_flags)?;
        for source in &sources {
            server = server.over(ServerFlags::read(source)?);
            store = choose_store(store, StoreFlags::read(source)?)?;
        }
        let names_a_store = store.data_dir.is_some() || store.store.is_some();
        let server = server.or_defaults();
        let store = store.or_defaults();
        check_ranges(&server)?;
        check_paths_and_ids(&server, &store)?;
        check_access(&server)?;

        let default: &mut SetChange = sets.entry(DEFAULT_SET.to_owned()).or_default();
        default.capacity = server.capacity.or(default.capacity);
        default.fpr = server.fpr.or(default.fpr);
        default.memory = server.filter_memory.or(default.memory);
        Ok(Self {
            server,
            store,
            names_a_store,
            sets,
            flags,
        })
    }

    /// Divides the memory of a server. Fails if the settings cannot fit in it.
    pub fn memory_plan(&self) -> Result<MemoryPlan> {
        let server = &self.server;
        let total = process::memory(server.memory);
        let mut given = MemorySettings {
            total_filter_memory: server.total_filter_memory.map(|size| size.0),
            cache_memory: server.cache_memory.map(|size| size.0),
            write_buffer: server.write_buffer.map(|size| size.0),
            max_in_flight_bytes: server.max_in_flight_bytes.map(|size| size.0),
            max_connections: server.max_connections.map(|count| count.0),
            max_sets: server.max_sets.map(|count| count.0),
        };
        let plan = MemoryPlan::new(total, given)?;
        let asked = self.filter_bytes();
        if asked <= plan.filters || given.total_filter_memory.is_some() {
            return Ok(plan);
        }

        // The other parts shrink to fit the filters that the configuration asks for, if they can.
        given.total_filter_memory = Some(asked.saturating_add(asked / 16));
        Ok(MemoryPlan::new(total, given).unwrap_or(plan))
    }

    /// What the sets that are configured with a size start with.
    fn filter_bytes(&self) -> u64 {
        let specs = self
            .sets
            .iter()
            .filter_map(|(name, set)| Some(set.create(name).ok()?.filter));
        let sizings = specs.filter(|spec| spec.is_sized()).flat_map(Sizing::of);
        sizings.fold(0, |sum, sizing| sizing.layout.bytes.saturating_add(sum))
    }

    pub fn credentials(&self) -> Result<Credentials> {
        credentials::load(&self.server, &self.flags)
    }
}

impl StoreSettings {
    pub fn redis_options(&self) -> RedisOptions {
        RedisOptions {
            replicas: self.store_replicas,
            partitions: self.store_partitions,
            assume_durable: self.store_assume_durable.0,
            timeout: self.store_timeout.0,
            id: self.store_id.clone(),
            start_afresh: self.store_start_afresh.clone(),
            identity: self.store_tls_cert.clone().zip(self.store_tls_key.clone()),
        }
    }
}

impl ServerSettings {
    pub fn limits(&self) -> Limits {
        Limits {
            max_key_bytes: self.max_key_bytes.0 as usize,
            max_payload_bytes: self.max_payload_bytes.0 as usize,
            max_keys: self.max_keys.0 as usize,
            overload_timeout: self.overload_timeout.0,
        }
    }

    pub fn server_options(&self, plan: MemoryPlan) -> ServerOptions {
        ServerOptions {
            max_connections: plan.max_connections,
            max_body_bytes: self.max_body_bytes.0,
            idle_timeout: self.idle_timeout.0,
            header_timeout: self.header_timeout.0,
            body_timeout: self.body_timeout.0,
            write_timeout: self.write_timeout.0,
            shutdown_timeout: self.shutdown_timeout.0,
        }
    }

    pub fn engine_options(&self, plan: MemoryPlan) -> EngineOptions {
        EngineOptions {
            max_attempts: self.max_attempts.0.try_into().unwrap_or(u32::MAX),
            ..EngineOptions::of(plan)
        }
    }
}

/// Every setting, as the file names it.
pub fn names() -> Vec<&'static str> {
    [StoreFlags::NAMES, ServerFlags::NAMES].concat()
}

/// Variables that look like settings and are none, which are probably typing mistakes.
pub fn unknown_variables() -> Vec<String> {
    let others = ["config", "worker_token", "admin_token", "server", "ca_file"];
    let known: Vec<_> = names().iter().chain(&others).map(|n| variable(n)).collect();
    std::env::vars_os()
        .filter_map(|(name, _)| name.into_string().ok())
        .filter(|name| name.starts_with("FIRSTSEEN_") && !known.contains(name))
        .collect()
}

/// `data_dir` and `store` are one choice, which the strongest source that names either makes.
fn choose_store(stronger: StoreFlags, mut weaker: StoreFlags) -> Result<StoreFlags> {
    if stronger.data_dir.is_some() || stronger.store.is_some() {
        weaker.data_dir = None;
        weaker.store = None;
    } else if weaker.data_dir.is_some() && weaker.store.is_some() {
        return invalid("`data_dir` and `store` are both set: keep one");
    }
    Ok(stronger.over(weaker))
}

fn check_ranges(settings: &ServerSettings) -> Result<()> {
    #[rustfmt::skip]
    let ranges = [
        ("write_buffer", settings.write_buffer.map(|size| size.0), WRITE_BUFFER),
        ("max_key_bytes", Some(settings.max_key_bytes.0), 1..=MAX_KEY_BYTES as u64),
        ("max_keys", Some(settings.max_keys.0), 1..=10_000_000),
        ("max_body_bytes", Some(settings.max_body_bytes.0), 16..=1 << 30),
        ("max_payload_bytes", Some(settings.max_payload_bytes.0), 1..=MAX_PAYLOAD_BYTES as u64),
        ("max_connections", settings.max_connections.map(|count| count.0), 1..=1_000_000),
        ("max_in_flight_bytes", settings.max_in_flight_bytes.map(|size| size.0), 1 << 10..=1 << 40),
        ("max_sets", settings.max_sets.map(|count| count.0), 1..=10_000_000),
        ("max_attempts", Some(settings.max_attempts.0), 1..=u32::MAX.into()),
    ];
    for (name, value, range) in ranges {
        if let Some(value) = value
            && !range.contains(&value)
        {
            let (least, most) = range.into_inner();
            return invalid(format!(
                "`{name}` is {value}, and must be from {least} to {most}"
            ));
        }
    }
    Ok(())
}

fn check_paths_and_ids(settings: &ServerSettings, store: &StoreSettings) -> Result<()> {
    if store.data_dir.as_os_str().is_empty() {
        return invalid("`data_dir` is empty: name a folder");
    }
    if settings.tls_cert.is_some() != settings.tls_key.is_some() {
        return invalid("`tls_cert` and `tls_key` go together: set both or neither");
    }
    if store.store_tls_cert.is_some() != store.store_tls_key.is_some() {
        return invalid("`store_tls_cert` and `store_tls_key` go together: set both or neither");
    }
    if store.store_id.as_ref().is_some_and(String::is_empty) {
        return invalid("`store_id` is empty: give the id that firstseen logs, or leave it out");
    }
    Ok(())
}

fn check_access(settings: &ServerSettings) -> Result<()> {
    let hosts = &settings.allowed_hosts.0;
    if let Some(host) = hosts.iter().find(|host| host.contains([':', '/', '*'])) {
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
