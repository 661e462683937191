//! Counts keys by host, exactly and in fixed memory.
//!
//! Counts gather in a table. When that is full they move to temporary files, divided by a hash of
//! the host. All counts of one host are then in one file, so each file is tallied on its own.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::path::PathBuf;

use hashbrown::HashTable;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::model::{HostCount, url};
use crate::util::Size;
use crate::{Error, Result};

/// The table is full at either size. With its files' buffers and a chunk of keys, it stays within
/// `TALLY_BYTES`.
const TABLE_HOSTS: usize = 7 << 13;
const TABLE_NAME_BYTES: usize = 1 << 20;
pub const TALLY_BYTES: usize = 3 << 20;

const FILES: usize = 64;

/// What a host takes in an answer, beside its name.
const ENTRY_BYTES: usize = 32;

pub struct HostTally {
    dir: PathBuf,
    seed: u64,
    /// The hosts of `table`, end to end.
    names: Vec<u8>,
    table: HashTable<Slot>,
    /// None until the table has been full.
    files: Vec<BufWriter<File>>,
}

struct Slot {
    start: u32,
    length: u32,
    count: u64,
}

impl Slot {
    fn name<'a>(&self, names: &'a [u8]) -> &'a [u8] {
        &names[self.start as usize..][..self.length as usize]
    }
}

impl HostTally {
    /// `dir` is the folder for its temporary files.
    pub fn new(dir: PathBuf) -> Self {
        Self {
            dir,
            seed: fastrand::u64(..),
            names: Vec::new(),
            table: HashTable::new(),
            files: Vec::new(),
        }
    }

    /// Keys that are not URLs are left out.
    pub fn add_keys(&mut self, keys: &[Vec<u8>]) -> Result<()> {
        let mut origins = keys.iter().filter_map(|key| url::origin(key)).peekable();
        while let Some(origin) = origins.next() {
            let count = 1 + std::iter::from_fn(|| origins.next_if_eq(&origin)).count();
            if let Some(host) = url::host(origin) {
                self.add(&host, count as u64)
                    .map_err(|why| self.failed(why))?;
            }
        }
        Ok(())
    }

    /// The `limit` largest hosts, and among equals the first by name. Fails if they pass `bytes`.
    pub fn largest(mut self, limit: usize, bytes: usize) -> Result<Vec<HostCount>> {
        // The least of them is on top.
        let (mut heap, mut held) = (BinaryHeap::<(Reverse<u64>, Vec<u8>)>::new(), 0);
        let mut offer = |host: &[u8], count: u64| {
            let beats = |least: &(_, Vec<u8>)| (Reverse(count), host) < (least.0, &least.1[..]);
            if held > bytes || heap.len() >= limit && !heap.peek().is_some_and(beats) {
                return;
            }
            heap.push((Reverse(count), host.to_vec()));
            held += host.len() + ENTRY_BYTES;
            if heap.len() > limit {
                held -= heap.pop().map_or(0, |(_, least)| least.len() + ENTRY_BYTES);
            }
        };
        self.drain(&mut offer).map_err(|why| self.failed(why))?;
        if held > bytes {
            return Err(Error::TooLarge(format!(
                "that many hosts take more than {}: lower `limit`",
                Size(bytes as u64)
            )));
        }
        let counted = |(Reverse(count), host): (_, Vec<u8>)| HostCount {
            host: String::from_utf8_lossy(&host).into_owned(),
            count,
        };
        Ok(heap.into_sorted_vec().into_iter().map(counted).collect())
    }

    fn add(&mut self, host: &[u8], count: u64) -> io::Result<()> {
        let seed = self.seed;
        let hash = |name: &[u8]| xxh3_64_with_seed(name, seed);
        let hashed = hash(host);
        if let Some(slot) = (self.table).find_mut(hashed, |slot| slot.name(&self.names) == host) {
            slot.count += count;
            return Ok(());
        }
        if self.table.len() == TABLE_HOSTS || self.names.len() + host.len() > TABLE_NAME_BYTES {
            self.spill()?;
        }
        let slot = Slot {
            start: self.names.len() as u32,
            length: host.len() as u32,
            count,
        };
        self.names.extend_from_slice(host);
        (self.table).insert_unique(hashed, slot, |slot| hash(slot.name(&self.names)));
        Ok(())
    }

    fn spill(&mut self) -> io::Result<()> {
        while self.files.len() < FILES {
            (self.files).push(BufWriter::new(tempfile::tempfile_in(&self.dir)?));
        }
        for slot in self.table.drain() {
            let name = slot.name(&self.names);
            let file = &mut self.files[xxh3_64_with_seed(name, self.seed) as usize % FILES];
            file.write_all(&slot.count.to_le_bytes())?;
            file.write_all(&slot.length.to_le_bytes())?;
            file.write_all(name)?;
        }
        self.names.clear();
        Ok(())
    }

    /// Gives each host once, with its whole count, and leaves the tally empty.
    fn drain(&mut self, each: &mut dyn FnMut(&[u8], u64)) -> io::Result<()> {
        if self.files.is_empty() {
            (self.table.drain()).for_each(|slot| each(slot.name(&self.names), slot.count));
            self.names.clear();
            return Ok(());
        }
        self.spill()?;
        let files = self.files.drain(..).map(BufWriter::into_inner);
        for mut file in files.collect::<Result<Vec<_>, _>>()? {
            // Under the old seed, this file's hosts would all go to one file again.
            self.seed = fastrand::u64(..);
            file.rewind()?;
            self.read(BufReader::new(file))?;
            self.drain(each)?;
        }
        Ok(())
    }

    fn read(&mut self, mut file: BufReader<File>) -> io::Result<()> {
        let (mut count, mut length, mut host) = ([0; 8], [0; 4], Vec::new());
        while !file.fill_buf()?.is_empty() {
            file.read_exact(&mut count)?;
            file.read_exact(&mut length)?;
            host.resize(u32::from_le_bytes(length) as usize, 0);
            file.read_exact(&mut host)?;
            self.add(&host, u64::from_le_bytes(count))?;
        }
        Ok(())
    }

    fn failed(&self, why: io::Error) -> Error {
        Error::Unavailable(format!(
            "counting this many hosts needs temporary files in {}, which failed: {why}. With a \
             shared store, TMPDIR names that folder",
            self.dir.display()
        ))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn counts_stay_exact_through_two_rounds_of_files() {
        let dir = tempfile::tempdir().unwrap();
        let (mut tally, mut model) = (HostTally::new(dir.path().into()), HashMap::new());
        let mut rng = fastrand::Rng::with_seed(1);
        // Names this long fill the table with 16 hosts, so a file's share of them fills it too.
        let names = Vec::from_iter((0..900).map(|n| format!("{n:03}{}", "x".repeat(65_000))));
        for _ in 0..2000 {
            let (host, count) = (rng.choice(&names).unwrap(), rng.u64(1..4));
            tally.add(host.as_bytes(), count).unwrap();
            *model.entry(host).or_insert(0) += count;
        }
        assert_eq!(tally.files.len(), FILES);
        let mut expected = Vec::from_iter(model.into_iter().map(|(host, n)| (Reverse(n), host)));
        expected.sort();
        let found = tally.largest(700, usize::MAX).unwrap();
        let found = found.iter().map(|one| (Reverse(one.count), &one.host));
        assert!(found.eq(expected.into_iter().take(700)));
        assert_eq!(dir.path().read_dir().unwrap().count(), 0);
    }

    #[test]
    fn an_answer_that_is_too_long_is_refused() {
        let tally = || {
            let mut tally = HostTally::new(PathBuf::new());
            let keys = (0..100).map(|n| format!("https://{n:02}.example/").into_bytes());
            tally.add_keys(&Vec::from_iter(keys)).unwrap();
            tally
        };
        assert_eq!(tally().largest(20, 1000).unwrap().len(), 20);
        assert!(matches!(tally().largest(30, 1000), Err(Error::TooLarge(_))));
    }
}
