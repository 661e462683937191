//! The compactor.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::merge_step::Merge;
use super::scrub::Scrub;
use super::{survey, tiers};
use crate::lsm::encoding::keys;
use crate::lsm::run::extents::{self, Extent, Run};
use crate::lsm::state::State;
use crate::util::in_parallel;
use crate::{Error, Result};

const PAUSE: Duration = Duration::from_secs(1);
/// The longest time between the flushes of a bulk load.
const BULK_GAP: Duration = Duration::from_millis(500);
const READERS_PAUSE: Duration = Duration::from_millis(10);
const RECHECK: Duration = Duration::from_secs(10);

/// The pause after a survey is this many times as long as the survey, up to `LONGEST_SURVEY_PAUSE`.
const SURVEY_PAUSES: u32 = 25;
const LONGEST_SURVEY_PAUSE: Duration = Duration::from_secs(20);

pub fn compact_until_closed(state: &State) {
    let mut compactor = Compactor {
        state,
        tiers: Vec::new(),
        purges: VecDeque::new(),
        scrub: Scrub::new(),
        next_survey: Instant::now(),
        next_recheck: Instant::now(),
    };
    while state.check_open().is_ok() {
        let (began, known_damage) = (Instant::now(), extents::unreadable_ranges(&state.runs()));
        let outcome = compactor.round();
        // The next round goes around a damaged block that this one has found.
        let is_new_damage = |error: &Error| {
            matches!(error, Error::Damaged { .. })
                && extents::unreadable_ranges(&state.runs()) != known_damage
        };
        let outcome = outcome.or_else(|error| is_new_damage(&error).then_some(true).ok_or(error));

        let mut work = state.background.lock();
        let failure = outcome.clone().err().filter(|_| state.check_open().is_ok());
        if let Some(error) = failure.as_ref().filter(|_| work.merge_failure.is_none()) {
            tracing::warn!("merging tables failed and will be retried: {error}");
        }
        work.is_merging =
            failure.is_none() && !compactor.tiers.is_empty() && !waits_for_readers(state);
        work.is_freeing = outcome == Ok(true);
        work.merge_failure = failure;
        state.changed.notify_all();
        let is_urgent = work.wants_survey && state.free_disk() == 0;
        match outcome {
            Err(_) => state.pause(&mut work, PAUSE),
            Ok(false) if !is_urgent && state.check_open().is_ok() => {
                let until = compactor.scrub.due().min(Instant::now() + PAUSE);
                let bulk_end = work.last_flush.map(|last| last + BULK_GAP);
                let until = bulk_end
                    .filter(|&end| end > began)
                    .map_or(until, |end| end.min(until));
                state.changed.wait_until(&mut work, until);
            }
            Ok(_) => {}
        }
    }
}

/// The reserve covers a merge only if each step's inputs are gone before the next.
fn waits_for_readers(state: &State) -> bool {
    state.free_disk() == 0 && state.has_retired_tables()
}

struct Compactor<'a> {
    state: &'a State,
    /// Each one's runs are newer than those of the one before.
    tiers: Vec<Merge>,
    purges: VecDeque<Merge>,
    scrub: Scrub,
    next_survey: Instant,
    next_recheck: Instant,
}

#[derive(PartialEq, Eq)]
enum Step {
    None,
    Taken,
    /// A whole merge, after which another may be due before anything else.
    Finished,
}

impl Compactor<'_> {
    /// Returns whether it found work.
    fn round(&mut self) -> Result<bool> {
        let state = self.state;
        let mut has_worked = self.drop_garbage_tables()?;
        if waits_for_readers(state) {
            std::thread::sleep(READERS_PAUSE);
            return Ok(true);
        }
        self.survey_if_due();
        // Where the disk has no room for the one, the other may still make some.
        let others = self.step_tier_or_rewrite();
        if others == Ok(Step::Finished) {
            return Ok(true);
        }
        if let Some(purge) = self.purges.front_mut() {
            purge.step(state)?;
            self.purges.retain(|purge| !purge.is_done());
            has_worked = true;
        }
        has_worked |= others? == Step::Taken;
        if self.purges.is_empty() {
            self.purges.extend(self.scrub.step(state).map(Merge::purge));
        }
        if Instant::now() >= self.next_recheck {
            extents::extents(&state.runs()).for_each(|extent| extent.table.recheck_blocks());
            self.next_recheck = Instant::now() + RECHECK;
        }
        state.load_indexes();
        Ok(has_worked || !self.purges.is_empty())
    }

    /// Takes a step of a rewrite or a tier. Small ones are finished at once.
    fn step_tier_or_rewrite(&mut self) -> Result<Step> {
        let state = self.state;
        if let Some(rewrite) = self.next_rewrite() {
            return rewrite.finish(state).map(|()| Step::Finished);
        }
        match self.next_tier() {
            Some((small, bytes)) if bytes <= 2 * state.table_limit().bytes => {
                return small.finish(state).map(|()| Step::Finished);
            }
            large => self.tiers.extend(large.map(|(tier, _)| tier)),
        }
        // Each merge under way takes room, so on a full disk purges go on alone.
        let has_turn = self.purges.is_empty() || state.free_disk() > 0;
        if self.tiers.is_empty() || !has_turn {
            return Ok(Step::None);
        }
        // They have no run in common.
        let threads = if state.has_ample_disk() {
            state.options.threads
        } else {
            1
        };
        let stepped = in_parallel(self.tiers.iter_mut().rev().take(threads), |tier| {
            tier.step(state)
        });
        self.tiers.retain(|tier| !tier.is_done());
        stepped.map(|_| Step::Taken)
    }

    /// Tables that hold only garbage are deleted unread.
    fn drop_garbage_tables(&self) -> Result<bool> {
        let (state, garbage) = (self.state, self.state.garbage());
        let is_garbage = |extent: &Extent| garbage.covers(&extent.keys.start, &extent.keys.end);
        if !extents::extents(&state.runs()).any(is_garbage) {
            return Ok(false);
        }
        let drop_them = |runs: &mut Vec<Run>| {
            (runs.iter_mut()).for_each(|run| run.extents.retain(|extent| !is_garbage(extent)));
        };
        state.borrow_reserve(0, || state.install(None, drop_them))?;
        Ok(true)
    }

    fn survey_if_due(&mut self) {
        let (state, began) = (self.state, Instant::now());
        let mut work = state.background.lock();
        let is_time = began >= self.next_survey || state.free_disk() == 0;
        if !(work.wants_survey && is_time && self.purges.is_empty()) {
            return;
        }
        (work.wants_survey, work.is_freeing) = (false, true);
        drop(work);
        self.purges
            .extend(survey::survey(state).into_iter().map(Merge::purge));
        // A sample can miss a range, so it looks again until it finds none.
        state.background.lock().wants_survey |= !self.purges.is_empty();
        let pause = (SURVEY_PAUSES * began.elapsed()).min(LONGEST_SURVEY_PAUSE);
        self.next_survey = Instant::now() + pause;
    }

    /// Passes over the tables that a merge under way is about to use up.
    fn next_rewrite(&self) -> Option<Merge> {
        let merges = self.tiers.iter().chain(self.purges.front());
        let scrub = self.scrub.frontier().filter(|_| self.state.free_disk() > 0);
        let frontiers = Vec::from_iter(merges.map(|merge| &merge.keys.start).chain(scrub));
        // A table with a damaged block stays on the disk beside its copy.
        let has_room = self.state.free_disk() > self.state.footprint().table_bytes / 8;
        let is_due = |extent: &&Extent| {
            if extent.table.has_lost_blocks() {
                return has_room && !extent.unreadable_ranges().contains(&extent.keys);
            }
            extent.table.has_flaws() || extent.is_cut && !frontiers.contains(&&extent.keys.start)
        };
        self.state.runs().iter().find_map(|run| {
            let keys = run.extents.iter().find(is_due)?.keys.clone();
            let runs = run.id..=run.id;
            Some(Merge { runs, keys })
        })
    }

    /// Also returns the size of its runs.
    fn next_tier(&self) -> Option<(Merge, u64)> {
        let runs = self.state.runs();
        let lost = extents::unreadable_ranges(&runs);
        let is_stuck = |extent: &&Extent| lost.iter().any(|it| keys::is_within(&extent.keys, it));
        let size = |run: &Run| {
            let movable = run.extents.iter().filter(|extent| !is_stuck(extent));
            movable.map(|extent| extent.bytes().max(1)).sum()
        };
        let is_free = |run: &&Run| self.tiers.last().is_none_or(|it| run.id > *it.runs.end());
        let sizes = Vec::from_iter(runs.iter().take_while(is_free).map(size));
        let last_flush = self.state.background.lock().last_flush;
        let is_bulk =
            last_flush.is_some_and(|last| last.elapsed() < BULK_GAP) && self.state.has_ample_disk();
        let width = if is_bulk {
            tiers::BULK_WIDTH
        } else {
            tiers::WIDTH
        };
        let group = tiers::choose(&sizes, self.state.options.write_buffer / 128, width)?;
        let merge = Merge {
            runs: runs[group.end - 1].id..=runs[group.start].id,
            keys: keys::everything(),
        };
        Some((merge, sizes[group].iter().sum()))
    }
}
