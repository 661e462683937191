//! Deletes the rows of expired keys.

use std::time::{Duration, Instant};

use futures_util::future::try_join_all;

use super::handle::Partitions;
use super::status::{self, SetStatus};
use crate::Result;
use crate::engine::redis::store::client::CALL_KEYS;

/// How long one caller sweeps before it leaves the rest to the next.
const SWEEP_TIME: Duration = Duration::from_millis(500);

/// Few partitions are swept at once, so that claims get through in between.
const PARTITIONS_AT_ONCE: usize = 8;

/// Sweeps for up to `SWEEP_TIME`, then returns the set's status. A sweep that fails is ignored, so
/// that the status can be read from a store that refuses writes.
pub async fn status_after_sweep(partitions: &Partitions) -> Result<SetStatus> {
    let started = Instant::now();
    loop {
        let status = status::read(partitions).await?;
        if !status.has_expired() || started.elapsed() > SWEEP_TIME {
            return Ok(status);
        }
        if step(partitions, &status).await.is_err() {
            return Ok(status);
        }
    }
}

/// Makes one call to each partition that has expired keys.
async fn step(partitions: &Partitions, status: &SetStatus) -> Result<()> {
    let mut to_sweep = status.partitions_with_expired();
    fastrand::shuffle(&mut to_sweep);
    for group in to_sweep.chunks(PARTITIONS_AT_ONCE) {
        let sweeping = group.iter().map(|&partition| {
            let call = partitions.call(partition, "sweep");
            partitions.send_removal(partition, call.with(CALL_KEYS))
        });
        try_join_all(sweeping).await?;
    }
    Ok(())
}
