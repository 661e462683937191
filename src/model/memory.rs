//! The one plan that divides a process's memory among its parts. docs/configuration.md shows it.
//!
//! Each part is counted at its worst, and whoever owns the part keeps to the figure.

use crate::util::Size;
use crate::{Error, Result};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// A connection's buffers. They may hold a short body and a short answer, which are not charged to
/// the requests' memory.
const CONNECTION_BYTES: u64 = 96 * KIB;

/// What a scrape or a list of the sets builds for each set.
pub const LISTED_SET_BYTES: u64 = 6 * KIB;

/// A set's state and settings, and its part of one scrape. Its filter is counted apart.
const SET_BYTES: u64 = LISTED_SET_BYTES + 2 * KIB;

/// The plan allows one open lease for each this many bytes of the total.
const MEMORY_PER_LEASE: u64 = 32 * KIB;

/// A request is charged twice its commit, so this keeps a commit well below the log's 4 GiB.
const LARGEST_REQUEST: u64 = 4 * GIB;

/// What a scan can pin, in write buffers: two memtables with their hash slots.
const PINNED_BUFFERS: f64 = 2.5;

/// What the store holds, in write buffers: two memtables, the memory to sort one, and what the
/// rebuild of a filter pins.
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

/// What each part of the process may use: bytes, or a count where the name starts with `max_`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct MemoryPlan {
    pub total: u64,
    pub filters: u64,
    pub cache: u64,
    pub write_buffer: u64,
    pub indexes: u64,
    /// How much of the store's files may be mapped. These pages are page cache, which the system
    /// takes back when it needs to, so they cost nothing.
    pub mapped: u64,
    pub requests: RequestMemory,
    pub max_connections: u64,
    pub max_sets: u64,
    /// The open leases of all sets together. They are small enough to be part of the headroom.
    pub max_leases: u64,
}

/// What admission may give out, in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RequestMemory {
    /// For all requests under way.
    pub in_flight: usize,
    /// What one request may expand to. A request that is larger than its pool runs alone there.
    pub largest: usize,
    /// For answers that wait for their readers, and for removals and counts that scan a set.
    pub answers: usize,
    /// For scrapes and lists of the sets.
    pub listings: usize,
    /// How many exports and backups may run at once.
    pub streams: usize,
}

impl MemoryPlan {
    /// The plan for a server, or a program that embeds the store. Fails if the settings cannot fit.
    pub fn new(total: u64, given: MemorySettings) -> Result<Self> {
        let draft = Draft::for_requests(total, given);
        draft.check()?;
        Ok(draft.fit())
    }

    /// The plan with no finer settings. Where `total` is too small, each part gets its least.
    pub fn within(total: u64) -> Self {
        Draft::for_requests(total, MemorySettings::default()).fit()
    }

    /// The plan for a command that works on a store one small batch at a time, and serves nobody.
    pub fn for_command(total: u64) -> Self {
        let mut draft = Draft::for_requests(total, MemorySettings::default());
        draft.cache.amount = draft.cache.amount.min(16 * MIB);
        draft.write_buffer = Allotment::of((total / 16).min(32 * MIB))
            .at_least(draft.write_buffer.least)
            .costing(BUFFERS);

        // The limits on serving remain, but nothing uses the memory behind them.
        draft.in_flight.cost_per_unit = 0.0;
        draft.largest_request.cost_per_unit = 0.0;
        draft.connections.cost_per_unit = 0.0;
        draft.sets.cost_per_unit = 0.0;

        draft.leave_the_rest_to_filters();
        draft.fit()
    }
}

/// One line of the plan: an amount of something, and the bytes that it costs.
#[derive(Clone, Copy)]
struct Allotment {
    /// The setting that gave the amount, which is then fixed.
    setting: Option<&'static str>,
    /// Bytes, or a number of connections or sets. It is never below `least`.
    amount: u64,
    /// How far the amount may shrink.
    least: u64,
    /// The bytes that each unit of the amount costs at worst.
    cost_per_unit: f64,
}

impl Allotment {
    /// An amount that costs a byte for each unit, and may shrink to nothing.
    fn of(amount: u64) -> Self {
        Self {
            setting: None,
            amount,
            least: 0,
            cost_per_unit: 1.0,
        }
    }

    fn at_least(self, least: u64) -> Self {
        Self {
            amount: self.amount.max(least),
            least,
            ..self
        }
    }

    fn costing(self, cost_per_unit: f64) -> Self {
        Self {
            cost_per_unit,
            ..self
        }
    }

    /// Fixes the amount, if the operator has given this setting.
    fn fix(&mut self, setting: &'static str, given: Option<u64>) {
        if let Some(amount) = given {
            self.setting = Some(setting);
            self.amount = amount;
            self.least = amount;
        }
    }

    fn cost(self) -> f64 {
        self.amount as f64 * self.cost_per_unit
    }

    fn least_cost(self) -> f64 {
        self.least as f64 * self.cost_per_unit
    }

    /// The least amount, and the fraction `kept` of what is above it.
    fn shrunk(self, kept: f64) -> u64 {
        self.least + ((self.amount - self.least) as f64 * kept) as u64
    }
}

/// What each part would like to have. Together they may cost more than there is.
struct Draft {
    total: u64,
    /// The program, its threads, the store's merges, the allocator's waste, the kernel's buffers,
    /// and a page cache to write through.
    headroom: u64,
    /// How many exports and backups may run at once.
    streams: u64,
    filters: Allotment,
    cache: Allotment,
    write_buffer: Allotment,
    indexes: Allotment,
    in_flight: Allotment,
    largest_request: Allotment,
    connections: Allotment,
    sets: Allotment,
}

impl Draft {
    fn for_requests(total: u64, given: MemorySettings) -> Self {
        let share = |divisor: u64, most: u64| (total / divisor).min(most);
        let streams = (total / GIB).clamp(1, 8);
        let largest_request = share(12, 80 * MIB).max(share(24, LARGEST_REQUEST));
        let connections = (total / 12 / CONNECTION_BYTES).min(2048);
        let bytes_for_sets = (total.saturating_sub(92 * MIB) / 4)
            .min(48 * MIB)
            .max(total / 32);
        let sets = (bytes_for_sets / SET_BYTES).min(50_000);

        let mut draft = Self {
            total,
            headroom: 20 * MIB + total / 16 + streams * MIB,
            streams,
            // The filters' amount is chosen below, from what the others leave.
            filters: Allotment::of(0).at_least(MIB),
            cache: Allotment::of(share(16, 64 * MIB)),
            // Each export or backup may pin memtables too.
            write_buffer: Allotment::of(share(96, 32 * MIB))
                .at_least(256 * KIB)
                .costing(BUFFERS + PINNED_BUFFERS * streams as f64),
            indexes: Allotment::of(total / 12).at_least(MIB),
            // The pool for answers is half as large again.
            in_flight: Allotment::of(share(16, 64 * MIB))
                .at_least(MIB)
                .costing(1.5),
            // As much again holds the request's body, and the memtable that the request before it
            // left.
            largest_request: Allotment::of(largest_request)
                .at_least(8 * MIB)
                .costing(2.0),
            connections: Allotment::of(connections)
                .at_least(16)
                .costing(CONNECTION_BYTES as f64),
            sets: Allotment::of(sets).at_least(64).costing(SET_BYTES as f64),
        };
        draft.leave_the_rest_to_filters();
        draft.fix(given);
        draft
    }

    /// Fixes each amount that the operator has given.
    fn fix(&mut self, given: MemorySettings) {
        self.filters
            .fix("total_filter_memory", given.total_filter_memory);
        self.cache.fix("cache_memory", given.cache_memory);
        self.write_buffer.fix("write_buffer", given.write_buffer);
        self.in_flight
            .fix("max_in_flight_bytes", given.max_in_flight_bytes);
        self.connections
            .fix("max_connections", given.max_connections);
        self.sets.fix("max_sets", given.max_sets);
    }

    /// Gives the filters what the other parts leave, but from an eighth to half of the memory.
    fn leave_the_rest_to_filters(&mut self) {
        let others: f64 = self.all_but_filters().map(Allotment::cost).sum();
        let rest = (self.available() - others) as u64;
        self.filters.amount = rest
            .clamp(self.total / 8, self.total / 2)
            .max(self.filters.least);
    }

    fn all(&self) -> impl Iterator<Item = Allotment> {
        std::iter::once(self.filters).chain(self.all_but_filters())
    }

    fn all_but_filters(&self) -> impl Iterator<Item = Allotment> {
        [
            self.cache,
            self.write_buffer,
            self.indexes,
            self.in_flight,
            self.largest_request,
            self.connections,
            self.sets,
        ]
        .into_iter()
    }

    /// The bytes to divide. This is negative if even the headroom does not fit.
    fn available(&self) -> f64 {
        self.total as f64 - self.headroom as f64
    }

    fn least_cost(&self) -> f64 {
        self.all().map(Allotment::least_cost).sum()
    }

    /// Fails if the parts do not fit even at their least, and names the settings that are to blame.
    fn check(&self) -> Result<()> {
        if self.least_cost() <= self.available() {
            return Ok(());
        }

        let mut given = String::new();
        let mut rest = self.headroom as f64;
        for part in self.all() {
            match part.setting {
                Some(name) => given += &format!("`{name}` takes {}, ", Size(part.cost() as u64)),
                None => rest += part.least_cost(),
            }
        }
        let total = Size(self.total);
        let rest = Size(rest as u64);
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

    /// Makes the plan. If the parts cost too much, all that are not fixed shrink by the same
    /// fraction towards their least.
    fn fit(self) -> MemoryPlan {
        let cost: f64 = self.all().map(Allotment::cost).sum();
        let least_cost = self.least_cost();
        let available_above_least = self.available() - least_cost;
        let wanted_above_least = (cost - least_cost).max(1.0);
        let kept = (available_above_least / wanted_above_least).clamp(0.0, 1.0);

        let in_flight = self.in_flight.shrunk(kept);
        let max_sets = self.sets.shrunk(kept);
        let to_usize = |bytes: u64| usize::try_from(bytes).unwrap_or(usize::MAX);
        MemoryPlan {
            total: self.total,
            filters: self.filters.shrunk(kept),
            cache: self.cache.shrunk(kept),
            write_buffer: self.write_buffer.shrunk(kept),
            indexes: self.indexes.shrunk(kept),
            mapped: self.total / 4,
            requests: RequestMemory {
                in_flight: to_usize(in_flight),
                largest: to_usize(self.largest_request.shrunk(kept)),
                answers: to_usize(in_flight / 2),
                listings: to_usize(max_sets.saturating_mul(LISTED_SET_BYTES)),
                streams: self.streams as usize,
            },
            max_connections: self.connections.shrunk(kept),
            max_sets,
            max_leases: self.total / MEMORY_PER_LEASE,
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
            let cache_memory = if total >= 128 * MIB {
                Some(total / 2)
            } else {
                None
            };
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
