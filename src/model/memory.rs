//! The one plan that divides a process's memory among its parts. docs/configuration.md shows it.
//!
//! Each part is counted at its worst, and whoever owns the part keeps to the figure.

use crate::util::Size;
use crate::{Error, Result};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// A connection's buffers, with the short body and the short answer that they hold uncharged.
const CONNECTION_BYTES: u64 = 96 * KIB;

/// What a scrape or a list of the sets builds for each set.
pub const LISTED_SET_BYTES: u64 = 6 * KIB;

/// A set's state and settings, and its part of one scrape. Its filter is counted apart.
const SET_BYTES: u64 = LISTED_SET_BYTES + 2 * KIB;

/// A request is charged twice its commit, so this keeps a commit well below the log's 4 GiB.
const LARGEST_REQUEST: u64 = 4 << 30;

/// What a scan can pin, in write buffers: two memtables with their hash slots.
const PINNED_BUFFERS: f64 = 2.5;

/// Two memtables, room to sort one, and what the rebuild of a filter pins.
const BUFFERS: f64 = 3.0 + PINNED_BUFFERS;

/// The finer settings that the operator has given. The plan chooses the others.
#[derive(Debug, Clone, Copy, Default)]
pub struct MemorySettings {
    pub total_filter_memory: Option<u64>,
    pub cache_memory: Option<u64>,
    pub write_buffer: Option<u64>,
    pub max_in_flight_bytes: Option<u64>,
    pub max_connections: Option<u64>,
    pub max_sets: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct MemoryPlan {
    pub total: u64,
    pub filters: u64,
    pub cache: u64,
    pub write_buffer: u64,
    pub indexes: u64,
    /// Of the page cache. The system takes these pages back when it needs them, so they cost nothing.
    pub mapped: u64,
    pub requests: RequestMemory,
    pub max_connections: u64,
    pub max_sets: u64,
    /// In all sets together. They are small enough to be part of the headroom.
    pub max_leases: u64,
}

/// What admission may give out, in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RequestMemory {
    /// For all requests under way.
    pub in_flight: usize,
    /// What one request may expand to. If that is more than its pool has, it runs alone there.
    pub largest: usize,
    /// For answers that wait for their readers, and for removals and counts that scan a set.
    pub answers: usize,
    /// For scrapes and lists of the sets.
    pub listings: usize,
    /// How many exports and backups may run at once.
    pub streams: usize,
}

/// One line of the plan: an amount of something, and the bytes that it costs.
#[derive(Clone, Copy)]
struct Part {
    /// The setting that gave the amount, which is then fixed.
    setting: Option<&'static str>,
    amount: u64,
    least: u64,
    cost_per_unit: f64,
}

impl Part {
    fn new(wanted: u64, least: u64, cost_per_unit: f64) -> Self {
        Self {
            setting: None,
            amount: wanted.max(least),
            least,
            cost_per_unit,
        }
    }

    fn set_by(self, setting: &'static str, given: Option<u64>) -> Self {
        given.map_or(self, |amount| Self {
            setting: Some(setting),
            amount,
            least: amount,
            ..self
        })
    }

    fn cost(&self) -> f64 {
        self.amount as f64 * self.cost_per_unit
    }

    fn least_cost(&self) -> f64 {
        self.least as f64 * self.cost_per_unit
    }
}

impl MemoryPlan {
    /// For a server, or a program that embeds the store. Fails if the settings cannot fit.
    pub fn new(total: u64, given: MemorySettings) -> Result<Self> {
        let draft = Draft::for_requests(total, given);
        draft.check()?;
        Ok(draft.fit())
    }

    /// With no finer settings. Where `total` is too small, each part gets its least.
    pub fn within(total: u64) -> Self {
        Draft::for_requests(total, MemorySettings::default()).fit()
    }

    /// For a command that works on a store one small batch at a time, and serves nobody.
    pub fn for_command(total: u64) -> Self {
        let mut draft = Draft::for_requests(total, MemorySettings::default());
        let [_, cache, write_buffer, _, serving @ ..] = &mut draft.parts;
        cache.amount = cache.amount.min(16 * MIB);
        *write_buffer = Part::new((total / 16).min(32 * MIB), write_buffer.least, BUFFERS);
        serving.iter_mut().for_each(|part| part.cost_per_unit = 0.0);
        draft.leave_the_rest_to_filters();
        draft.fit()
    }
}

struct Draft {
    total: u64,
    /// The program, its threads, the store's merges, the allocator's waste, the kernel's buffers,
    /// and a page cache to write through.
    headroom: u64,
    streams: u64,
    parts: [Part; 8],
}

impl Draft {
    fn for_requests(total: u64, given: MemorySettings) -> Self {
        let share = |divisor: u64, most: u64| (total / divisor).min(most);
        let streams = (total >> 30).clamp(1, 8);
        let buffers = BUFFERS + PINNED_BUFFERS * streams as f64;
        let largest = share(12, 80 * MIB).max(share(24, LARGEST_REQUEST));
        let for_sets = (total.saturating_sub(92 * MIB) / 4).min(48 * MIB);
        let sets = for_sets.max(total / 32) / SET_BYTES;
        let connections = total / 12 / CONNECTION_BYTES;
        let mut draft = Self {
            total,
            headroom: 20 * MIB + total / 16 + streams * MIB,
            streams,
            parts: [
                Part::new(0, MIB, 1.0),
                Part::new(share(16, 64 * MIB), 0, 1.0),
                Part::new(share(96, 32 * MIB), 256 * KIB, buffers),
                Part::new(total / 12, MIB, 1.0),
                // Half as much again holds answers.
                Part::new(share(16, 64 * MIB), MIB, 1.5),
                // As much again is its body, and the memtable that the one before it left.
                Part::new(largest, 8 * MIB, 2.0),
                Part::new(connections.min(2048), 16, CONNECTION_BYTES as f64),
                Part::new(sets.min(50_000), 64, SET_BYTES as f64),
            ],
        };
        draft.leave_the_rest_to_filters();
        let [filters, cache, buffer, _, in_flight, _, connections, sets] = &mut draft.parts;
        #[rustfmt::skip]
        let settings = [
            (filters, "total_filter_memory", given.total_filter_memory),
            (cache, "cache_memory", given.cache_memory),
            (buffer, "write_buffer", given.write_buffer),
            (in_flight, "max_in_flight_bytes", given.max_in_flight_bytes),
            (connections, "max_connections", given.max_connections),
            (sets, "max_sets", given.max_sets),
        ];
        for (part, name, amount) in settings {
            *part = part.set_by(name, amount);
        }
        draft
    }

    /// From an eighth to half of the memory.
    fn leave_the_rest_to_filters(&mut self) {
        let room = self.room();
        let [filters, others @ ..] = &mut self.parts;
        let rest = room - others.iter().map(Part::cost).sum::<f64>();
        filters.amount = (rest as u64)
            .clamp(self.total / 8, self.total / 2)
            .max(filters.least);
    }

    fn room(&self) -> f64 {
        self.total as f64 - self.headroom as f64
    }

    fn least_cost(&self) -> f64 {
        self.parts.iter().map(Part::least_cost).sum()
    }

    fn check(&self) -> Result<()> {
        if self.least_cost() <= self.room() {
            return Ok(());
        }
        let (mut given, mut rest) = (String::new(), self.headroom as f64);
        for part in &self.parts {
            match part.setting {
                Some(name) => given += &format!("`{name}` takes {}, ", Size(part.cost() as u64)),
                None => rest += part.least_cost(),
            }
        }
        let (total, rest) = (Size(self.total), Size(rest as u64));
        Err(Error::Invalid(if given.is_empty() {
            format!(
                "`memory` is {total}, and at least {rest} is needed: raise it, or the container's limit"
            )
        } else {
            format!(
                "{given}and all else takes at least {rest}, but `memory` is {total}: lower these \
                 settings or leave them out, or raise `memory`"
            )
        }))
    }

    /// If the parts cost too much, all that are not fixed shrink alike towards their least.
    fn fit(self) -> MemoryPlan {
        let (cost, least): (f64, _) = (self.parts.iter().map(Part::cost).sum(), self.least_cost());
        let kept = ((self.room() - least) / (cost - least).max(1.0)).clamp(0.0, 1.0);
        let shrink = |part: Part| part.least + ((part.amount - part.least) as f64 * kept) as u64;
        let [
            filters,
            cache,
            write_buffer,
            indexes,
            in_flight,
            largest,
            max_connections,
            max_sets,
        ] = self.parts.map(shrink);
        let bytes = |amount: u64| usize::try_from(amount).unwrap_or(usize::MAX);
        MemoryPlan {
            total: self.total,
            filters,
            cache,
            write_buffer,
            indexes,
            mapped: self.total / 4,
            requests: RequestMemory {
                in_flight: bytes(in_flight),
                largest: bytes(largest),
                answers: bytes(in_flight / 2),
                listings: bytes(max_sets.saturating_mul(LISTED_SET_BYTES)),
                streams: self.streams as usize,
            },
            max_connections,
            max_sets,
            max_leases: self.total / (32 * KIB),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What a plan may use at worst, added up from its public figures.
    fn worst(plan: MemoryPlan) -> u64 {
        let requests = plan.requests;
        let streams = requests.streams as u64;
        let store =
            plan.write_buffer * 11 / 2 + streams * (plan.write_buffer * 5 / 2 + MIB) + 8 * MIB;
        let requests = (requests.in_flight + requests.answers + 2 * requests.largest) as u64;
        let clients = plan.max_connections * CONNECTION_BYTES + plan.max_sets * SET_BYTES;
        plan.filters + plan.cache + plan.indexes + store + requests + clients
    }

    #[test]
    fn every_plan_leaves_headroom_and_keeps_what_was_given() {
        for total in (48..40_000).step_by(7).map(|size| size * MIB) {
            let cache_memory = (total >= 128 * MIB).then_some(total / 2);
            let given = MemorySettings {
                cache_memory,
                ..MemorySettings::default()
            };
            let plan = MemoryPlan::new(total, given).unwrap();
            assert!(cache_memory.is_none_or(|cache| cache == plan.cache));
            for plan in [plan, MemoryPlan::within(total)] {
                assert!(worst(plan) <= total - total / 16 - 11 * MIB, "{plan:?}");
            }
        }
    }

    #[test]
    fn the_documented_sizes_hold() {
        let large = MemoryPlan::within(16 << 30);
        assert_eq!(
            (large.filters, large.cache, large.write_buffer),
            (8 << 30, 64 * MIB, 32 * MIB)
        );
        assert_eq!(
            (large.requests.in_flight, large.max_connections),
            (64 << 20, 2048)
        );
        assert!(MemoryPlan::within(256 * MIB).max_sets > 5000);
        assert!(MemoryPlan::within(128 * MIB).filters > 12 * MIB);
    }
}
