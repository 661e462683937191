//! Lists the keys that are set aside, a partition at a time.

use super::held;
use crate::Result;
use crate::engine::redis::partitions::handle::Partitions;
use crate::engine::redis::partitions::sweep::status_after_sweep;
use crate::engine::redis::store::client::CALL_KEYS;
use crate::engine::{MAX_WORK_BYTES, SetAsidePage};
use crate::lsm::keys::successor;
use crate::model::Holder;

/// The page that starts at the position `from`. A position is a partition's number in two bytes,
/// and then a key.
pub async fn page(partitions: &Partitions, from: &[u8], limit: usize) -> Result<SetAsidePage> {
    let status = status_after_sweep(partitions).await?;
    // One key past the limit shows where the next page starts.
    let call_keys = CALL_KEYS.min(limit.saturating_add(1));

    let mut page = SetAsidePage::default();
    for holding in status.holdings() {
        if holding.holder != Holder::SetAside {
            continue;
        }
        let partition = holding.partition;
        let prefix = (partition as u16).to_be_bytes();
        let mut next_key = match from.strip_prefix(&prefix) {
            Some(key) => key.to_vec(),
            None if from < &prefix[..] => Vec::new(),
            // Earlier pages have covered this partition.
            None => continue,
        };

        loop {
            let found = held::read(
                partitions,
                partition,
                Holder::SetAside,
                &next_key,
                0..call_keys,
                MAX_WORK_BYTES,
            )
            .await?;
            let Some(last) = found.last() else {
                break;
            };
            next_key = successor(&last.key);
            for described in &found {
                // A key that has expired is not listed.
                let Some(key) = described.to_unfinished_key(&described.key)? else {
                    continue;
                };
                let position = [&prefix, &described.key[..]].concat();
                if !page.push(&position, key, limit) {
                    return Ok(page);
                }
            }
        }
    }
    Ok(page)
}
