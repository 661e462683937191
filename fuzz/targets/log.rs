//! A log frame is read whole or not at all, and only as the commit that it was written for.
//! It is found again behind any damage.

#![no_main]

use firstseen::internals::lsm::WriteBatch;
use firstseen::internals::lsm::wal::{LaterFrame, decode_frame, find_later_frame, frame_header};

const SALT: u64 = 1 << 40;
const COMMIT: u64 = 7;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let _ = decode_frame(&mut &input[..], SALT, COMMIT);
    let _ = find_later_frame(input, SALT, COMMIT);

    let frame = [&frame_header(SALT, COMMIT, input)[..], input].concat();
    let mut rest = &frame[..];
    let Some(batch) = decode_frame(&mut rest, SALT, COMMIT) else {
        assert_eq!(rest, frame);
        return;
    };
    assert!(rest.is_empty());
    assert_eq!(WriteBatch::decode(&batch.encode()).as_ref(), Some(&batch));

    let torn = &frame[..frame.len() - 1];
    assert_eq!(decode_frame(&mut &torn[..], SALT, COMMIT), None);
    assert_eq!(decode_frame(&mut &frame[..], SALT, COMMIT + 1), None);

    let after_damage = [input, &frame].concat();
    assert_eq!(
        find_later_frame(&after_damage, SALT, COMMIT - 1),
        Some(LaterFrame {
            skipped: input.len(),
            commit: COMMIT
        })
    );
    assert_eq!(find_later_frame(&after_damage, SALT, COMMIT), None);
});
