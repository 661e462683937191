//! The systems under test, and how each is started.

use serde::Serialize;

use crate::protocol::Protocol;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum System {
    Firstseen,
    /// Another build of firstseen, which `--baseline` names.
    Baseline,
    /// Redis with `appendfsync always`.
    Redis,
    /// Redis without persistence.
    RedisMemory,
    /// Valkey with `appendfsync always`.
    Valkey,
    /// Kvrocks, syncing each write.
    Kvrocks,
}

impl System {
    pub fn is_firstseen(self) -> bool {
        matches!(self, Self::Firstseen | Self::Baseline)
    }

    pub fn label(self) -> &'static str {
        match self {
            Self::Firstseen => "firstseen",
            Self::Baseline => "baseline",
            Self::Redis => "Redis",
            Self::RedisMemory => "Redis, no persistence",
            Self::Valkey => "Valkey",
            Self::Kvrocks => "Kvrocks",
        }
    }

    pub fn protocol(self) -> Protocol {
        match self {
            Self::Firstseen | Self::Baseline => Protocol::HTTP,
            // Outside a MULTI, Kvrocks syncs once for each key.
            _ => Protocol::RedisSet {
                multi: self == Self::Kvrocks,
            },
        }
    }

    /// What differs from the program's defaults.
    pub fn settings(self) -> &'static [&'static str] {
        match self {
            Self::Firstseen | Self::Baseline => &["serve", "--listen", "127.0.0.1:0"],
            Self::Redis | Self::Valkey => &[
                "--save",
                "",
                "--appendonly",
                "yes",
                "--appendfsync",
                "always",
            ],
            Self::RedisMemory => &["--save", "", "--appendonly", "no"],
            // By default it keeps hours of old logs for replicas, which would count as disk used.
            Self::Kvrocks => &[
                "--rocksdb.write_options.sync",
                "yes",
                "--rocksdb.wal_ttl_seconds",
                "0",
                "--rocksdb.wal_size_limit_mb",
                "0",
            ],
        }
    }
}
