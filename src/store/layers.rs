//! The store's contents at one instant: memtables over runs, newest first.

use std::sync::Arc;

use super::memtable::Memtable;
use super::merge::{Merge, Source};
use super::run::Run;
use super::table::filter_hash;
use super::{Scan, Slice, View};
use crate::Result;

#[derive(Clone)]
pub struct Layers {
    /// The only one that still grows.
    pub active: Arc<Memtable>,
    /// Full memtables that are being written to runs.
    pub sealed: Vec<Arc<Memtable>>,
    pub runs: Vec<Arc<Run>>,
}

pub struct DiskView {
    layers: Arc<Layers>,
    instant: usize,
}

impl DiskView {
    pub fn new(layers: Arc<Layers>) -> Self {
        Self {
            instant: layers.active.committed(),
            layers,
        }
    }

    fn memtables(&self) -> impl Iterator<Item = (&Arc<Memtable>, usize)> {
        let sealed = self
            .layers
            .sealed
            .iter()
            .map(|memtable| (memtable, usize::MAX));
        std::iter::once((&self.layers.active, self.instant)).chain(sealed)
    }
}

impl View for DiskView {
    fn get(&self, key: &[u8]) -> Result<Option<Slice>> {
        if let Some(value) = self
            .memtables()
            .find_map(|(table, instant)| table.get(key, instant))
        {
            return Ok(value.map(Slice::from));
        }
        let hash = filter_hash(key);
        for run in &self.layers.runs {
            if let Some(value) = run.get(key, hash)? {
                return Ok(value);
            }
        }
        Ok(None)
    }

    fn scan_from(&self, prefix: &[u8], from: &[u8]) -> Scan {
        let memtables = self.memtables().map(|(memtable, instant)| {
            Box::new(memtable.clone().scan(prefix, from, instant).map(Ok)) as Source
        });
        let runs = self.layers.runs.iter().map(|run| run.scan(prefix, from));
        let items = Merge::new(memtables.chain(runs).collect());
        let prefix = Slice::from(prefix);
        let items = items
            .take_while(move |item| !matches!(item, Ok((key, _)) if !key.starts_with(&prefix)));
        Box::new(items.filter_map(|item| item.map(|(key, value)| Some((key, value?))).transpose()))
    }
}
