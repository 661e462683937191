//! The compactor: one thread that asks the planner for jobs and does them. With cores and disk to
//! spare, it takes steps of several tier merges side by side.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::crowding::Crowding;
use super::planner::{self, CompactionJob, Stage};
use super::scrub::Scrub;
use super::situation::{Merge, Situation};
use super::{describe, merge_step, survey};
use crate::lsm::run::extents::{self, Run};
use crate::lsm::state::{Background, TreeState};
use crate::util::in_parallel;
use crate::{Error, Result};

/// The pause after a failed round, and the longest one after an idle round.
const PAUSE: Duration = Duration::from_secs(1);
/// The longest time between the flushes of a bulk load.
const BULK_GAP: Duration = Duration::from_millis(500);
const READERS_PAUSE: Duration = Duration::from_millis(10);
/// How often damaged blocks are read again, in case the fault has passed.
const RECHECK_PERIOD: Duration = Duration::from_secs(10);

/// The pause after a survey is this many times as long as the survey, up to `LONGEST_SURVEY_PAUSE`.
const SURVEY_PAUSES: u32 = 25;
const LONGEST_SURVEY_PAUSE: Duration = Duration::from_secs(20);

pub fn compact_until_closed(state: &TreeState) {
    let mut compactor = Compactor::new(state);
    while state.is_open() {
        let began = Instant::now();
        let outcome = compactor.round_around_damage();

        let mut background = state.background.lock();
        compactor.publish(&outcome, &mut background);
        match outcome {
            Ok(Round::Worked) => {}
            Ok(Round::Idle) => compactor.wait_for_work(began, &mut background),
            Err(_) => state.pause(&mut background, PAUSE),
        }
    }
}

struct Compactor<'a> {
    state: &'a TreeState,
    /// The tier merges under way. Each one's runs are newer than those of the one before.
    tiers: Vec<Merge>,
    /// The first purge is under way, and the others wait.
    purges: VecDeque<Merge>,
    scrub: Scrub,
    next_survey: Instant,
    next_recheck: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Round {
    /// It did work or left some, so the next round starts at once.
    Worked,
    Idle,
}

impl<'a> Compactor<'a> {
    fn new(state: &'a TreeState) -> Self {
        Self {
            state,
            tiers: Vec::new(),
            purges: VecDeque::new(),
            scrub: Scrub::new(),
            next_survey: Instant::now(),
            next_recheck: Instant::now(),
        }
    }

    /// A round that finds a new damaged block has not failed: the next one goes around the block.
    fn round_around_damage(&mut self) -> Result<Round> {
        let state = self.state;
        let unreadable = || extents::unreadable_ranges(&state.runs());
        let known = unreadable();
        match self.round() {
            Err(Error::Damaged { .. }) if unreadable() != known => Ok(Round::Worked),
            outcome => outcome,
        }
    }

    /// Does the job that is due at each stage, if any. Each is planned from a fresh description,
    /// since the job before it has changed the runs and the disk.
    fn round(&mut self) -> Result<Round> {
        use CompactionJob::{DropGarbage, MergeSmallTier, Rewrite, StepPurge, StepTiers};

        self.recheck_damage_if_due();
        let mut has_worked = false;
        let mut stage = Stage::Garbage;
        while let Some(job) = self.plan(stage) {
            if let Err(error) = self.run(&job) {
                // Another merge may have failed for lack of space, so still run the purge, which
                // may free some.
                if matches!(job, Rewrite(_) | MergeSmallTier(_) | StepTiers { .. })
                    && self.plan(Stage::Purge) == Some(StepPurge)
                {
                    self.step_purge()?;
                }
                return Err(error);
            }
            has_worked |= matches!(job, DropGarbage | StepTiers { .. } | StepPurge);
            match job.next_stage() {
                Some(next) => stage = next,
                None => return Ok(Round::Worked),
            }
        }

        self.state.load_missing_indexes();
        if has_worked || !self.purges.is_empty() {
            Ok(Round::Worked)
        } else {
            Ok(Round::Idle)
        }
    }

    /// The job holds no table, so a merge can delete its inputs as it goes.
    fn plan(&self, stage: Stage) -> Option<CompactionJob> {
        let disk = describe::disk(self.state);
        let background = self.state.background.lock();
        let garbage = background.garbage.clone();
        let wants_survey = describe::wants_survey(&background, &disk);
        let last_flush = background.last_flush;
        drop(background);

        let runs = self.state.runs();
        let now = Instant::now();
        let situation = Situation {
            runs: runs.iter().map(|it| describe::run(it, &*garbage)).collect(),
            crowding: Crowding::of(&runs, disk.options),
            disk,
            tiers: &self.tiers,
            purge: self.purges.front(),
            scrub_frontier: self.scrub.frontier(),
            is_scrub_due: now >= self.scrub.due(),
            wants_survey,
            is_survey_pause_over: now >= self.next_survey,
            is_bulk_load: last_flush.is_some_and(|last| now < last + BULK_GAP),
        };
        planner::next_job(&situation, stage)
    }

    fn run(&mut self, job: &CompactionJob) -> Result<()> {
        if *job != CompactionJob::StepScrub {
            self.state.background.lock().is_freeing = true;
        }
        match job {
            CompactionJob::DropGarbage => self.drop_garbage()?,
            CompactionJob::WaitForReaders => std::thread::sleep(READERS_PAUSE),
            CompactionJob::Survey { dead_one_in } => self.survey(*dead_one_in),
            CompactionJob::Rewrite(merge) | CompactionJob::MergeSmallTier(merge) => {
                merge_step::finish(self.state, merge.clone())?;
            }
            CompactionJob::BeginTier(merge) => self.begin_tier(merge.clone()),
            CompactionJob::StepTiers { count } => self.step_tiers(*count)?,
            CompactionJob::StepPurge => self.step_purge()?,
            CompactionJob::StepScrub => {
                if let Some(zone) = self.scrub.step(self.state) {
                    self.purges.push_back(Merge::purge(zone));
                }
            }
        }
        Ok(())
    }

    fn drop_garbage(&self) -> Result<()> {
        let state = self.state;
        let garbage = state.garbage();
        let drop_extents = |runs: &mut Vec<Run>| {
            for run in runs {
                run.extents
                    .retain(|extent| !garbage.covers(&extent.keys.start, &extent.keys.end));
            }
        };
        state.borrow_reserve(0, || state.install(None, drop_extents))
    }

    fn survey(&mut self, dead_one_in: u64) {
        let began = Instant::now();
        let mut background = self.state.background.lock();
        background.wants_survey = false;
        background.surveyed_one_in = dead_one_in;
        drop(background);

        let wasteful = survey::wasteful_ranges(self.state, dead_one_in);
        self.purges.extend(wasteful.into_iter().map(Merge::purge));

        // Sampling can miss a range, so surveys repeat until one finds nothing.
        self.state.background.lock().wants_survey |= !self.purges.is_empty();
        let pause = (SURVEY_PAUSES * began.elapsed()).min(LONGEST_SURVEY_PAUSE);
        self.next_survey = Instant::now() + pause;
    }

    fn begin_tier(&mut self, tier: Merge) {
        if let Some(older) = self.tiers.last() {
            assert!(
                older.run_ids.end() < tier.run_ids.start(),
                "tier merges step side by side, so they must have no run in common"
            );
        }
        self.tiers.push(tier);
    }

    fn step_tiers(&mut self, count: usize) -> Result<()> {
        let state = self.state;
        let newest = self.tiers.iter_mut().rev().take(count);
        let stepped = in_parallel(newest, |tier| merge_step::step(state, tier));
        // One merge may have ended although another has failed.
        self.tiers.retain(|tier| !tier.is_done());
        stepped?;
        Ok(())
    }

    fn step_purge(&mut self) -> Result<()> {
        if let Some(purge) = self.purges.front_mut() {
            merge_step::step(self.state, purge)?;
            self.purges.retain(|purge| !purge.is_done());
        }
        Ok(())
    }

    fn recheck_damage_if_due(&mut self) {
        if Instant::now() < self.next_recheck {
            return;
        }
        for extent in extents::extents(&self.state.runs()) {
            if extent.table.recheck_blocks() {
                // Surveys and purges have passed over the block's range.
                self.state.background.lock().wants_survey = true;
            }
        }
        self.next_recheck = Instant::now() + RECHECK_PERIOD;
    }

    /// Tells the flushes and commits that wait for the compactor how its round went.
    fn publish(&self, outcome: &Result<Round>, background: &mut Background) {
        // Closing the store interrupts a merge with an error, which is no failure.
        let failure = match outcome {
            Err(error) if self.state.is_open() => Some(error.clone()),
            _ => None,
        };
        if let Some(error) = &failure
            && background.merge_failure.is_none()
        {
            tracing::warn!("merging tables failed and will be retried: {error}");
        }
        background.is_merging = failure.is_none()
            && !self.tiers.is_empty()
            && !planner::must_wait_for_readers(&describe::disk(self.state));
        background.is_freeing = *outcome == Ok(Round::Worked);
        background.merge_failure = failure;
        self.state.changed.notify_all();
    }

    /// Sleeps until the store changes, or until time alone may have made a job due.
    fn wait_for_work(&self, round_began: Instant, background: &mut MutexGuard<'_, Background>) {
        let disk = describe::disk(self.state);
        let wants_survey = describe::wants_survey(background, &disk);
        if planner::is_survey_urgent(wants_survey, &disk) || !self.state.is_open() {
            return;
        }
        let mut until = self.scrub.due().min(Instant::now() + PAUSE);
        // When a bulk load ends, narrower tier merges become due.
        if let Some(last_flush) = background.last_flush
            && last_flush + BULK_GAP > round_began
        {
            until = until.min(last_flush + BULK_GAP);
        }
        self.state.changed.wait_until(background, until);
    }
}
