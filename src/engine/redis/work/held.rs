//! Reads a holder's keys from one partition's index of unfinished keys.

use std::ops::Range;

use crate::Result;
use crate::engine::redis::partitions::handle::Partitions;
use crate::engine::redis::store::client::Consistency::Primary;
use crate::engine::redis::store::codec::{self, Described};
use crate::model::Holder;

/// Reads the keys in `range`, counted from the position `from`. It gives at least one key if there
/// are any, and no more once they pass `bytes`.
///
/// A position is a key, after its turn if the holder has turns. An empty one is the start.
pub async fn read(
    partitions: &Partitions,
    partition: usize,
    holder: Holder,
    from: &[u8],
    range: Range<usize>,
    bytes: usize,
) -> Result<Vec<Described>> {
    let arguments = (codec::holder(holder), from, range.start, range.len(), bytes);
    partitions
        .ask_work(partition, "held", arguments, Primary)
        .await
}
