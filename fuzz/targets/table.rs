//! The parts of a table, below their checksums. Any bytes are read without a panic, and what was
//! written is found where an ordered map finds it.

#![no_main]

use std::collections::BTreeMap;

use firstseen::internals::lsm::block::{BlockReader, BlockWriter};
use firstseen::internals::lsm::index::{self, Groups, IndexWriter};
use firstseen::internals::lsm::table::directory::Directory;

type Entries<'a> = BTreeMap<&'a [u8], Option<&'a [u8]>>;

fn read_anything(bytes: &[u8], key: &[u8]) {
    let mut reader = BlockReader::default();
    let _ = reader.seek(bytes, key, |_| {});
    while let Ok(Some(_)) = reader.step(bytes) {
        reader.value(bytes);
    }
    let _ = index::entries(bytes);
    if let Ok(directory) = Directory::decode(bytes, key.len()) {
        assert_eq!(directory.encode(), bytes);
    }
    if let Ok(groups) = Groups::read(bytes, 0)
        && let Ok(mut blocks) = groups.seek(bytes, key)
    {
        while let Ok(Some(_)) = blocks.next(bytes) {}
    }
}

fn seek_in_block(entries: &Entries, key: &[u8]) {
    let mut block = BlockWriter::default();
    for (key, value) in entries {
        block.add(key, *value);
    }
    let mut reader = BlockReader::default();
    let found = reader.seek(&block.bytes, key, |_| {}).unwrap();
    let next = entries.range(key..).next();
    assert_eq!(
        found.map(|equal| (equal, reader.value(&block.bytes))),
        next.map(|(next, value)| (*next == key, *value))
    );
}

/// Each key is the bound of a block.
fn seek_in_index(entries: &Entries, key: &[u8]) {
    let mut writer = IndexWriter::default();
    let mut offset = 0;
    let mut expected = Vec::new();
    for (bound, value) in entries {
        let length = 9 + 100 * value.map_or(0, <[u8]>::len);
        let place = offset..offset + length as u64;
        offset = place.end;
        writer.add(bound, place.clone());
        if *bound >= key {
            expected.push(place);
        }
    }
    let index = writer.finish();

    let listed = index::entries(&index).unwrap();
    let bounds = listed.iter().map(|entry| &entry.bound[..]);
    assert!(bounds.eq(entries.keys().copied()));

    let groups = Groups::read(&index, 0).unwrap();
    let mut blocks = groups.seek(&index, key).unwrap();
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

    let mut entries = Entries::new();
    for line in lines {
        let mut parts = line.splitn(2, |byte| *byte == b'=');
        entries.insert(parts.next().unwrap_or_default(), parts.next());
    }
    seek_in_block(&entries, key);
    seek_in_index(&entries, key);
    seek_in_directory(&entries, key);
});
