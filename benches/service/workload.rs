//! The workloads, and which of them share a server.

use clap::ValueEnum;
use serde::Serialize;

use crate::options::Options;
use crate::plan::{Mix, Plan};
use crate::protocol::{Keys, Verb};
use crate::session::{BATCH, Phase};
use crate::urls::FIRST_ABSENT;

/// In the order in which they run.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Workload {
    Fresh,
    Crawl,
    #[value(name = "crawl-120")]
    #[serde(rename = "crawl-120")]
    Crawl120,
    #[value(name = "crawl-20")]
    #[serde(rename = "crawl-20")]
    Crawl20,
    Cold,
    Absent,
    Real,
    #[value(name = "real-1000")]
    #[serde(rename = "real-1000")]
    Real1000,
    Single,
    CrawlUrl,
    CrawlLease,
}

impl Workload {
    pub fn name(self) -> String {
        let value = self.to_possible_value().expect("no workload is hidden");
        value.get_name().to_owned()
    }

    /// Whether the two run one after the other on one server.
    pub fn shares_server(self, other: Self) -> bool {
        self.max(other) <= Self::Absent
    }

    /// What the peers run for comparison. They have no URL rules and no leases.
    pub fn for_peers(self) -> Self {
        match self {
            Self::CrawlUrl | Self::CrawlLease => Self::Crawl,
            other => other,
        }
    }

    pub fn is_real(self) -> bool {
        matches!(self, Self::Real | Self::Real1000)
    }

    /// Keys that the server must hold beforehand.
    pub fn history(self) -> u32 {
        match self {
            Self::Fresh | Self::Real | Self::Real1000 => 0,
            Self::Single => 100_000,
            _ => Self::Fresh.keys(),
        }
    }

    /// Enough to keep the fastest system busy for a second or more.
    pub fn keys(self) -> u32 {
        match self {
            Self::Fresh => 5_000_000,
            Self::Crawl | Self::CrawlUrl | Self::CrawlLease | Self::Real1000 => 6_000_000,
            Self::Crawl120 | Self::Cold | Self::Real => 3_000_000,
            Self::Crawl20 => 1_000_000,
            Self::Absent => 12_000_000,
            Self::Single => 300_000,
        }
    }

    /// The workload for a server that holds the keys below `known`.
    pub fn phase(self, keys: Keys, known: u32, options: &Options) -> Phase {
        let count = options.scaled(self.keys());
        let mixed = |mix, batch| Plan::mixed(mix, known, count, batch, options.seed);
        let plan = match (self, keys) {
            (Self::Real, Keys::Links(links)) => links.plan(count.min(links.count)),
            (_, Keys::Links(links)) => links.plan(count).recut(BATCH),
            (Self::Fresh, _) => Plan::sequence(known..known + count, BATCH),
            (Self::Absent, _) => Plan::sequence(FIRST_ABSENT..FIRST_ABSENT + count, BATCH),
            (Self::Cold, _) => mixed(Mix::COLD, BATCH),
            (Self::Crawl120, _) => mixed(Mix::CRAWL, 120),
            (Self::Crawl20, _) => mixed(Mix::CRAWL, 20),
            (Self::Single, _) => mixed(Mix::CRAWL, 1),
            _ => mixed(Mix::CRAWL, BATCH),
        };
        let mut phase = Phase::claim(self.name(), plan);
        // Pages differ in size along the site, so every system must get all of them.
        phase.limit = (!matches!(self, Self::Fresh | Self::Real)).then_some(options.time_limit);
        match self {
            Self::Absent => phase.verb = Verb::Check,
            Self::Single => phase.connections = 64,
            _ => {}
        }
        phase
    }
}
