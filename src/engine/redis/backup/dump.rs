//! A set's contents as the records of a backup.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};

use crate::Result;
use crate::engine::Chunks;
use crate::engine::redis::partitions::handle::Partitions;
use crate::engine::redis::partitions::leases;
use crate::engine::redis::partitions::scan::{KeyScan, ScanForm};
use crate::engine::redis::store::client::Consistency::Replicated;
use crate::engine::redis::store::codec::{self, Candidate, Described, Receipt};
use crate::model::{Record, RetryId, SetSettings};

/// The set's settings and live leases, then its keys, and then its receipts.
pub fn records(settings: SetSettings, partitions: Arc<Partitions>) -> Chunks<Record> {
    let head = stream::once(head(settings, partitions.clone()));
    let pages = KeyScan::new(partitions.clone(), ScanForm::Described, Vec::new()).chunks();
    let keys = pages.and_then(async |page| page.into_iter().map(key_record).collect());
    let scan = ReceiptScan {
        partitions,
        last_name: String::new(),
    };
    let receipts = stream::try_unfold(scan, async |mut scan| {
        let records = scan.next_page().await?;
        if records.is_empty() {
            return Ok(None);
        }
        Ok(Some((records, scan)))
    });
    head.chain(keys).chain(receipts).boxed()
}

async fn head(settings: SetSettings, partitions: Arc<Partitions>) -> Result<Vec<Record>> {
    let mut records = vec![Record::Set(settings)];
    for (id, ttl) in leases::list(&partitions, Replicated).await?.live {
        records.push(Record::Lease(id, ttl));
    }
    Ok(records)
}

fn key_record(described: Described) -> Result<Record> {
    let row = codec::read_row(&described.row)?.ok_or_else(codec::damaged)?;
    let unfinished = codec::read_entry(&described.entry)?;
    Ok(Record::Key(described.key, row, unfinished))
}

struct ReceiptScan {
    partitions: Arc<Partitions>,
    /// The last receipt that was given, as `LEASE:NUMBER:RETRY_ID`.
    last_name: String,
}

impl ReceiptScan {
    /// Returns no records once all have been given.
    async fn next_page(&mut self) -> Result<Vec<Record>> {
        let page: Vec<(String, Vec<u8>)> = self
            .partitions
            .ask_leases("receipts", &self.last_name, Replicated)
            .await?;
        let mut records = Vec::new();
        for (name, receipt) in page {
            let parts: Vec<&str> = name.split(':').collect();
            let [lease, _number, retry_id] = parts[..] else {
                return Err(codec::damaged());
            };
            let candidates = Receipt::decode(&receipt)?.candidates;
            records.push(Record::Receipt(
                lease.parse().map_err(|_| codec::damaged())?,
                RetryId(retry_id.parse().map_err(|_| codec::damaged())?),
                candidates.iter().map(Candidate::as_first_sent).collect(),
            ));
            self.last_name = name;
        }
        Ok(records)
    }
}
