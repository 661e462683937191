//! A set's contents as the records of a backup.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};

use crate::Result;
use crate::engine::Chunks;
use crate::engine::redis::partitions::handle::Partitions;
use crate::engine::redis::partitions::leases;
use crate::engine::redis::partitions::scan::{KeyScan, ScanForm};
use crate::engine::redis::store::codec::{self, Described, Receipt};
use crate::engine::redis::store::scripts::Consistency::Replicated;
use crate::model::{Record, RetryId, SetSettings};

pub fn records(settings: SetSettings, partitions: Arc<Partitions>) -> Chunks<Record> {
    let head = stream::once(head(settings, partitions.clone()));
    let keys = KeyScan::new(partitions.clone(), ScanForm::Described, Vec::new()).chunks();
    let keys = keys.and_then(async |page| page.into_iter().map(key).collect());
    let receipts = stream::try_unfold((partitions, String::new()), receipts);
    head.chain(keys).chain(receipts).boxed()
}

async fn head(settings: SetSettings, partitions: Arc<Partitions>) -> Result<Vec<Record>> {
    let live = leases::list(&partitions, Replicated).await?.live;
    let leases = live.into_iter().map(|(id, ttl)| Record::Lease(id, ttl));
    Ok([Record::Set(settings)].into_iter().chain(leases).collect())
}

fn key((key, row, entry): Described) -> Result<Record> {
    let row = codec::read_row(&row)?.ok_or_else(codec::damaged)?;
    Ok(Record::Key(key, row, codec::read_entry(&entry)?))
}

/// The set's partitions, and the name of the last receipt given.
type ReceiptCursor = (Arc<Partitions>, String);

async fn receipts(
    (partitions, mut after): ReceiptCursor,
) -> Result<Option<(Vec<Record>, ReceiptCursor)>> {
    let page = partitions.ask_leases("receipts", &after, Replicated);
    let page: Vec<(String, Vec<u8>)> = page.await?;
    let mut records = Vec::new();
    for (name, receipt) in page {
        let [lease, _number, retry_id] = name.split(':').collect::<Vec<_>>()[..] else {
            return Err(codec::damaged());
        };
        let candidates = Receipt::decode(&receipt)?.candidates;
        records.push(Record::Receipt(
            lease.parse().map_err(|_| codec::damaged())?,
            RetryId(retry_id.parse().map_err(|_| codec::damaged())?),
            candidates.iter().map(|c| c.as_first_sent()).collect(),
        ));
        after = name;
    }
    Ok((!records.is_empty()).then_some((records, (partitions, after))))
}
