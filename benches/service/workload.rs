//! The workloads, and which of them share a server.

use clap::ValueEnum;
use serde::Serialize;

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
    Page,
    Cold,
    Absent,
    Real,
    #[value(name = "real-1000")]
    #[serde(rename = "real-1000")]
    Real1000,
    Single,
    Lone,
    CrawlUrl,
    CrawlLease,
    CrawlVersions,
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

    /// What the peers run for comparison. They have no URL rules, leases or versions.
    pub fn for_peers(self) -> Self {
        match self {
            Self::CrawlUrl | Self::CrawlLease | Self::CrawlVersions => Self::Crawl,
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
            Self::Single | Self::Lone => 100_000,
            _ => Self::Fresh.keys(),
        }
    }

    /// Enough to keep the fastest system busy for a second or more.
    pub fn keys(self) -> u32 {
        match self {
            Self::Fresh => 5_000_000,
            Self::Crawl
            | Self::CrawlUrl
            | Self::CrawlLease
            | Self::CrawlVersions
            | Self::Real1000 => 6_000_000,
            Self::Crawl120 | Self::Page | Self::Cold | Self::Real => 3_000_000,
            Self::Crawl20 => 1_000_000,
            Self::Absent => 12_000_000,
            Self::Single | Self::Lone => 300_000,
        }
    }
}
