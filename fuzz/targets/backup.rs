//! A backup is refused or read without a panic, and what is read can be written and read again.

#![no_main]

use firstseen::internals::backup::{BackupReader, encode};
use firstseen::internals::model::Record;
use futures_util::{FutureExt, StreamExt, stream};
use xxhash_rust::xxh3::xxh3_64_with_seed;

const HEADER_BYTES: usize = 28;

fn read(file: &[u8]) -> firstseen::Result<Vec<Record>> {
    let frames: firstseen::Result<Vec<_>> = BackupReader::new(file)?.collect();
    Ok(frames?.concat())
}

fn write(records: Vec<Record>) -> Vec<u8> {
    let pieces = encode(stream::iter([Ok(records)]).boxed()).map(Result::unwrap);
    pieces.collect::<Vec<_>>().now_or_never().unwrap().concat()
}

/// A file whose one frame is `body`, under good checksums.
fn sealed(header: &[u8], body: &[u8]) -> Vec<u8> {
    let mut file = header.to_vec();
    for frame in [body, &[]] {
        let seed = u64::from_le_bytes(*file.last_chunk().unwrap());
        file.extend((frame.len() as u32).to_le_bytes());
        file.extend(frame);
        file.extend(xxh3_64_with_seed(frame, seed).to_le_bytes());
    }
    file
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let header = &write(Vec::new())[..HEADER_BYTES];
    let _ = read(input);
    let _ = read(&[header, input].concat());
    match read(&sealed(header, input)) {
        Ok(records) => assert_eq!(read(&write(records.clone())), Ok(records)),
        Err(error) => assert!(!error.to_string().contains("checksum"), "{error}"),
    }
});
