//! What each key of one client's set may be.
//!
//! A request that fails may or may not have taken effect, and a key expires at a time that is known
//! only roughly. So each key has a list of *candidates*. An answer must fit one of them, and rules
//! out the others.

use std::collections::BTreeMap;
use std::time::Duration;

use firstseen::internals::engine::Verdict;

use crate::machine::uptime;

pub type Key = u32;

/// `None` is a key that is absent.
type Candidate = Option<Row>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Work {
    Finished,
    Unfinished,
    SetAside,
}

/// What a lookup shows of a live key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Seen {
    pub work: Work,
    pub version: Option<u8>,
    /// The claim that made its payload, unless it has none.
    pub payload: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Row {
    seen: Seen,
    retry_id: u64,
    verdict: Verdict,
    ttl: Option<Duration>,
    claimed: Period,
    set_aside: Period,
}

/// The uptimes between which something happened.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
struct Period {
    from: Duration,
    to: Duration,
}

#[derive(Debug, Clone, Copy)]
pub enum Write {
    Claim {
        retry_id: u64,
        seen: Seen,
        ttl: Option<Duration>,
    },
    Remove,
    Ack,
    Fail {
        sets_aside: bool,
    },
    Requeue,
}

/// One thing that a write can do to a key. Writes other than claims count the keys that are `New`.
struct Outcome {
    verdict: Verdict,
    next: Candidate,
}

struct Sent {
    write: Write,
    keys: Vec<Key>,
    at: Duration,
}

pub struct Model {
    /// A key that is not listed is absent.
    keys: BTreeMap<Key, Vec<Candidate>>,
    sent: Option<Sent>,
    /// Whether a failed commit may yet turn up after a crash. Until then, no candidate is ruled out.
    has_ghosts: bool,
    /// By how much the engine's clock may differ from the uptime.
    slack: Duration,
}

impl Model {
    pub fn new(clock_jump: i64) -> Self {
        Self {
            keys: BTreeMap::new(),
            sent: None,
            has_ghosts: false,
            slack: Duration::from_secs(2 * clock_jump as u64) + Duration::from_millis(3),
        }
    }

    /// The keys that may be stored.
    pub fn possible(&self) -> Vec<Key> {
        self.keys.keys().copied().collect()
    }

    /// The keys that have been live from `since` until now, in a state that is `wanted`.
    pub fn certain(&self, since: Duration, wanted: impl Fn(Work) -> bool) -> Vec<Key> {
        let period = Period::since(since);
        let is_certain = |candidate: &Candidate| {
            candidate.is_some_and(|row| wanted(row.seen.work) && !self.may_be_gone(&row, period))
        };
        let certain = self
            .keys
            .iter()
            .filter(|(_, all)| all.iter().all(is_certain));
        certain.map(|(&key, _)| key).collect()
    }

    /// The keys that are stored, and do not expire.
    pub fn lasting(&self) -> Vec<Key> {
        let lasts = |candidate: &Candidate| candidate.is_some_and(|row| row.expiry().is_none());
        let lasting = self.keys.iter().filter(|(_, all)| all.iter().all(lasts));
        lasting.map(|(&key, _)| key).collect()
    }

    pub fn send(&mut self, write: Write, keys: &[Key]) {
        assert!(self.sent.is_none());
        self.sent = Some(Sent {
            write,
            keys: keys.into(),
            at: uptime(),
        });
    }

    /// The write that was sent, if any, has failed or will never be answered.
    pub fn give_up(&mut self) {
        if let Some(sent) = self.sent.take() {
            self.has_ghosts = true;
            for (key, outcomes) in self.outcomes(&sent) {
                self.become_one_of(key, outcomes.iter().map(|outcome| outcome.next));
            }
        }
    }

    /// The server has started, so all that it shows is durable.
    pub fn note_start(&mut self) {
        self.give_up();
        self.has_ghosts = false;
    }

    pub fn hear_verdicts(&mut self, verdicts: &[Verdict], is_retry: bool) {
        let sent = self.sent.take().unwrap();
        if !is_retry && verdicts.iter().any(|verdict| verdict.is_new()) {
            self.has_ghosts = false;
        }
        for ((key, mut outcomes), &verdict) in self.outcomes(&sent).into_iter().zip(verdicts) {
            outcomes.retain(|outcome| outcome.verdict == verdict);
            let candidates = self.candidates(key);
            assert!(
                !outcomes.is_empty(),
                "{key} is {verdict:?}, not {candidates:?}"
            );
            self.become_one_of(key, outcomes.iter().map(|outcome| outcome.next));
        }
    }

    /// `None` is a write that was committed, and gives no count.
    pub fn hear_count(&mut self, count: Option<u64>) {
        let sent = self.sent.take().unwrap();
        if count != Some(0) {
            self.has_ghosts = false;
        }
        let all = self.outcomes(&sent);
        let can_be = |verdict| {
            let fits = |outcomes: &[Outcome]| outcomes.iter().any(|it| it.verdict == verdict);
            all.iter().filter(|(_, outcomes)| fits(outcomes)).count() as u64
        };
        let (least, most) = (
            all.len() as u64 - can_be(Verdict::Duplicate),
            can_be(Verdict::New),
        );
        if let Some(count) = count {
            let write = sent.write;
            assert!(
                (least..=most).contains(&count),
                "{write:?}: {count}, not {least}..={most}"
            );
        }
        for (key, mut outcomes) in all {
            if count == Some(most) && outcomes.iter().any(|it| it.verdict.is_new()) {
                outcomes.retain(|it| it.verdict.is_new());
            }
            self.become_one_of(key, outcomes.iter().map(|outcome| outcome.next));
        }
    }

    /// A read that began at `since` has found the key in a state that `fits`, or absent.
    pub fn hear_read(&mut self, key: Key, since: Duration, fits: Option<&dyn Fn(Seen) -> bool>) {
        let period = Period::since(since);
        let before = self.candidates(key);
        let mut left = before.clone();
        left.retain(|candidate| match (candidate, fits) {
            (Some(row), Some(fits)) => self.may_be_live(row, period) && fits(row.seen),
            (Some(row), None) => self.may_be_gone(row, period),
            (None, fits) => fits.is_none(),
        });
        let found = if fits.is_some() { "live" } else { "absent" };
        assert!(!left.is_empty(), "{key} is {found}, and none of {before:?}");
        self.become_one_of(key, left.into_iter());
    }

    /// A repair may forget a key whose entry was damaged, or have it fetched again. It must not
    /// bring it back as finished.
    pub fn hear_after_loss(&mut self, key: Key, found: Option<Seen>) {
        let revived = found.map(|seen| Row {
            seen,
            retry_id: 0,
            verdict: Verdict::New,
            // It may have kept any expiry.
            ttl: Some(Duration::ZERO),
            claimed: Period::UNKNOWN,
            set_aside: Period::UNKNOWN,
        });
        if found.is_none_or(|seen| seen.work != Work::Finished) {
            self.become_one_of(key, [revived].into_iter());
        }
    }

    fn candidates(&self, key: Key) -> Vec<Candidate> {
        self.keys.get(&key).cloned().unwrap_or(vec![None])
    }

    fn become_one_of(&mut self, key: Key, next: impl Iterator<Item = Candidate>) {
        let mut candidates = Vec::new();
        if self.has_ghosts {
            candidates = self.candidates(key);
        }
        for candidate in next {
            if !candidates.contains(&candidate) {
                candidates.push(candidate);
            }
        }
        if candidates == [None] {
            self.keys.remove(&key);
        } else {
            self.keys.insert(key, candidates);
        }
    }

    fn outcomes(&self, sent: &Sent) -> Vec<(Key, Vec<Outcome>)> {
        let period = Period::since(sent.at);
        let outcomes_of = |&key: &Key| {
            let mut outcomes = Vec::new();
            for candidate in self.candidates(key) {
                if candidate.is_none_or(|row| self.may_be_gone(&row, period)) {
                    outcomes.push(sent.write.on_absent(candidate, period));
                }
                if let Some(row) = candidate.filter(|row| self.may_be_live(row, period)) {
                    outcomes.extend(sent.write.on_live(row, period));
                }
            }
            (key, outcomes)
        };
        sent.keys.iter().map(outcomes_of).collect()
    }

    fn may_be_live(&self, row: &Row, during: Period) -> bool {
        row.expiry()
            .is_none_or(|end| during.from < end.to + self.slack)
    }

    fn may_be_gone(&self, row: &Row, during: Period) -> bool {
        row.expiry()
            .is_some_and(|end| end.from <= during.to + self.slack)
    }
}

impl Period {
    const UNKNOWN: Self = Self {
        from: Duration::ZERO,
        to: Duration::from_secs(1 << 40),
    };

    fn since(from: Duration) -> Self {
        Self { from, to: uptime() }
    }
}

impl Row {
    fn expiry(&self) -> Option<Period> {
        let start = match self.seen.work {
            Work::Finished => self.claimed,
            Work::SetAside => self.set_aside,
            Work::Unfinished => return None,
        };
        Some(Period {
            from: start.from + self.ttl?,
            to: start.to + self.ttl?,
        })
    }
}

impl Write {
    /// For a key that is absent or has expired.
    fn on_absent(self, candidate: Candidate, now: Period) -> Outcome {
        match self {
            Self::Claim { .. } => self.claimed(Verdict::New, now),
            Self::Remove => Outcome::uncounted(None),
            _ => Outcome::uncounted(candidate),
        }
    }

    fn on_live(self, mut row: Row, now: Period) -> Vec<Outcome> {
        let untouched = Outcome::uncounted(Some(row));
        match (self, row.seen.work) {
            (Self::Claim { seen, .. }, _)
                if seen.version.is_some() && seen.version != row.seen.version =>
            {
                return vec![self.claimed(Verdict::Changed, now)];
            }
            (Self::Claim { retry_id, .. }, _) if retry_id == row.retry_id => {
                let verdict = row.verdict;
                return vec![Outcome {
                    verdict,
                    ..untouched
                }];
            }
            (Self::Remove, _) => return vec![Outcome::counted(None)],
            (Self::Ack, Work::Unfinished | Work::SetAside) => {
                row.seen.work = Work::Finished;
                row.seen.payload = None;
            }
            (Self::Requeue, Work::SetAside) => row.seen.work = Work::Unfinished,
            (Self::Fail { sets_aside }, Work::Unfinished) => {
                if sets_aside {
                    row.seen.work = Work::SetAside;
                    // After a loss, the key's `ttl` is not known.
                    if row.claimed != Period::UNKNOWN {
                        row.set_aside = now;
                    }
                }
                // The lease may have lost the key.
                return vec![Outcome::counted(Some(row)), untouched];
            }
            _ => return vec![untouched],
        }
        vec![Outcome::counted(Some(row))]
    }

    fn claimed(self, verdict: Verdict, now: Period) -> Outcome {
        let Self::Claim {
            retry_id,
            seen,
            ttl,
        } = self
        else {
            unreachable!("only a claim makes a row");
        };
        let next = Some(Row {
            seen,
            retry_id,
            verdict,
            ttl,
            claimed: now,
            set_aside: Period::default(),
        });
        Outcome { verdict, next }
    }
}

impl Outcome {
    fn counted(next: Candidate) -> Self {
        let verdict = Verdict::New;
        Self { verdict, next }
    }

    fn uncounted(next: Candidate) -> Self {
        let verdict = Verdict::Duplicate;
        Self { verdict, next }
    }
}
