//! What a seed decides beforehand. Each run and each round leaves most kinds of work and fault out,
//! so that the rest come often enough to meet.

use std::time::Duration;

use fastrand::Rng;

use crate::machine::Disk;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

pub fn one_in(rng: &mut Rng, tries: u32) -> bool {
    rng.u32(..tries) == 0
}

#[derive(Debug, Clone, Copy)]
pub struct Plan {
    pub rounds: u32,
    pub clients: usize,
    pub cores: usize,
    pub write_buffer: u64,
    pub index_memory: u64,
    pub filter: &'static str,
    pub disk_bytes: u64,
    preallocates: bool,
    max_open_files: usize,
    /// What follows the part that makes a key unique.
    pub key_padding: usize,
    pub payload_bytes: usize,
    /// The most by which the wall clock is ever wrong, in seconds.
    pub clock_jump: i64,
    /// Whether the run is one of small sizes and steady claims on a busy machine, in which filters
    /// are saved between the commits.
    pub has_checkpoints: bool,
}

impl Plan {
    pub fn draw(rng: &mut Rng) -> Self {
        let mut plan = Self {
            rounds: rng.u32(2..=4),
            clients: rng.usize(1..=3),
            cores: rng.usize(1..=16),
            write_buffer: pick(rng, &[4 * KIB, 16 * KIB, 64 * KIB, 256 * KIB, 4 * MIB]),
            index_memory: pick(rng, &[0, 64 * KIB, 4 * MIB, 4 * MIB]),
            filter: pick(rng, &["bloom", "bloom", "counting", "cuckoo"]),
            disk_bytes: pick(rng, &[4 * MIB, 6 * MIB, 256 * MIB]),
            preallocates: !one_in(rng, 4),
            max_open_files: pick(rng, &[64, 1024]),
            key_padding: pick(rng, &[0, 0, 40, 600]),
            payload_bytes: pick(rng, &[20, 300, 3000, 60_000]),
            clock_jump: pick(rng, &[0, 0, 0, 0, 30, 600, 7200]),
            has_checkpoints: one_in(rng, 8),
        };
        if plan.has_checkpoints {
            plan.write_buffer = KIB;
            plan.filter = "bloom";
            plan.disk_bytes = 256 * MIB;
            plan.key_padding = 0;
            plan.payload_bytes = 20;
        }
        // Only long keys or payloads fill a disk in a short run.
        if plan.is_disk_small() && plan.payload_bytes < 3000 {
            plan.key_padding = 1500;
        }
        // Each flush and merge takes several syncs, so tiny memtables get little data.
        if plan.key_padding > 100 || plan.payload_bytes > 300 {
            plan.write_buffer = plan.write_buffer.max(64 * KIB);
        }
        plan
    }

    pub fn is_disk_small(&self) -> bool {
        self.disk_bytes < 16 * MIB
    }

    pub fn disk(&self) -> Disk {
        Disk::new(self.disk_bytes, self.preallocates, self.max_open_files)
    }

    /// The most keys in a request.
    pub fn batch_keys(&self) -> usize {
        if self.has_checkpoints {
            return 20;
        }
        (200_000 / (self.key_padding + self.payload_bytes)).clamp(3, 120)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Claim,
    Queue,
    Retry,
    Race,
    Read,
    Remove,
    RemovePrefix,
    Reclaim,
    Ack,
    Fail,
    Requeue,
    EndLease,
    /// Begins an export or a backup, or reads on in it.
    Stream,
    ChangeFilter,
    DeleteSet,
    Rest,
}

/// What one client does in one round.
#[derive(Debug, Clone)]
pub struct Habits {
    pub steps: u32,
    /// An action is listed once for each share that it has.
    actions: Vec<Action>,
    /// The `ttl` of some or all of its claims.
    pub ttl: Option<Duration>,
    pub longest_pause: Duration,
}

impl Habits {
    pub fn draw(rng: &mut Rng, plan: Plan, is_first_round: bool) -> Self {
        use Action::*;
        let mut actions = Vec::new();
        // Rounds that only add fill the disk, and the others then start on a full one.
        let adds = is_first_round || rng.bool();
        let frees = !adds || one_in(rng, 3);
        let kinds: [(bool, &[Action], usize); 11] = [
            (adds && rng.bool(), &[Claim], 12),
            (adds && rng.bool(), &[Queue], 12),
            (frees && rng.bool(), &[Remove], 12),
            (frees && rng.bool(), &[Reclaim, Ack], 6),
            (frees && one_in(rng, 3), &[RemovePrefix], 1),
            (frees && one_in(rng, 8), &[DeleteSet], 1),
            (one_in(rng, 3), &[Reclaim, Fail, Requeue, EndLease], 2),
            (one_in(rng, 3), &[Race], 6),
            (one_in(rng, 2), &[Stream], 1),
            (one_in(rng, 4), &[ChangeFilter], 1),
            (true, &[Claim, Retry, Read, Rest], 1),
        ];
        for (is_chosen, kind, shares) in kinds {
            if is_chosen {
                actions.extend(kind.repeat(shares));
            }
        }
        let mut habits = Self {
            steps: rng.u32(20..120),
            actions,
            ttl: pick(rng, &[None, None, Some(1), Some(4), Some(60)]).map(Duration::from_secs),
            longest_pause: Duration::from_millis(pick(rng, &[1, 20, 200])),
        };
        if plan.has_checkpoints {
            habits.steps *= 2;
            habits.actions.extend([Claim; 100]);
        }
        habits
    }

    pub fn next_action(&self, rng: &mut Rng) -> Action {
        pick(rng, &self.actions)
    }
}
