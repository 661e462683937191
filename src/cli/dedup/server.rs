//! `dedup --server`: claims under a lease, prints, and only then acknowledges.
//!
//! The claim comes first, so that racing runs print each key once between them. A key that is
//! claimed and never printed stays unfinished, where an operator or a worker can find it.

use std::time::{Duration, SystemTime};

use tokio::task::JoinHandle;

use crate::cli::connect::Remote;
use crate::cli::files::{Input, Totals};
use crate::cli::input::Lines;
use crate::cli::output::Output;
use crate::cli::{CommandError, Outcome};
use crate::library::{Claimed, Counted, Lease, Set, Work};

/// Longer than a request is retried for by default, so that a lost answer is asked for in time.
const LEASE_TTL: Duration = Duration::from_secs(120);

/// A lease that has been idle this long may have lapsed, as when the process was suspended.
const LONGEST_IDLE: Duration = Duration::from_secs(30);

struct Claimer<'a> {
    remote: &'a Remote,
    set: Set,
    lease: Option<UsedLease>,
    /// The last batch's acknowledgement, which runs beside the next claim.
    ack: Option<JoinHandle<crate::Result<Counted>>>,
    /// Whether keys may be claimed and not printed.
    has_unprinted: bool,
}

struct UsedLease {
    lease: Lease,
    last_claim: SystemTime,
}

pub fn run(remote: &Remote, name: &str, input: &mut Input, output: &mut Output) -> Outcome<Totals> {
    let mut claimer = Claimer {
        set: remote.call(remote.client.set(name))?,
        remote,
        lease: None,
        ack: None,
        has_unprinted: false,
    };
    let totals = input.for_each(claimer.set.key_kind(), |lines, _| {
        claimer.claim_and_print(lines, output)
    });

    if claimer.has_unprinted {
        input.console.warn(format_args!(
            "some keys may be claimed but not printed: `firstseen export --set {name} --state \
             unfinished` lists them"
        ));
    }
    // After a failure the server may be gone, and the lease lapses by itself.
    if matches!(totals, Ok(_) | Err(CommandError::ClosedPipe)) {
        claimer.end_lease()?;
    } else {
        let _ = claimer.await_ack();
    }
    totals
}

impl Claimer<'_> {
    /// Claims a batch, prints its new keys and starts to acknowledge them. Returns their number.
    fn claim_and_print(&mut self, lines: &mut Lines, output: &mut Output) -> Outcome<u64> {
        if lines.is_empty() {
            return Ok(0);
        }
        let lease = self.fresh_lease()?;
        self.has_unprinted = true;
        let claimed = self.remote.call(lease.claim(lines.keys()))?;
        self.lease = Some(UsedLease {
            lease,
            last_claim: SystemTime::now(),
        });

        let new = output.gather(lines, claimed.iter().map(Claimed::is_new));
        let mut printed = Vec::with_capacity(new as usize);
        for (index, claimed) in claimed.into_iter().enumerate() {
            match claimed {
                // The key is acknowledged as `Work` with no version, so that this cannot finish
                // another claim's newer work.
                Claimed::New | Claimed::Changed => printed.push(Work::new(lines.key(index))),
                Claimed::Rejected(key) => lines.reject(index, key.detail),
                Claimed::Duplicate => {}
            }
        }
        if new > 0 {
            output.deliver()?;
            self.await_ack()?;
            let set = self.set.clone();
            self.ack = Some(
                self.remote
                    .runtime
                    .spawn(async move { set.ack(printed).await }),
            );
        }
        self.has_unprinted = false;
        Ok(new)
    }

    fn fresh_lease(&mut self) -> Outcome<Lease> {
        let is_fresh = |used: &mut UsedLease| {
            let idle = used.last_claim.elapsed();
            idle.is_ok_and(|idle| idle < LONGEST_IDLE)
        };
        if let Some(used) = self.lease.take_if(is_fresh) {
            return Ok(used.lease);
        }
        self.end_lease()?;
        self.remote.call(self.set.lease(LEASE_TTL))
    }

    fn await_ack(&mut self) -> Outcome<()> {
        let Some(ack) = self.ack.take() else {
            return Ok(());
        };
        let acked = self
            .remote
            .runtime
            .block_on(ack)
            .map_err(CommandError::new)?;
        // `call` adds its advice to an error.
        self.remote.call(async { acked })?;
        Ok(())
    }

    fn end_lease(&mut self) -> Outcome<()> {
        self.await_ack()?;
        if let Some(used) = self.lease.take() {
            self.remote.call(used.lease.release())?;
        }
        Ok(())
    }
}
