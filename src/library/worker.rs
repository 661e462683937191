//! The loop of a worker: take a key, do its work, queue its links, and acknowledge or fail it.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{sleep, timeout};

use super::backend::KeyList;
use super::keys::Claimed;
use super::lease::Lease;
use super::set::{Set, check_limit};
use super::work::{AsWork, Failure, Work};
use crate::{Error, Result};

/// An idle worker's pauses double from the first to the second.
const PAUSES: (Duration, Duration) = (Duration::from_millis(20), Duration::from_secs(1));

/// The settings of [`Set::work`].
#[derive(Debug, Clone)]
pub struct WorkOptions {
    /// How many keys are worked on at once. The default is 1.
    pub concurrency: usize,
    /// How long the keys of a worker that has died wait for another. The default is 30 seconds.
    pub lease_ttl: Duration,
    /// How long a key waits after a [`Failure`] that names no time. The default is 10 seconds.
    pub retry_after: Duration,
}

impl Default for WorkOptions {
    fn default() -> Self {
        Self {
            concurrency: 1,
            lease_ttl: Duration::from_secs(30),
            retry_after: Duration::from_secs(10),
        }
    }
}

/// What one call of [`Set::work`] did.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Worked {
    /// Keys whose work succeeded.
    pub finished: u64,
    /// Attempts that failed.
    pub failed: u64,
    /// Links that could not be queued, because they, their payloads or their versions were invalid.
    pub rejected: u64,
    /// The set's keys that were set aside when the work ended, by any worker.
    pub set_aside: u64,
}

impl Set {
    /// Calls `handle` for each queued key, until no worker has an unfinished one.
    ///
    /// If `handle` succeeds, the links that it returns are queued and then its key is acknowledged.
    /// If it fails, the key is tried again later, or set aside. Any number of processes may do this
    /// at once. Within one, raise `concurrency` rather than call it twice: a crash is blamed on a
    /// key that is alone in its lease.
    pub async fn work<Links, Done>(
        &self,
        options: WorkOptions,
        handle: impl Fn(Work) -> Done,
    ) -> Result<Worked>
    where
        Done: Future<Output = Result<Links, Failure>>,
        Links: IntoIterator<Item: AsWork>,
    {
        self.work_until(std::future::pending::<()>(), options, handle)
            .await
    }

    /// Like [`work`](Self::work), but it also ends when `stop` does, such as on a signal. The keys
    /// in hand then go back to the queue and lose no attempt. Dropping the future counts as a crash.
    pub async fn work_until<Links, Done>(
        &self,
        stop: impl Future,
        options: WorkOptions,
        handle: impl Fn(Work) -> Done,
    ) -> Result<Worked>
    where
        Done: Future<Output = Result<Links, Failure>>,
        Links: IntoIterator<Item: AsWork>,
    {
        check_limit(options.concurrency)?;
        let mut lease = Arc::new(self.lease(options.lease_ttl).await?);
        let mut worked = Worked::default();
        tokio::select! {
            ended = self.work_under(&mut lease, &options, handle, &mut worked) => ended?,
            _ = stop => {}
        }
        lease.end().await?;
        worked.set_aside = self.params().await?.leases.set_aside;
        Ok(worked)
    }

    /// Replaces `lease` whenever it lapses.
    async fn work_under<Links, Done>(
        &self,
        lease: &mut Arc<Lease>,
        options: &WorkOptions,
        handle: impl Fn(Work) -> Done,
        worked: &mut Worked,
    ) -> Result<()>
    where
        Done: Future<Output = Result<Links, Failure>>,
        Links: IntoIterator<Item: AsWork>,
    {
        let (mut running, mut pause) = (FuturesUnordered::new(), PAUSES.0);
        loop {
            let free_slots = options.concurrency - running.len();
            if free_slots == 0 {
                worked.add(running.next().await)?;
                continue;
            }
            let taken = {
                // The keys in hand go on meanwhile, as they may hold what the reclaim waits for.
                let mut reclaim = std::pin::pin!(lease.reclaim(free_slots));
                loop {
                    tokio::select! {
                        taken = &mut reclaim => break taken,
                        done @ Some(_) = running.next() => worked.add(done)?,
                    }
                }
            };
            match taken {
                Err(Error::LeaseLapsed) => *lease = Arc::new(self.lease(options.lease_ttl).await?),
                Err(error) => return Err(error),
                Ok(taken) if !taken.is_empty() => {
                    pause = PAUSES.0;
                    for work in taken {
                        let done = handle(work.clone());
                        running.push(self.finish(lease.clone(), work, done, options.retry_after));
                    }
                }
                Ok(_) if !running.is_empty() => {
                    worked.add(timeout(pause, running.next()).await.ok().flatten())?;
                    pause = PAUSES.1.min(2 * pause);
                }
                Ok(_) if self.params().await?.leases.unfinished == 0 => return Ok(()),
                Ok(_) => {
                    sleep(pause).await;
                    pause = PAUSES.1.min(2 * pause);
                }
            }
        }
    }

    /// Returns how many links were rejected, or `None` if the work failed.
    async fn finish(
        &self,
        lease: Arc<Lease>,
        work: Work,
        done: impl Future<Output = Result<impl IntoIterator<Item: AsWork>, Failure>>,
        retry_after: Duration,
    ) -> Result<Option<u64>> {
        let links = match done.await.map(KeyList::to_claim) {
            Ok(links) => links,
            Err(failure) => {
                let keys = KeyList::to_report([work]);
                return lease
                    .fail_list(keys, failure.resolve(retry_after))
                    .await
                    .map(|_| None);
            }
        };
        let mut rejected = 0;
        for claimed in self.queue_list(links).await? {
            if let Claimed::Rejected(link) = claimed {
                tracing::warn!("a link was not queued: {}", link.detail);
                rejected += 1;
            }
        }
        // Only now is the key done. A crash before this brings it back.
        self.ack([work]).await?;
        Ok(Some(rejected))
    }
}

impl Worked {
    /// Counts a key's outcome, if there is one.
    fn add(&mut self, outcome: Option<Result<Option<u64>>>) -> Result<()> {
        match outcome.transpose()? {
            Some(Some(rejected)) => {
                self.finished += 1;
                self.rejected += rejected;
            }
            Some(None) => self.failed += 1,
            None => {}
        }
        Ok(())
    }
}
