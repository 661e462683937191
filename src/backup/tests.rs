use std::num::NonZeroU64;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt, stream};

use super::check::MAX_RECEIPT_BYTES;
use super::write::Framer;
use super::*;
use crate::engine::MAX_WORK_BYTES;
use crate::model::{
    Holder, LeaseId, MAX_KEY_BYTES, MAX_PAYLOAD_BYTES, Record, RetryId, Row, SetChange,
    SetSettings, Unfinished,
};
use crate::{Error, Result};

const FIXTURE: &[u8] = include_bytes!("../../tests/fixtures/format-1.backup");

fn id(number: u64) -> NonZeroU64 {
    NonZeroU64::new(number).unwrap()
}

fn settings(name: &str, json: &str) -> SetSettings {
    let change: SetChange = serde_json::from_str(json).unwrap();
    let mut settings = change.create(name).unwrap();
    // The fixtures have this seed and these URL rules.
    settings.rules.seed = 7;
    settings.rules.url.version = 1;
    settings
}

fn set(name: &str, json: &str) -> Record {
    Record::Set(settings(name, json))
}

fn lease(number: u64, seconds: u64) -> Record {
    Record::Lease(LeaseId(id(number)), Duration::from_secs(seconds))
}

fn key_with(key: &[u8], expires_at: Option<u64>, unfinished: Option<Unfinished>) -> Record {
    let mut row = Row {
        first_seen: 1_700_000_000_000,
        expires_at,
        ..Row::default()
    };
    if unfinished.is_some() {
        row.retry_id = Some(RetryId(id(99)));
    }
    Record::Key(key.into(), row, unfinished)
}

fn key(key: &[u8]) -> Record {
    key_with(key, None, None)
}

fn unfinished(key: &str, holder: u64, spelling: Option<&str>, payload: Option<&str>) -> Record {
    let spelling = spelling.unwrap_or("");
    let payload = payload.unwrap_or("");
    let mut work = Unfinished::new(Holder::from_stored(holder), spelling.as_bytes(), payload);
    work.attempts = 2;
    key_with(key.as_bytes(), None, Some(work))
}

/// A key that has changed, failed and waits for its retry, as `alter` leaves it.
fn waiting(alter: fn(&mut Row, &mut Unfinished)) -> Record {
    let mut row = Row {
        version: Some("W/\"2\"".into()),
        changed_at: Some(5),
        ..Row::default()
    };
    let mut work = Unfinished::new(Holder::Delayed, b"", "[1]");
    work.turn = 7;
    work.set_history(0, 0xa1, "http_503");
    alter(&mut row, &mut work);
    Record::Key(b"https://a.example/waiting".into(), row, Some(work))
}

fn sample() -> Vec<Record> {
    [sample_of_format_1(), vec![waiting(|_, _| {})]].concat()
}

/// What the fixture holds.
fn sample_of_format_1() -> Vec<Record> {
    let urls = r#"{"keys":"url","sort_query":true,"drop_params":["utm_*"],"capacity":1000}"#;
    vec![
        set("accounts", r#"{"keys":"integer"}"#),
        key(&0u64.to_be_bytes()),
        key(&u64::MAX.to_be_bytes()),
        set("default", r#"{"capacity":1000,"fpr":0.01,"ttl":"90years"}"#),
        key(b"plain"),
        key(b"caf\xe9"),
        key_with(b"until 2200", Some(7_258_118_400_000), None),
        set("empty", r#"{"filter":"cuckoo","capacity":1000}"#),
        set("pages", urls),
        lease(0xa1, 3600),
        Record::Receipt(
            LeaseId(id(0xa1)),
            RetryId(id(99)),
            vec![b"https://a.example/held".into()],
        ),
        key(b"https://a.example/done?a=1&b=2"),
        unfinished("https://a.example/held", 0xa1, None, Some("[1]")),
        unfinished(
            "https://a.example/lapsed",
            0xb2,
            Some("HTTPS://A.example/lapsed#top"),
            Some(r#"{"depth":3}"#),
        ),
        unfinished("https://a.example/poison", 0, None, None),
    ]
}

/// The bytes that were written, and how the stream ended.
fn write_chunks(chunks: Vec<Result<Vec<Record>>>) -> (Vec<u8>, Result<()>) {
    let pieces = encode(stream::iter(chunks).boxed()).collect::<Vec<_>>();
    let mut bytes = Vec::new();
    for piece in pieces.now_or_never().unwrap() {
        match piece {
            Ok(piece) => bytes.extend(piece),
            Err(error) => return (bytes, Err(error)),
        }
    }
    (bytes, Ok(()))
}

fn write(records: &[Record]) -> Vec<u8> {
    let (bytes, ending) = write_chunks(records.chunks(4).map(|c| Ok(c.to_vec())).collect());
    ending.unwrap();
    bytes
}

/// Unlike `encode`, this takes records in any order.
fn write_unordered(records: &[Record]) -> Vec<u8> {
    let mut framer = Framer::new(VERSION);
    framer.records(records).unwrap();
    framer.frame(&[]);
    framer.take().into()
}

fn read(bytes: &[u8]) -> Result<Vec<Record>> {
    Ok(BackupReader::new(bytes)?
        .collect::<Result<Vec<_>>>()?
        .concat())
}

fn refusal(bytes: &[u8]) -> String {
    read(bytes).unwrap_err().to_string()
}

fn framed(version: u32, body: &[u8]) -> Vec<u8> {
    let mut framer = Framer::new(version);
    framer.frame(body);
    framer.frame(&[]);
    framer.take().into()
}

#[test]
fn records_come_back_as_written() {
    assert_eq!(read(&write(&sample())).unwrap(), sample());
    assert_eq!(read(&write(&[])).unwrap(), []);
}

#[test]
fn the_fixture_of_format_1_reads() {
    assert_eq!(read(FIXTURE).unwrap(), sample_of_format_1());
}

#[test]
fn a_large_chunk_is_split_and_an_empty_one_ends_nothing() {
    let mut records = vec![set("a", "{}")];
    records.extend((0..40).map(|n| key(&[n; MAX_KEY_BYTES])));
    let (bytes, _) = write_chunks(vec![Ok(vec![]), Ok(records.clone())]);
    assert_eq!(BackupReader::new(&bytes[..]).unwrap().count(), 8);
    assert_eq!(read(&bytes).unwrap(), records);
}

#[test]
fn a_failed_dump_leaves_no_end_marker() {
    let failure = Error::Unavailable("the store is gone".into());
    let (bytes, ending) = write_chunks(vec![Ok(sample()), Err(failure.clone()), Ok(vec![])]);
    assert_eq!(ending, Err(failure));
    assert!(refusal(&bytes).contains("cut short"));
}

#[test]
fn every_truncation_is_caught() {
    for length in 0..FIXTURE.len() {
        assert!(
            refusal(&FIXTURE[..length]).contains("cut short"),
            "{length}"
        );
    }
}

#[test]
fn every_flipped_bit_is_caught_and_none_passes_for_a_newer_format() {
    for bit in 0..FIXTURE.len() * 8 {
        let mut bytes = FIXTURE.to_vec();
        bytes[bit / 8] ^= 1 << (bit % 8);
        assert!(!refusal(&bytes).contains("newer"), "{bit}");
    }
}

#[test]
fn a_lost_frame_and_bytes_after_the_end_are_caught() {
    let records = [set("a", "{}"), key(b"1"), key(b"2"), key(b"3"), key(b"4")];
    let whole = write(&records);
    let shorter = write(&records[..4]);
    let end_marker = 12;
    let spliced = [
        &shorter[..shorter.len() - end_marker],
        &whole[whole.len() - end_marker..],
    ];
    assert!(refusal(&spliced.concat()).contains("wrong checksum"));
    assert!(refusal(&[FIXTURE, FIXTURE].concat()).contains("after its end"));
}

#[test]
fn a_newer_format_is_refused_by_name() {
    assert!(refusal(&framed(3, b"anything")).contains("has format 3"));
    assert!(refusal(b"https://a.example/\n").contains("not a firstseen backup"));
}

#[test]
fn records_that_no_server_writes_are_refused() {
    let altered = |alter: fn(&mut SetSettings)| {
        let mut settings = settings("a", "{}");
        alter(&mut settings);
        vec![Record::Set(settings)]
    };
    let in_set = |records: &[Record]| [&[set("a", "{}")], records].concat();
    let cases = [
        (vec![key(b"k")], "before any set"),
        (in_set(&[set("a", "{}")]), "a set twice"),
        (altered(|s| s.name = "../a".into()), "bad name"),
        (altered(|s| s.rules.url.version = 3), "URL rules"),
        (altered(|s| s.filter.fpr = Some(1.0)), "impossible settings"),
        (in_set(&[key(b"k"), lease(1, 1)]), "a lease after"),
        (in_set(&[lease(1, 1), lease(1, 2)]), "a lease twice"),
        (in_set(&[lease(1, 0)]), "impossible time"),
        (in_set(&[key_with(b"k", Some(u64::MAX), None)]), "time"),
        (in_set(&[key(b"")]), "empty or too long"),
        (in_set(&[key(&[1; MAX_KEY_BYTES + 1])]), "too long"),
        (in_set(&[unfinished("k", 1, None, Some("{"))]), "not JSON"),
        (in_set(&[lease(0x100, 1)]), "impossible id"),
        (in_set(&[waiting(|row, _| row.version = None)]), "version"),
        (
            in_set(&[waiting(|row, _| row.version = Some("v".repeat(257).into()))]),
            "version",
        ),
        (
            in_set(&[waiting(|_, work| {
                work.reason = Some("r".repeat(257).into())
            })]),
            "reason",
        ),
        (
            in_set(&[waiting(|_, work| work.holder = Holder::Queue(3))]),
            "place",
        ),
        (vec![sample()[0].clone(), key(b"12")], "no integer"),
    ];
    for (records, expected) in cases {
        let message = refusal(&write_unordered(&records));
        assert!(message.contains(expected), "{expected}: {message}");
    }
}

fn with_payload_of(bytes: usize) -> Record {
    unfinished("k", 1, None, Some(&"1".repeat(bytes)))
}

fn receipt(keys: Vec<Vec<u8>>) -> Record {
    Record::Receipt(LeaseId(id(1)), RetryId(id(99)), keys)
}

fn set_dropping(names: usize, name_bytes: usize) -> Record {
    let mut settings = settings("a", r#"{"keys":"url"}"#);
    let names = (0..names).map(|number| format!("{number:0name_bytes$}"));
    settings.rules.url.drop_params = names.collect();
    Record::Set(settings)
}

#[test]
fn values_that_are_larger_than_any_server_writes_are_refused() {
    let long_keys = vec![vec![1; MAX_KEY_BYTES]; MAX_RECEIPT_BYTES / MAX_KEY_BYTES + 1];
    let cases = [
        (
            with_payload_of(MAX_PAYLOAD_BYTES + 1),
            "a payload that is longer",
        ),
        (receipt(long_keys), "a receipt that is larger"),
        (set_dropping(257, 3), "`drop_params`"),
        (set_dropping(1, 257), "`drop_params`"),
    ];
    for (record, expected) in cases {
        let message = refusal(&write(&[set("first", "{}"), record]));
        assert!(message.contains(expected), "{expected}: {message}");
    }
}

#[test]
fn the_largest_values_that_a_server_writes_are_read() {
    // The lengths weigh most where keys are shortest. The last key may pass a reclaim's limit.
    let mut keys = Vec::new();
    let mut bytes = 0;
    for length in 1..=3 {
        for number in 0..1u32 << (8 * length) {
            if bytes + length >= MAX_WORK_BYTES {
                break;
            }
            keys.push(number.to_le_bytes()[..length].to_vec());
            bytes += length;
        }
    }
    keys.push(vec![1; MAX_KEY_BYTES]);

    let records = [
        set_dropping(256, 256),
        receipt(keys),
        with_payload_of(1 << 20),
    ];
    assert!(read(&write(&records)).unwrap() == records);
}

#[test]
#[should_panic(expected = "leases directly follow the set")]
fn a_lease_after_a_key_is_not_written() {
    write(&[set("a", "{}"), key(b"k"), lease(1, 1)]);
}

#[test]
fn garbage_under_a_good_checksum_is_refused_or_reads_back() {
    let mut body = Vec::new();
    for record in sample() {
        codec::put(&mut body, &record);
    }
    let mut rng = fastrand::Rng::with_seed(1);
    let mut refused = 0;
    for _ in 0..3000 {
        let mut body = body.clone();
        let at = rng.usize(..body.len());
        body[at] = rng.choice([0, 0xff, body[at] ^ 1]).unwrap();
        match read(&framed(VERSION, &body)) {
            Ok(records) => assert_eq!(read(&write(&records)).unwrap().len(), records.len()),
            Err(_) => refused += 1,
        }
    }
    assert!(refused > 1000, "{refused}");
}
