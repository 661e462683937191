//! Each row of a table names a case, changes a quiet store, and gives the job that is then due.

use std::ops::RangeInclusive;

use super::CompactionJob::*;
use super::*;
use crate::lsm::LsmOptions;
use crate::lsm::compaction::crowding::Crowding;

const MIB: u64 = 1 << 20;
const TABLE_BYTES: u64 = 128 * MIB;
/// The most free disk that is not ample: 16 memtables.
const TIGHT: u64 = 16 * 16 * MIB;

type Now = Situation<'static>;
type Case = (&'static str, fn(&mut Now), Option<CompactionJob>);

/// Two sound runs on an ample disk, with nothing to do. Tables end at 1 MiB.
fn quiet() -> Now {
    Situation {
        runs: runs(&[MIB, 100 * MIB]),
        crowding: Crowding { runs: 2, limit: 64 },
        disk: Disk {
            free_bytes: TIGHT + 1,
            merge_room: TIGHT,
            is_running_out: false,
            table_bytes: TABLE_BYTES,
            has_retired_tables: false,
            options: LsmOptions {
                write_buffer: 16 * MIB,
                index_memory: 0,
                mapped_bytes: 0,
                threads: 2,
            },
        },
        tiers: &[],
        purge: None,
        scrub_frontier: None,
        is_scrub_due: false,
        wants_survey: false,
        is_survey_pause_over: true,
        is_bulk_load: false,
    }
}

/// Runs of these sizes, newest first, with ids down to 1. Each is one extent from "c" to "x".
fn runs(sizes: &[u64]) -> Vec<RunFacts<'static>> {
    let run = |(&bytes, id)| RunFacts {
        id,
        extents: vec![ExtentFacts {
            keys: Box::leak(Box::new(range("c", "x"))),
            bytes,
            is_cut: false,
            is_garbage: false,
            table: TableHealth::Sound,
            unreadable: Vec::new(),
        }],
    };
    let ids = (1..=sizes.len() as u64).rev();
    sizes.iter().zip(ids).map(run).collect()
}

fn range(start: &str, end: &str) -> KeyRange {
    start.into()..end.into()
}

fn tier(run_ids: RangeInclusive<u64>) -> Merge {
    let keys = keys::everything();
    Merge { run_ids, keys }
}

fn rewrite_of(id: u64) -> Option<CompactionJob> {
    Some(Rewrite(Merge {
        run_ids: id..=id,
        keys: range("c", "x"),
    }))
}

fn oldest(now: &mut Now) -> &mut ExtentFacts<'static> {
    &mut now.runs.last_mut().unwrap().extents[0]
}

fn damage_oldest(now: &mut Now, unreadable: KeyRange) {
    oldest(now).table = TableHealth::DamagedBlocks;
    oldest(now).unreadable = vec![unreadable];
}

fn purge_from(now: &mut Now, key: &str) {
    now.purge = Some(Box::leak(Box::new(Merge::purge(range(key, "z")))));
}

fn begin_three_tiers(now: &mut Now) {
    now.runs = runs(&[MIB; 12]);
    now.tiers = vec![tier(1..=4), tier(5..=8), tier(9..=12)].leak();
}

/// Checks the first job of a round, after `common` and then each case's own change.
fn check(common: fn(&mut Now), cases: &[Case]) {
    for (name, change, expected) in cases {
        let mut now = quiet();
        common(&mut now);
        change(&mut now);
        assert_eq!(next_job(&now, Stage::Garbage), *expected, "{name}");
    }
}

#[test]
#[rustfmt::skip]
fn garbage_readers_and_the_scrub() {
    check(|_| {}, &[
        ("nothing to do", |_| {}, None),
        ("no runs", |now| now.runs.clear(), None),
        ("a full disk alone", |now| now.disk.free_bytes = 0, None),
        ("garbage", |now| oldest(now).is_garbage = true, Some(DropGarbage)),
        ("readers, with disk to spare", |now| now.disk.has_retired_tables = true, None),
        ("the scrub", |now| now.is_scrub_due = true, Some(StepScrub)),
    ]);
    check(|now| { now.disk.free_bytes = 0; now.disk.has_retired_tables = true }, &[
        ("readers on a full disk", |_| {}, Some(WaitForReaders)),
        ("even a purge waits for them", |now| purge_from(now, "a"), Some(WaitForReaders)),
        ("garbage does not", |now| oldest(now).is_garbage = true, Some(DropGarbage)),
    ]);
}

#[test]
#[rustfmt::skip]
fn surveys() {
    let survey = |dead_one_in| Some(Survey { dead_one_in });
    check(|now| now.wants_survey = true, &[
        ("an ample disk", |_| {}, survey(3)),
        ("half as much free as used", |now| now.disk.free_bytes = TABLE_BYTES / 2, survey(3)),
        ("less than that", |now| now.disk.free_bytes = TABLE_BYTES / 2 - 1, survey(8)),
        ("a full disk", |now| now.disk.free_bytes = 0, survey(64)),
        ("a purge ends first", |now| purge_from(now, "a"), Some(StepPurge)),
    ]);
    check(|now| { now.wants_survey = true; now.is_survey_pause_over = false }, &[
        ("during the pause", |_| {}, None),
        ("a full disk cuts the pause short", |now| now.disk.free_bytes = 0, survey(64)),
    ]);
}

#[test]
#[rustfmt::skip]
fn rewrites_of_cut_tables() {
    check(|now| oldest(now).is_cut = true, &[
        ("a cut table", |_| {}, rewrite_of(1)),
        ("on a full disk too", |now| now.disk.free_bytes = 0, rewrite_of(1)),
        ("the newest run first", |now| now.runs[0].extents[0].is_cut = true, rewrite_of(2)),
        ("a purge is elsewhere", |now| purge_from(now, "d"), rewrite_of(1)),
        ("a purge has reached it", |now| purge_from(now, "c"), Some(StepPurge)),
        (
            "a tier has reached it",
            |now| now.tiers = vec![Merge { run_ids: 1..=2, keys: range("c", "z") }].leak(),
            Some(StepTiers { count: 1 }),
        ),
        ("the scrub has reached it", |now| now.scrub_frontier = Some(b"c"), None),
        (
            "a full disk does not wait for the scrub",
            |now| { now.scrub_frontier = Some(b"c"); now.disk.free_bytes = 0 },
            rewrite_of(1),
        ),
    ]);
}

#[test]
#[rustfmt::skip]
fn rewrites_of_damaged_tables() {
    check(|now| oldest(now).table = TableHealth::DamagedMetadata, &[
        ("a damaged index", |_| {}, rewrite_of(1)),
        ("on a full disk too", |now| now.disk.free_bytes = 0, rewrite_of(1)),
        ("even where a purge has reached it", |now| purge_from(now, "c"), rewrite_of(1)),
    ]);
    check(|now| { damage_oldest(now, range("f", "g")); oldest(now).is_cut = true }, &[
        ("a damaged block", |_| {}, rewrite_of(1)),
        ("just enough disk", |now| now.disk.free_bytes = TABLE_BYTES / 8 + 1, rewrite_of(1)),
        ("too little disk", |now| now.disk.free_bytes = TABLE_BYTES / 8, None),
        ("nothing is left to save", |now| damage_oldest(now, range("c", "x")), None),
    ]);
}

#[test]
#[rustfmt::skip]
fn many_runs() {
    let begin = |run_ids| Some(BeginTier(tier(run_ids)));
    check(|now| now.runs = runs(&[MIB, 3 * MIB, 9 * MIB, 27 * MIB, 81 * MIB]), &[
        ("unlike sizes", |now| now.crowding.runs = 47, None),
        ("near the limit, the smallest merge", |now| now.crowding.runs = 48, begin(2..=5)),
    ]);
    check(|now| now.runs = runs(&[MIB; 40]), &[
        ("the widest merge", |_| {}, begin(25..=40)),
        ("long blocks lower the limit", |now| now.crowding.limit = 12, begin(35..=40)),
    ]);
    check(|now| now.crowding.runs = 65, &[
        ("too many for a survey", |now| now.wants_survey = true, None),
        ("for a purge", |now| purge_from(now, "a"), None),
        ("for the scrub", |now| now.is_scrub_due = true, None),
    ]);
}

#[test]
#[rustfmt::skip]
fn new_tiers() {
    let begin = |run_ids| Some(BeginTier(tier(run_ids)));
    check(|_| {}, &[
        ("three runs", |now| now.runs = runs(&[MIB; 3]), None),
        ("two tables' worth", |now| now.runs = runs(&[MIB / 2; 4]), Some(MergeSmallTier(tier(1..=4)))),
        ("more than that", |now| now.runs = runs(&[MIB / 2 + 1; 4]), begin(1..=4)),
        ("a large run stays out", |now| now.runs = runs(&[MIB, MIB, MIB, MIB, 9 * MIB]), begin(2..=5)),
        ("tiny runs count alike", |now| now.runs = runs(&[1, 10, 100, 1000]), Some(MergeSmallTier(tier(1..=4)))),
    ]);
    check(|now| now.runs = runs(&[MIB; 4]), &[
        ("on a full disk too", |now| now.disk.free_bytes = 0, begin(1..=4)),
        ("a rewrite comes first", |now| oldest(now).is_cut = true, rewrite_of(1)),
        ("damage keeps its run in place", |now| damage_oldest(now, range("c", "x")), None),
        ("but not those above it", |now| { now.runs = runs(&[MIB; 5]); damage_oldest(now, range("c", "x")) }, begin(1..=5)),
        ("a bulk load waits for more", |now| now.is_bulk_load = true, None),
        ("but not on a tight disk", |now| { now.is_bulk_load = true; now.disk.free_bytes = TIGHT }, begin(1..=4)),
    ]);
    check(|now| now.runs = runs(&[MIB; 8]), &[
        ("a bulk load has enough", |now| now.is_bulk_load = true, begin(1..=8)),
        ("above a tier under way", |now| now.tiers = vec![tier(1..=4)].leak(), begin(5..=8)),
        ("too few above it", |now| now.tiers = vec![tier(1..=5)].leak(), Some(StepTiers { count: 1 })),
    ]);
}

#[test]
#[rustfmt::skip]
fn steps_of_merges_under_way() {
    let step = |count| Some(StepTiers { count });
    check(begin_three_tiers, &[
        ("one for each thread", |_| {}, step(2)),
        ("one at a time on a tight disk", |now| now.disk.free_bytes = TIGHT, step(1)),
        ("and on a full disk", |now| now.disk.free_bytes = 0, step(1)),
        ("before a purge", |now| { purge_from(now, "a"); now.disk.free_bytes = 1 }, step(1)),
        ("a purge has a full disk to itself", |now| { purge_from(now, "a"); now.disk.free_bytes = 0 }, Some(StepPurge)),
    ]);
}

#[test]
fn a_round_gives_each_kind_of_work_one_turn() {
    let round = |now: &Now| {
        let mut jobs = Vec::new();
        let mut stage = Some(Stage::Garbage);
        while let Some(job) = stage.and_then(|stage| next_job(now, stage)) {
            stage = job.next_stage();
            jobs.push(job);
        }
        jobs
    };
    let mut now = quiet();
    now.runs = runs(&[MIB; 8]);
    now.tiers = vec![tier(1..=4)].leak();
    now.wants_survey = true;
    now.is_scrub_due = true;
    oldest(&mut now).is_garbage = true;
    let survey = Survey { dead_one_in: 3 };
    let begin = BeginTier(tier(5..=8));
    let step = StepTiers { count: 1 };
    let expected = [DropGarbage, survey, begin.clone(), step.clone(), StepScrub];
    assert_eq!(round(&now), expected);

    // A purge holds back the survey and the scrub.
    purge_from(&mut now, "a");
    assert_eq!(round(&now), [DropGarbage, begin, step, StepPurge]);

    // A whole merge ends the round.
    oldest(&mut now).is_cut = true;
    assert_eq!(round(&now), [DropGarbage, rewrite_of(1).unwrap()]);
}

#[test]
fn steps_shrink_with_the_free_disk() {
    for (free_bytes, write_bytes, read_bytes, loan_bytes) in [
        (1024 * MIB, 16 * MIB, 256 * MIB, 18 * MIB),
        (32 * MIB, 4 * MIB, 64 * MIB, 6 * MIB),
        (0, 0, 16 * MIB, 2 * MIB),
    ] {
        let budget = step_budget(&Disk {
            free_bytes,
            ..quiet().disk
        });
        assert_eq!(budget.table_limit.bytes, MIB);
        assert_eq!(budget.write_bytes, write_bytes);
        assert_eq!(budget.read_bytes, read_bytes);
        assert_eq!(budget.loan_bytes, loan_bytes);
    }
}
