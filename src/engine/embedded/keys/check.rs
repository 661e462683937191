//! Checks whether keys are stored. A check that has many keys to read from the store divides those
//! reads among the cores, so that a lone caller such as `dedup` is not held to one.

use std::sync::Arc;

use futures_util::future::join_all;

use crate::Result;
use crate::engine::embedded::handle::{EmbeddedSet, INLINE_KEYS};
use crate::engine::embedded::read::screen::{Need, Screen};
use crate::model::KeyBatch;

/// Fewer reads are not worth a thread.
const MIN_PART_READS: usize = 256;

pub async fn check(handle: &EmbeddedSet, keys: Arc<KeyBatch>) -> Result<Vec<bool>> {
    let mut screen = if keys.len() <= INLINE_KEYS {
        Screen::begin(&handle.engine, &handle.set, &keys, Need::Claimant)
    } else {
        let keys = keys.clone();
        Box::pin(handle.blocking(move |handle| begin_large(handle, &keys))).await?
    };
    if handle.complete_inline(&mut screen, &keys)? {
        return Ok(screen.presence());
    }
    // Boxed, so that a check that is answered inline does not allocate and copy these large
    // futures.
    if worthwhile_parts(&screen) > 1 {
        return Box::pin(read_in_parts(handle, screen, keys)).await;
    }
    let screen = Box::pin(handle.blocking(move |handle| handle.complete(screen, &keys))).await?;
    Ok(screen.presence())
}

/// Completes the screen too, unless its reads are worth dividing.
fn begin_large(handle: &EmbeddedSet, keys: &KeyBatch) -> Result<Screen> {
    let screen = Screen::begin(&handle.engine, &handle.set, keys, Need::Claimant);
    if worthwhile_parts(&screen) > 1 {
        return Ok(screen);
    }
    handle.complete(screen, keys)
}

fn worthwhile_parts(screen: &Screen) -> usize {
    screen.reads_left() / MIN_PART_READS
}

/// Reads on one blocking thread, and on as many more as other checks have left permits for.
async fn read_in_parts(
    handle: &EmbeddedSet,
    screen: Screen,
    keys: Arc<KeyBatch>,
) -> Result<Vec<bool>> {
    let mut permits = Vec::new();
    while permits.len() + 1 < worthwhile_parts(&screen)
        && let Ok(permit) = handle.engine.read_permits.clone().try_acquire_owned()
    {
        permits.push(permit);
    }

    let mut reads = Vec::new();
    for part in screen.split_reads(&handle.engine, permits.len() + 1) {
        let keys = keys.clone();
        // The thread keeps the permit, because it runs on even if this future is dropped.
        let permit = permits.pop();
        reads.push(handle.blocking(move |handle| {
            let _permit = permit;
            part.read(&handle.engine, &handle.set, &keys)
        }));
    }

    let found = join_all(reads).await;
    let found = found.into_iter().collect::<Result<Vec<_>>>()?;
    screen.presence_with(&handle.set, found.into_iter().flatten())
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use crate::engine::embedded::EmbeddedEngine;
    use crate::engine::{Claim, Engine, EngineOptions};
    use crate::model::{KeyBatch, SetChange};

    #[tokio::test]
    async fn a_check_answers_in_order_however_its_reads_are_divided() {
        let dir = tempfile::tempdir().unwrap();
        let engine = EmbeddedEngine::open(dir.path(), EngineOptions::default()).unwrap();
        engine
            .put_set("s", SetChange::default(), false)
            .await
            .unwrap();
        let set = engine.set("s").await.unwrap();
        let batch = |numbers: Vec<u32>| {
            let keys = numbers.iter().map(u32::to_string);
            Arc::new(KeyBatch::of_stored(set.rules(), keys))
        };
        let is_stored = |number: &u32| !number.is_multiple_of(3);
        let stored = (0..20_000).filter(is_stored).collect();
        set.claim(batch(stored), Claim::default()).await.unwrap();

        // Inline, on one thread, divided, and divided after a start on a blocking thread.
        for numbers in [0..10, 10..300, 300..3001, 3001..20_000] {
            let expected = Vec::from_iter(numbers.clone().map(|number| is_stored(&number)));
            assert_eq!(set.check(batch(numbers.collect())).await, Ok(expected));
        }
    }
}
