//! The parts of a table, below their checksums. Any bytes are read without a panic, and what was
//! written is found where an ordered map finds it.

#![no_main]

use std::collections::BTreeMap;

use firstseen::internals::lsm::block::{BlockReader, BlockWriter};
use firstseen::internals::lsm::index::{Groups, IndexWriter, bounds};
use firstseen::internals::lsm::table::directory::Directory;

type Entries<'a> = BTreeMap<&'a [u8], Option<&'a [u8]>>;

fn read_anything(bytes: &[u8], key: &[u8]) {
    let mut reader = BlockReader::default();
    let _ = reader.seek(bytes, key, |_| {});
    while let Ok(Some(_)) = reader.step(bytes) {
        reader.value(bytes);
    }
    let _ = bounds(bytes);
    if let Ok(directory) = Directory::decode(bytes, key.len()) {
        assert_eq!(directory.encode(), bytes);
    }
    if let Ok(mut blocks) = Groups::read(bytes, 0).and_then(|groups| groups.seek(bytes, key)) {
        while let Ok(Some(_)) = blocks.next(bytes) {}
    }
}

fn seek_in_block(entries: &Entries, key: &[u8]) {
    let (mut block, mut reader) = (BlockWriter::default(), BlockReader::default());
    for (key, value) in entries {
        block.add(key, *value);
    }
    let found = reader.seek(&block.bytes, key, |_| {}).unwrap();
    let next = entries.range(key..).next();
    assert_eq!(
        found.map(|equal| (equal, reader.value(&block.bytes))),
        next.map(|(next, value)| (*next == key, *value))
    );
}

/// Each key is the bound of a block.
fn seek_in_index(entries: &Entries, key: &[u8]) {
    let (mut index, mut offset, mut expected) = (IndexWriter::default(), 0, Vec::new());
    for (bound, value) in entries {
        let length = 9 + 100 * value.map_or(0, <[u8]>::len);
        index.add(bound, offset..offset + length as u64);
        expected.extend((*bound >= key).then_some(offset..offset + length as u64));
        offset += length as u64;
    }
    let index = index.finish();
    let listed = bounds(&index).unwrap();
    assert!(
        listed
            .iter()
            .map(|block| &block.0[..])
            .eq(entries.keys().copied())
    );
    let mut blocks = (Groups::read(&index, 0).unwrap().seek(&index, key)).unwrap();
    let found = std::iter::from_fn(|| blocks.next(&index).unwrap());
    assert_eq!(Vec::from_iter(found), expected);
}

/// Each key is the bound of a page.
fn seek_in_directory(entries: &Entries, key: &[u8]) {
    let mut directory = Directory::default();
    for (bound, value) in entries {
        directory.push(bound, 9, value.map_or(0, <[u8]>::len), 7);
    }
    let read = Directory::decode(&directory.encode(), 0).unwrap();
    assert_eq!(read, directory);
    assert_eq!(read.page_of(key), entries.range(..key).count());
}

// The first line is the key to look for. Each other is `key=value`, or a deleted `key`.
libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut lines = input.split(|byte| *byte == b'\n');
    let key = lines.next().unwrap_or_default();
    read_anything(input.get(key.len() + 1..).unwrap_or_default(), key);

    let pairs = lines.map(|line| line.splitn(2, |byte| *byte == b'='));
    let entries = pairs.filter_map(|mut pair| Some((pair.next()?, pair.next())));
    let entries: Entries = entries.collect();
    seek_in_block(&entries, key);
    seek_in_index(&entries, key);
    seek_in_directory(&entries, key);
});
