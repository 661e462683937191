//! All that the status page needs for a refresh, in one answer that is small however many sets
//! there are. Only the page reads it.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::engine::Params;
use crate::service::{Role, Service};
use crate::util::Span;

const SHOWN_SETS: usize = 20;

#[derive(Deserialize)]
pub struct OverviewQuery {
    /// Part of a set's name.
    #[serde(default)]
    find: String,
}

/// The answer of `/status.json`. Its counts are totals over all sets.
#[derive(Serialize)]
pub struct Overview {
    sets: u64,
    /// How many sets the totals cover: fewer than `sets` until a slow store has answered for all.
    sets_read: usize,
    count: u64,
    claimed_new: u64,
    claimed_duplicate: u64,
    unfinished: u64,
    set_aside: u64,
    disk_used_bytes: u64,
    disk_free_bytes: u64,
    /// How many sets the search finds.
    found: usize,
    /// Some of the sets found, in order of name. An exact match is chosen first, then the sets that
    /// need attention, then the largest.
    shown: Vec<ShownSet>,
}

#[derive(Serialize)]
struct ShownSet {
    name: String,
    ttl: Option<Span>,
    #[serde(flatten)]
    params: Params,
}

pub async fn overview(service: &Service, role: Role, query: OverviewQuery) -> Result<Overview> {
    let (stats, mut sets) = service.monitor(role).await?;
    let sum = |of: fn(&Params) -> u64| sets.iter().map(|(_, params)| of(params)).sum();
    let mut overview = Overview {
        sets: stats.sets,
        sets_read: sets.len(),
        count: sum(|set| set.count),
        claimed_new: sum(|set| set.traffic.claimed_new),
        claimed_duplicate: sum(|set| set.traffic.claimed_duplicate),
        unfinished: sum(|set| set.leases.unfinished),
        set_aside: sum(|set| set.leases.set_aside),
        disk_used_bytes: stats.disk_bytes,
        disk_free_bytes: stats.disk_free_bytes,
        found: 0,
        shown: Vec::new(),
    };

    let find = query.find.trim().to_lowercase();
    sets.retain(|(name, _)| name.to_lowercase().contains(&find));
    overview.found = sets.len();

    sets.sort_by_cached_key(|(name, set)| {
        let is_exact = name.eq_ignore_ascii_case(&find);
        Reverse((is_exact, set.damage.len(), set.leases.set_aside, set.count))
    });
    sets.truncate(SHOWN_SETS);
    sets.sort_by(|(a, _), (b, _)| a.cmp(b));

    for (name, params) in sets {
        // The set may have been deleted since it was read.
        if let Ok(set) = service.set(role, &name).await {
            let ttl = set.info().ttl;
            overview.shown.push(ShownSet { name, ttl, params });
        }
    }
    Ok(overview)
}
