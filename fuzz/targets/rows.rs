//! Each kind of stored value is refused or read without a panic, and what is read survives a
//! round trip.

#![no_main]

use firstseen::internals::engine::embedded::schema::{self, Counts, StoredRow};
use firstseen::internals::model::Holder;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Ok(row) = StoredRow::decode(input) {
        let mut buffer = [0; StoredRow::MAX_LEN];
        assert_eq!(StoredRow::decode(row.encode(&mut buffer)), Ok(row));
    }
    if let Ok(counts) = Counts::decode(input) {
        assert!(input.starts_with(&counts.encode()));
    }
    if let Ok(work) = schema::decode_unfinished(Holder::SetAside, input) {
        assert_eq!(schema::encode_unfinished(&work), input);
    }
    if let Ok(keys) = schema::decode_receipt(input) {
        assert_eq!(schema::encode_receipt(&keys), input);
    }
    let _ = schema::decode_number(input);
    let _ = (schema::set_of(input), schema::number_in(input, 1));
});
