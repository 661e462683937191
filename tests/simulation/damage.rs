//! Damages one block of a table, and tells which entries it held.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use fastrand::Rng;
use firstseen::internals::engine::embedded::schema::Space;
use firstseen::internals::lsm::block::BlockReader;
use firstseen::internals::lsm::index;

use crate::server::DATA;
use crate::world::runs;

const CHECKSUM_BYTES: usize = 8;

/// Returns the store keys of the damaged block, or `None` if no block was damaged.
pub fn strike(rng: &mut Rng) -> Option<Vec<Vec<u8>>> {
    let extents = rng.choice(runs())?;
    let table = rng.choice(extents)?["table"].take();
    let number = |field: &str| table[field].as_u64().unwrap() as usize;
    let path = format!("{DATA}/{:016}.table", number("id"));
    let bytes = fs::read(&path).unwrap();

    let blocks = index::entries(&bytes[number("block_bytes")..][..number("index_bytes")]).unwrap();
    let nth = rng.usize(..blocks.len());
    let start: u64 = blocks[..nth].iter().map(|block| block.block_len).sum();
    let block = &bytes[start as usize..][..blocks[nth].block_len as usize - CHECKSUM_BYTES];

    let mut reader = BlockReader::default();
    let mut key = Vec::new();
    let mut keys = Vec::new();
    while reader.step_key(block, &mut key).unwrap().is_some() {
        keys.push(key.clone());
    }
    // The model knows nothing of sets that lose their names.
    let is_of_a_set =
        |key: &Vec<u8>| (Space::Counts as u8..=Space::Receipt as u8).contains(&key[0]);
    if !keys.iter().all(is_of_a_set) {
        return None;
    }

    let at = rng.usize(..block.len() - 1);
    let file = File::options().write(true).open(&path).unwrap();
    let damaged = [!block[at], !block[at + 1]];
    file.write_all_at(&damaged, start + at as u64).unwrap();
    file.sync_all().unwrap();
    tell!(
        "damaged a block of {} entries at byte {start} of {path}",
        keys.len()
    );
    Some(keys)
}

/// Deletes the files that a repair has kept, as an operator would.
pub fn clear_kept_files() {
    for file in fs::read_dir(format!("{DATA}/damaged"))
        .into_iter()
        .flatten()
    {
        fs::remove_file(file.unwrap().path()).unwrap();
    }
}
