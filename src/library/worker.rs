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

/// An idle worker's pauses start at this length, and double up to the longest.
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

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

    /// Works until the set has no unfinished key, and replaces `lease` whenever it lapses.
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
        let mut running = FuturesUnordered::new();
        let mut pause = FIRST_PAUSE;
        loop {
            let free_slots = options.concurrency - running.len();
            if free_slots == 0 {
                if let Some(attempt) = running.next().await {
                    worked.add(attempt?);
                }
                continue;
            }

            let taken = {
                // The keys in hand go on meanwhile, as they may hold what the reclaim waits for.
                let mut reclaim = std::pin::pin!(lease.reclaim(free_slots));
                loop {
                    tokio::select! {
                        taken = &mut reclaim => break taken,
                        Some(attempt) = running.next() => worked.add(attempt?),
                    }
                }
            };

            match taken {
                Err(Error::LeaseLapsed) => *lease = Arc::new(self.lease(options.lease_ttl).await?),
                Err(error) => return Err(error),
                Ok(taken) if !taken.is_empty() => {
                    pause = FIRST_PAUSE;
                    for work in taken {
                        let done = handle(work.clone());
                        running.push(self.finish(lease.clone(), work, done, options.retry_after));
                    }
                }
                Ok(_) if !running.is_empty() => {
                    if let Ok(Some(attempt)) = timeout(pause, running.next()).await {
                        worked.add(attempt?);
                    }
                    pause = LONGEST_PAUSE.min(2 * pause);
                }
                Ok(_) if self.params().await?.leases.unfinished == 0 => return Ok(()),
                Ok(_) => {
                    sleep(pause).await;
                    pause = LONGEST_PAUSE.min(2 * pause);
                }
            }
        }
    }

    /// Waits for the work on a key. Then it queues the links and acknowledges the key, or fails it.
    async fn finish(
        &self,
        lease: Arc<Lease>,
        work: Work,
        done: impl Future<Output = Result<impl IntoIterator<Item: AsWork>, Failure>>,
        retry_after: Duration,
    ) -> Result<Attempt> {
        let links = match done.await.map(KeyList::to_claim) {
            Ok(links) => links,
            Err(failure) => {
                let keys = KeyList::to_report([work]);
                lease.fail_list(keys, failure.resolve(retry_after)).await?;
                return Ok(Attempt::Failed);
            }
        };

        let mut rejected_links = 0;
        for claimed in self.queue_list(links).await? {
            if let Claimed::Rejected(link) = claimed {
                tracing::warn!("a link was not queued: {}", link.detail);
                rejected_links += 1;
            }
        }
        // Only now is the key done. A crash before this brings it back.
        self.ack([work]).await?;
        Ok(Attempt::Finished { rejected_links })
    }
}

/// How the work on one key ended.
enum Attempt {
    Finished { rejected_links: u64 },
    Failed,
}

impl Worked {
    fn add(&mut self, attempt: Attempt) {
        match attempt {
            Attempt::Finished { rejected_links } => {
                self.finished += 1;
                self.rejected += rejected_links;
            }
            Attempt::Failed => self.failed += 1,
        }
    }
}
