//! The list of settings. One entry makes a flag, a `FIRSTSEEN_*` variable and a key of the file.

use std::path::PathBuf;

use tracing::level_filters::LevelFilter;

use super::source::{SettingSource, variable};
use super::values::{Address, LogFormat, Names, Switch};
use crate::Result;
use crate::engine::DEFAULT_MAX_ATTEMPTS;
use crate::engine::redis::DEFAULT_STORE_TIMEOUT;
use crate::service::Limits;
use crate::util::{Count, Rate, Size, Span};

macro_rules! settings {
    (
        $flags:ident => $settings:ident
        with_default {$(
            #[doc = $doc:literal]
            $name:ident($($arg:tt)*): $kind:ty = $default:expr,
        )*}
        optional {$(
            #[doc = $optional_doc:literal]
            $optional:ident($($optional_arg:tt)*): $optional_kind:ty,
        )*}
    ) => {
        /// The settings that one source gives: the flags, the environment or the file.
        #[derive(Clone, Default, clap::Args)]
        pub struct $flags {
            $(
                #[arg(long, help = help($doc, stringify!($name), $default), $($arg)*)]
                pub $name: Option<$kind>,
            )*
            $(
                #[arg(long, help = help($optional_doc, stringify!($optional), ""))]
                #[arg($($optional_arg)*)]
                pub $optional: Option<$optional_kind>,
            )*
        }

        /// The settings of all sources, with the defaults. There is no `Debug`, because
        /// a store's URL may hold a password.
        #[derive(Clone, PartialEq)]
        pub struct $settings {
            $(#[doc = $doc] pub $name: $kind,)*
            $(#[doc = $optional_doc] pub $optional: Option<$optional_kind>,)*
        }

        impl $flags {
            /// The settings, as the file names them.
            pub const NAMES: &[&str] = &[$(stringify!($name),)* $(stringify!($optional),)*];

            pub(super) fn read(source: &SettingSource) -> Result<Self> {
                Ok(Self {
                    $($name: source.get(stringify!($name))?,)*
                    $($optional: source.get(stringify!($optional))?,)*
                })
            }

            /// Takes from `lower` each setting that is missing here.
            pub(super) fn over(self, lower: Self) -> Self {
                Self {
                    $($name: self.$name.or(lower.$name),)*
                    $($optional: self.$optional.or(lower.$optional),)*
                }
            }

            pub(super) fn or_defaults(self) -> $settings {
                $settings {
                    $($name: self.$name.unwrap_or_else(|| {
                        $default.to_string().parse().expect("a default is a valid value")
                    }),)*
                    $($optional: self.$optional,)*
                }
            }
        }
    };
}

pub const DEFAULT_ADDRESS: &str = "127.0.0.1:7331";

settings! {
    StoreFlags => StoreSettings
    with_default {
        /// The embedded store's folder, made if it is missing
        data_dir(value_name = "DIR", display_order = 0): PathBuf = "firstseen-data",
        /// How long a node of the shared store may take to answer
        store_timeout(value_name = "TIME", help_heading = "Shared store"): Span =
            Span(DEFAULT_STORE_TIMEOUT),
        /// Vouch that a store which hides its settings never evicts and persists before it replies
        store_assume_durable(
            value_name = "BOOL", num_args = 0..=1, require_equals = true,
            default_missing_value = "true", help_heading = "Shared store"
        ): Switch = "false",
    }
    optional {
        /// A shared store in place of a data folder: redis://, rediss:// or redis+cluster://
        store(value_name = "URL", display_order = 0): String,
        /// How many of a primary's replicas an answer waits for; all that have been in step if unset
        store_replicas(value_name = "N", help_heading = "Shared store"): u32,
        /// The pieces of each set, fixed at first start; 64 on a cluster and 1 otherwise if unset
        store_partitions(value_name = "N", help_heading = "Shared store"): u16,
        /// The id that the store must have, as logged at start-up; a restore gives it this id
        store_id(value_name = "ID", help_heading = "Shared store"): String,
        /// Serve a store that has lost the data with this id, so that its keys are new again
        store_start_afresh(value_name = "ID", help_heading = "Shared store"): String,
        /// A PEM client certificate, for a store that asks for one
        store_tls_cert(value_name = "FILE", help_heading = "Shared store"): PathBuf,
        /// That certificate's PEM private key
        store_tls_key(value_name = "FILE", help_heading = "Shared store"): PathBuf,
    }
}

settings! {
    ServerFlags => ServerSettings
    with_default {
        /// The address to listen on
        listen(value_name = "ADDR", display_order = 0): Address = DEFAULT_ADDRESS,
        /// How many attempts at a key may fail before it is set aside
        max_attempts(value_name = "N"): Count = DEFAULT_MAX_ATTEMPTS,

        /// Serve on an address other than loopback with no tokens
        allow_anonymous(
            value_name = "BOOL", num_args = 0..=1, require_equals = true,
            default_missing_value = "true", help_heading = "Access"
        ): Switch = "false",
        /// Dotted host names that a server with no tokens answers to
        allowed_hosts(value_name = "NAME,...", help_heading = "Access"): Names = "",
        /// Origins beside the server's own that browsers may send, as behind a proxy
        allowed_origins(value_name = "URL,...", help_heading = "Access"): Names = "",

        /// The longest key
        max_key_bytes(value_name = "SIZE", help_heading = "Limits"): Size =
            size(Limits::MAX_KEY_BYTES),
        /// The most keys in a request
        max_keys(value_name = "N", help_heading = "Limits"): Count = Limits::MAX_KEYS,
        /// The largest body of a request
        max_body_bytes(value_name = "SIZE", help_heading = "Limits"): Size = "16MiB",
        /// The largest payload of a key
        max_payload_bytes(value_name = "SIZE", help_heading = "Limits"): Size =
            size(Limits::MAX_PAYLOAD_BYTES),
        /// How long a request waits for memory before it gets a 503
        overload_timeout(value_name = "TIME", help_heading = "Limits"): Span = "5s",
        /// How long a connection stays open between requests; keep it above a load balancer's
        idle_timeout(value_name = "TIME", help_heading = "Limits"): Span = "75s",
        /// How long a connection's first byte, or a request's headers, may take to arrive
        header_timeout(value_name = "TIME", help_heading = "Limits"): Span = "20s",
        /// How long a request's body may take to arrive
        body_timeout(value_name = "TIME", help_heading = "Limits"): Span = "30s",
        /// How long a client may read nothing of an answer
        write_timeout(value_name = "TIME", help_heading = "Limits"): Span = "60s",
        /// How long requests under way get to finish after SIGTERM
        shutdown_timeout(value_name = "TIME", help_heading = "Limits"): Span = "5s",

        /// text or json
        log_format(value_name = "FORMAT", help_heading = "Logs"): LogFormat = "text",
        /// error, warn, info, or debug for a line for every request
        log_level(value_name = "LEVEL", help_heading = "Logs"): LevelFilter = "info",
    }
    optional {
        /// How many keys the filter of the set `default` is sized for, such as 100M
        capacity(value_name = "N", allow_negative_numbers = true): Count,
        /// The false-positive rate of the set `default`, such as 0.01 or 1%
        fpr(value_name = "P", allow_negative_numbers = true): Rate,
        /// The filter's memory in the set `default`, such as 50MB; also caps its growth
        filter_memory(value_name = "SIZE"): Size,

        /// The memory of the whole process; the container's or the machine's if unset
        memory(value_name = "SIZE", help_heading = "Memory"): Size,
        /// The most sets; fits --memory if unset
        max_sets(value_name = "N", help_heading = "Memory"): Count,
        /// The most open connections; fits --memory, up to 2048, if unset
        max_connections(value_name = "N", help_heading = "Memory"): Count,
        /// The memory for all requests under way; fits --memory, up to 64MiB, if unset
        max_in_flight_bytes(value_name = "SIZE", help_heading = "Memory"): Size,
        /// The limit on all filters together; up to half of --memory if unset
        total_filter_memory(value_name = "SIZE", help_heading = "Memory"): Size,
        /// The embedded store's cache of hot keys; fits --memory if unset
        cache_memory(value_name = "SIZE", help_heading = "Memory"): Size,
        /// How much the embedded store gathers before it writes a table; fits --memory if unset
        write_buffer(value_name = "SIZE", help_heading = "Memory"): Size,

        /// A file of worker tokens, one per line, in place of FIRSTSEEN_WORKER_TOKEN
        worker_token_file(value_name = "FILE", help_heading = "Access"): PathBuf,
        /// A file of admin tokens, one per line, in place of FIRSTSEEN_ADMIN_TOKEN
        admin_token_file(value_name = "FILE", help_heading = "Access"): PathBuf,
        /// A PEM certificate chain, which turns TLS on
        tls_cert(value_name = "FILE", help_heading = "Access"): PathBuf,
        /// The certificate's PEM private key
        tls_key(value_name = "FILE", help_heading = "Access"): PathBuf,
    }
}

fn help(doc: &str, name: &str, default: impl ToString) -> String {
    let help = format!("{} [env: {}]", doc.trim(), variable(name));
    match &*default.to_string() {
        "" => help,
        default => format!("{help} [default: {default}]"),
    }
}

/// Such as `16KiB`, for a size that is a whole number of its unit.
fn size(bytes: usize) -> String {
    Size(bytes as u64).to_string().replace(".0 ", "")
}
