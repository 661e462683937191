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

/// The table is full at this many hosts, or at `TABLE_NAME_BYTES` of their names.
const TABLE_HOSTS: usize = 7 << 13;
const TABLE_NAME_BYTES: usize = 1 << 20;

/// The most memory that a tally takes: a full table, the files' buffers and a chunk of keys.
pub const TALLY_BYTES: usize = 3 << 20;

/// How many temporary files a full table is divided among.
const FILES: usize = 64;

/// What a host takes in an answer, beside its name.
const HOST_BYTES: usize = 32;

pub struct HostTally {
    dir: PathBuf,
    seed: u64,
    /// The hosts of `table`, end to end.
    names: Vec<u8>,
    table: HashTable<HostSlot>,
    /// Empty until the table has been full.
    files: Vec<BufWriter<File>>,
}

/// A host's count, and where its name is in `HostTally::names`.
struct HostSlot {
    start: u32,
    length: u32,
    count: u64,
}

impl HostSlot {
    fn name<'a>(&self, names: &'a [u8]) -> &'a [u8] {
        &names[self.start as usize..][..self.length as usize]
    }
}

impl HostTally {
    /// `dir` is the folder for the temporary files.
    pub fn new(dir: PathBuf) -> Self {
        Self {
            dir,
            seed: fastrand::u64(..),
            names: Vec::new(),
            table: HashTable::new(),
            files: Vec::new(),
        }
    }

    /// Counts each key under its host. Keys that are not URLs are left out.
    pub fn add_keys(&mut self, keys: &[Vec<u8>]) -> Result<()> {
        let mut origins = keys.iter().filter_map(|key| url::origin(key)).peekable();
        while let Some(origin) = origins.next() {
            // Neighbouring keys often share an origin, whose host is then parsed only once.
            let mut count = 1;
            while origins.next_if_eq(&origin).is_some() {
                count += 1;
            }
            if let Some(host) = url::host(origin) {
                self.add(&host, count).map_err(|why| self.failed(why))?;
            }
        }
        Ok(())
    }

    /// The `limit` largest hosts, and among equals the first by name. Fails if they take more than
    /// `max_bytes`.
    pub fn largest(mut self, limit: usize, max_bytes: usize) -> Result<Vec<HostCount>> {
        let mut top = TopHosts {
            limit,
            max_bytes,
            heap: BinaryHeap::new(),
            bytes: 0,
        };
        self.drain(&mut |host, count| top.offer(host, count))
            .map_err(|why| self.failed(why))?;
        top.finish()
    }

    fn add(&mut self, host: &[u8], count: u64) -> io::Result<()> {
        let seed = self.seed;
        let hash = |name: &[u8]| xxh3_64_with_seed(name, seed);
        let hashed = hash(host);
        let is_same_host = |slot: &HostSlot| slot.name(&self.names) == host;
        if let Some(slot) = self.table.find_mut(hashed, is_same_host) {
            slot.count += count;
            return Ok(());
        }

        if self.table.len() == TABLE_HOSTS || self.names.len() + host.len() > TABLE_NAME_BYTES {
            self.spill()?;
        }
        let slot = HostSlot {
            start: self.names.len() as u32,
            length: host.len() as u32,
            count,
        };
        self.names.extend_from_slice(host);
        self.table
            .insert_unique(hashed, slot, |slot| hash(slot.name(&self.names)));
        Ok(())
    }

    /// Empties the table into the files. A record is a count (8), a name's length (4) and the name.
    fn spill(&mut self) -> io::Result<()> {
        while self.files.len() < FILES {
            let file = tempfile::tempfile_in(&self.dir)?;
            self.files.push(BufWriter::new(file));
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
            for slot in self.table.drain() {
                each(slot.name(&self.names), slot.count);
            }
            self.names.clear();
            return Ok(());
        }

        self.spill()?;
        let files = self.files.drain(..).map(BufWriter::into_inner);
        for mut file in files.collect::<Result<Vec<_>, _>>()? {
            // Under the old seed, this file's hosts would all go to one file again.
            self.seed = fastrand::u64(..);
            file.rewind()?;
            self.add_file(BufReader::new(file))?;
            self.drain(each)?;
        }
        Ok(())
    }

    /// Counts the records that `spill` wrote to one file.
    fn add_file(&mut self, mut file: BufReader<File>) -> io::Result<()> {
        let mut count = [0; 8];
        let mut length = [0; 4];
        let mut host = Vec::new();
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

/// The largest hosts among those offered so far.
struct TopHosts {
    limit: usize,
    max_bytes: usize,
    /// The host that would be listed last is on top.
    heap: BinaryHeap<RankedHost>,
    /// What the hosts in `heap` take. Once this passes `max_bytes`, nothing changes any more.
    bytes: usize,
}

/// Sorts as an answer lists hosts: the largest first, and then by name.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct RankedHost {
    count: Reverse<u64>,
    name: Vec<u8>,
}

impl TopHosts {
    fn offer(&mut self, name: &[u8], count: u64) {
        if self.bytes > self.max_bytes {
            return;
        }
        let count = Reverse(count);
        let beats = |last: &RankedHost| (count, name) < (last.count, &last.name[..]);
        if self.heap.len() >= self.limit && !self.heap.peek().is_some_and(beats) {
            return;
        }

        self.bytes += name.len() + HOST_BYTES;
        let name = name.to_vec();
        self.heap.push(RankedHost { count, name });
        if self.heap.len() > self.limit
            && let Some(last) = self.heap.pop()
        {
            self.bytes -= last.name.len() + HOST_BYTES;
        }
    }

    fn finish(self) -> Result<Vec<HostCount>> {
        if self.bytes > self.max_bytes {
            return Err(Error::TooLarge(format!(
                "that many hosts take more than {}: lower `limit`",
                Size(self.max_bytes as u64)
            )));
        }
        let hosts = self
            .heap
            .into_sorted_vec()
            .into_iter()
            .map(|ranked| HostCount {
                host: String::from_utf8_lossy(&ranked.name).into_owned(),
                count: ranked.count.0,
            });
        Ok(hosts.collect())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn counts_stay_exact_through_two_rounds_of_files() {
        let dir = tempfile::tempdir().unwrap();
        let mut tally = HostTally::new(dir.path().into());
        let mut model = HashMap::new();
        let mut rng = fastrand::Rng::with_seed(1);
        // Names this long fill the table with 16 hosts, so a file's share of them fills it too.
        let names = Vec::from_iter((0..900).map(|n| format!("{n:03}{}", "x".repeat(65_000))));
        for _ in 0..2000 {
            let host = rng.choice(&names).unwrap();
            let count = rng.u64(1..4);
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
