//! Each kind of stored value is refused or read without a panic, and what is read survives a
//! round trip.

#![no_main]

use firstseen::internals::engine::embedded::schema::{self, Counts, Place, StoredLease, StoredRow};
use firstseen::internals::model::Holder;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Ok(row) = StoredRow::decode(input) {
        let mut buffer = Vec::new();
        row.encode(&mut buffer);
        assert_eq!(StoredRow::decode(&buffer), Ok(row));
    }
    if let Ok(counts) = Counts::decode(input) {
        assert_eq!(Counts::decode(&counts.encode()), Ok(counts));
    }
    let place = Place {
        holder: Holder::SetAside,
        turn: 0,
    };
    if let Ok(work) = schema::decode_unfinished(place, input) {
        let encoded = schema::encode_unfinished(&work);
        assert_eq!(schema::decode_unfinished(place, &encoded), Ok(work));
    }
    if let Ok(lease) = StoredLease::decode(input) {
        assert!(input.starts_with(&lease.encode()));
    }
    let _ = Place::split(input);
    if let Ok(keys) = schema::decode_receipt(input) {
        assert_eq!(schema::encode_receipt(&keys), input);
    }
    let _ = schema::decode_number(input);
    let _ = schema::set_of(input);
    let _ = schema::number_in(input, 1);
});
