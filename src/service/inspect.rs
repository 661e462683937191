//! The operations that scan a set: counting, listing and removing by prefix.

use std::num::NonZeroU64;

use futures_util::TryStreamExt;

use super::budget::{Permit, hold};
use super::cost;
use super::host_tally::{HostTally, TALLY_BYTES};
use super::roles::Operation;
use super::set::SetService;
use crate::engine::{Chunks, MAX_WORK_BYTES, STEP_BYTES};
use crate::model::{HostCount, KeyKind, KeyState, url};
use crate::util::blocking;
use crate::{Error, Result};

/// How many hosts a list has at most, unless its caller says.
const DEFAULT_HOSTS: u64 = 20;

impl SetService<'_> {
    /// Counts the live keys under a prefix, or all of them.
    pub async fn count(&self, prefix: Option<&str>) -> Result<u64> {
        self.role.authorise(Operation::Count)?;
        let Some(prefix) = prefix else {
            return Ok(self.set.params().await?.count);
        };
        let _permit = self.budget.reserve_scan(STEP_BYTES).await?;
        let mut chunks = self.set.scan(self.stored_prefix(prefix).await?);
        let mut count = 0;
        while let Some(keys) = chunks.try_next().await? {
            count += keys.len() as u64;
        }
        Ok(count)
    }

    /// The hosts with the most keys. Keep the permit until the list has been sent.
    pub async fn hosts(&self, limit: Option<NonZeroU64>) -> Result<(Vec<HostCount>, Permit)> {
        self.role.authorise(Operation::Count)?;
        let limit = limit.map_or(DEFAULT_HOSTS, NonZeroU64::get);
        let limit = usize::try_from(limit).unwrap_or(usize::MAX);

        let mut tally = HostTally::new(self.set.scratch_dir());
        let _scanning = self.budget.reserve_scan(TALLY_BYTES).await?;
        if self.key_kind() != KeyKind::Integer {
            let mut chunks = self.set.scan(Vec::new());
            let mut chunk = chunks.try_next().await?;
            while let Some(keys) = chunk {
                // One chunk is tallied on a blocking thread while the next is fetched.
                let counting = blocking(move || {
                    tally.add_keys(&keys)?;
                    Ok(tally)
                });
                (tally, chunk) = tokio::try_join!(counting, chunks.try_next())?;
            }
        }

        let max_bytes = MAX_WORK_BYTES.min(self.budget.largest() / cost::COPIES);
        let hosts = blocking(move || tally.largest(limit, max_bytes)).await?;
        let answer_bytes = hosts
            .iter()
            .map(|one| one.host.len() + size_of::<HostCount>())
            .sum();
        let permit = self.budget.reserve(answer_bytes).await?;
        Ok((hosts, permit))
    }

    /// Lists live keys, in their stored form.
    pub async fn export(
        &self,
        prefix: Option<&str>,
        state: Option<KeyState>,
    ) -> Result<Chunks<Vec<u8>>> {
        self.role.authorise(Operation::Export)?;
        let permit = self.budget.admit_stream()?;
        let prefix = match prefix {
            Some(prefix) => self.stored_prefix(prefix).await?,
            None => Vec::new(),
        };
        Ok(hold(permit, self.set.export(prefix, state).await?))
    }

    /// Forgets the keys under a prefix, and counts them.
    pub async fn remove_prefix(&self, prefix: &str) -> Result<u64> {
        self.role.authorise(Operation::RemovePrefix)?;
        let _permit = self.budget.reserve_scan(cost::REMOVAL_BYTES).await?;
        let prefix = self.stored_prefix(prefix).await?;
        self.set.remove_prefix(prefix).await
    }

    /// The stored form of a prefix. A `url` set may hold keys that are not URLs, so a prefix with
    /// no scheme is a mistake only if it matches no key.
    async fn stored_prefix(&self, prefix: &str) -> Result<Vec<u8>> {
        let stored = self.set.rules().prefix(prefix)?;
        if self.key_kind() == KeyKind::Url
            && url::lacks_scheme(prefix)
            && self.set.scan(stored.clone()).try_next().await?.is_none()
        {
            return Err(Error::Invalid(
                "`prefix` has no scheme, so it matches no URL: write it as in \
                 https://shop.example/, and again with http:// if the site has both"
                    .into(),
            ));
        }
        Ok(stored)
    }
}
