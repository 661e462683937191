mod misread;
mod tables;

use std::io::{self, Read, Write};

use niffler::Format;

use super::*;
use crate::model::MAX_KEY_BYTES;
use crate::wire::json;
use crate::wire::key::JsonKey;

/// Gives one byte a read.
struct Trickle<'a>(&'a [u8]);

impl Read for Trickle<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (&mut self.0).take(1).read(buffer)
    }
}

fn batches(name: &str, file: impl Read, options: &InputOptions) -> (Vec<Lines>, Result<()>) {
    let mut batches = Vec::new();
    let ended = super::read(name, file, options, |batch| {
        batches.push(batch);
        true
    });
    (batches, ended)
}

/// Each key, `!N` for a bad line N, and `error: ...` for the end of a file that cannot be read.
fn events(file: impl Read, options: &InputOptions) -> Vec<String> {
    let mut keys = Vec::new();
    let mut bad = Vec::new();
    let (batches, ended) = batches("f", file, options);
    for batch in batches {
        keys.extend(batch.keys().map(|key| match str::from_utf8(key) {
            Ok(text) => text.to_owned(),
            Err(_) => key.escape_ascii().to_string(),
        }));
        bad.extend(batch.bad.iter().map(|bad| format!("!{}", bad.line)));
    }
    if let Err(error) = ended {
        bad.push(format!("error: {error}"));
    }
    [keys, bad].concat()
}

/// The result must not depend on how the bytes arrive.
#[track_caller]
fn read(file: impl AsRef<[u8]>, options: &InputOptions) -> Vec<String> {
    let whole = events(file.as_ref(), options);
    assert_eq!(events(Trickle(file.as_ref()), options), whole);
    whole
}

#[track_caller]
fn assert_refused(file: impl AsRef<[u8]>, options: &InputOptions, why: &str) {
    let file = file.as_ref();
    for mut events in [events(file, options), events(Trickle(file), options)] {
        let last = events.pop().unwrap();
        assert!(last.starts_with("error") && last.contains(why), "{last}");
    }
}

/// The reason for the first bad line.
fn reason(file: impl AsRef<[u8]>, options: &InputOptions) -> String {
    let (batches, _) = batches("f", file.as_ref(), options);
    let first = batches.into_iter().flat_map(|batch| batch.bad).next();
    first.unwrap().why.into()
}

fn with(change: impl FnOnce(&mut InputOptions)) -> InputOptions {
    let mut options = InputOptions::default();
    change(&mut options);
    options
}

fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    compressed(Format::Gzip, bytes)
}

fn compressed(format: Format, bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut file = Vec::new();
    let mut encoder =
        niffler::get_writer(Box::new(&mut file), format, niffler::Level::One).unwrap();
    encoder.write_all(bytes.as_ref()).unwrap();
    drop(encoder);
    file
}

fn utf16(text: &str, order: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(order).collect()
}

#[test]
fn every_way_of_saving_gives_the_same_keys() {
    let files = [
        "a\ncafé\n😀\n".into(),
        "a\r\ncafé\r\n😀\r\n".into(),
        "\u{feff}a\ncafé\n😀".into(),
        "\n\r\na\n\n\ncafé\n😀\r".into(),
        utf16("\u{feff}a\r\ncafé\r\n😀", u16::to_le_bytes),
        utf16("\u{feff}a\ncafé\n😀\n", u16::to_be_bytes),
        gzip("\u{feff}a\ncafé\n😀"),
        [gzip("a\nca"), gzip(""), gzip("fé\n😀\n")].concat(),
        [
            gzip("\u{feff}a\r\n"),
            gzip("\u{feff}"),
            gzip("\u{feff}café\n😀"),
        ]
        .concat(),
        utf16("\u{feff}a\n\u{feff}café\n😀", u16::to_le_bytes),
        gzip(utf16("\u{feff}a\ncafé\n😀\n", u16::to_le_bytes)),
    ];
    for file in files {
        assert_eq!(read(file, &InputOptions::default()), ["a", "café", "😀"]);
    }
    for empty in [&b""[..], b"\xef\xbb\xbf", b"\xff\xfe", &gzip("")] {
        assert!(read(empty, &InputOptions::default()).is_empty());
    }
}

#[test]
fn each_compression_is_read_to_its_last_stream_or_fails() {
    let options = InputOptions::default();
    for format in [Format::Gzip, Format::Zstd, Format::Lzma, Format::Bzip] {
        let streams = ["", "a\nb", "", "c\nd\n"].map(|text| compressed(format, text));
        let file = streams.concat();
        assert_eq!(read(&file, &options), ["a", "bc", "d"], "{format:?}");
        assert_refused(&file[..file.len() - 3], &options, "cut short");
        assert_refused([&file, &b"more keys\n"[..]].concat(), &options, "damaged");
        assert_refused(gzip(&file), &options, "compressed twice");
    }
    assert_eq!(read("BZh9\nBZ1\n", &options), ["BZh9", "BZ1"]);
}

#[test]
fn a_field_gives_its_string_or_number() {
    let options = with(|o| o.syntax = Syntax::Field("url".into()));
    let page = "x".repeat(2 * MAX_LINE_BYTES);
    let good = format!(
        "{{\"url\": \"a\\/\", \"in\": {{\"url\": 1}}}}\r\n\n{{\"\\u0075rl\": 18446744073709551615}}\n\
         {{\"page\": \"{page}\", \"url\": \"b\"}}"
    );
    assert_eq!(
        events(good.as_bytes(), &options),
        ["a/", "18446744073709551615", "b"]
    );
    let bad = [
        r#"{"link": "a"}"#,
        r#"{"url": null}"#,
        r#"{"url": ["a"]}"#,
        r#"{"url": " "}"#,
        r#"{"url": "a\nb"}"#,
        r#"{"url": "a", "url": "b"}"#,
        r#"{"url": "a"}{"url": "b"}"#,
        r#""a""#,
    ];
    for line in bad {
        assert_eq!(read(line, &options), ["!1"], "{line}");
    }
    assert_refused("[\n{\"url\": \"a\"}\n]", &options, "jq");
}

#[test]
fn other_bytes_pass_unchanged_unless_text_is_needed() {
    let file = b"\xef\xbb\n\xe8\n a\0\rb \n";
    assert_eq!(
        read(file, &InputOptions::default()),
        [r"\xef\xbb", r"\xe8", " a\0\rb "]
    );
    assert_eq!(
        read(file, &with(|o| o.utf8_only = true)),
        ["!1", "!2", "!3"]
    );
}

#[test]
fn a_named_encoding_decodes_and_a_byte_order_mark_wins() {
    let latin = with(|o| o.encoding = Some(encoding_rs::WINDOWS_1252));
    assert_eq!(read(b"caf\xe9\n", &latin), ["café"]);
    assert_eq!(read("\u{feff}café\n", &latin), ["café"]);
}

#[test]
fn undecodable_lines_are_bad_and_never_merged() {
    let lone_surrogates = b"\xff\xfe\x00\xd8\n\0\x01\xd8\n\0a\0\n\0b";
    assert_eq!(
        read(lone_surrogates, &InputOptions::default()),
        ["a", "!1", "!2", "!4"]
    );
}

#[test]
fn spaces_count_only_in_bytes() {
    let file = " 1\t\n\u{a0}2\u{a0}\n  \n\u{feff}3\n";
    let integers = with(|o| o.kind = KeyKind::Integer);
    assert_eq!(read(file, &integers), ["1", "2", "3"]);
    assert_eq!(
        read(file, &InputOptions::default()).concat(),
        file.replace(['\n', '\u{feff}'], "")
    );
}

#[test]
fn files_that_would_be_misread_are_refused() {
    let text = with(|o| o.utf8_only = true);
    assert_refused(utf16("ab\n", u16::to_le_bytes), &text, "--encoding");
    assert_refused(utf16("ab\n", u16::to_be_bytes), &text, "--encoding");
    for file in ["a\rb\rc\r", "a\rb\rc\n", "a\rb\r\n\n"] {
        assert_refused(file, &text, "CR alone");
        assert_refused(file, &InputOptions::default(), "CR alone");
    }
}

#[test]
fn text_holds_no_cr_or_nul() {
    let file = "/a\rb\n/c\0d\n/e\n";
    for options in [
        with(|o| o.utf8_only = true),
        with(|o| o.kind = KeyKind::Url),
    ] {
        assert_eq!(read(file, &options), ["/e", "!1", "!2"]);
        assert!(reason(file, &options).contains("CR alone"));
        assert!(reason(file.replace('\r', ""), &options).contains("NUL"));
    }
    assert_eq!(read(file, &InputOptions::default()).join("\n") + "\n", file);
}

#[test]
fn a_cut_archive_is_an_error_and_its_last_line_is_no_key() {
    let file = [gzip("whole\nhal"), gzip("f\n")[..12].to_vec()].concat();
    let events = read(file, &InputOptions::default());
    assert_eq!((events.len(), &*events[0]), (2, "whole"));
    assert!(events[1].contains("gzip"), "{events:?}");
}

#[test]
fn a_long_line_is_bad_and_the_next_is_read() {
    let line = |length: usize| io::repeat(b'x').take(length as u64).chain(&b"\n"[..]);
    let file = line(MAX_KEY_BYTES)
        .chain(line(MAX_KEY_BYTES + 1))
        .chain(line(3 * MAX_LINE_BYTES))
        .chain(line(1));
    let longest = "x".repeat(MAX_KEY_BYTES);
    assert_eq!(
        events(file, &InputOptions::default()),
        [&longest, "x", "!2", "!3"]
    );
}

#[test]
fn json_lines_hold_strings_numbers_and_hex() {
    let good = r#"" a\/\n"
        18446744073709551615

        {"hex": "fF00"}"#;
    let bad = [
        "a",
        "1.5",
        "-1",
        "null",
        r#""""#,
        r#""a" "b""#,
        r#""\ud800""#,
        r#"{"hex":"f"}"#,
    ];
    let options = InputOptions {
        syntax: Syntax::Jsonl,
        kind: KeyKind::Url,
        ..InputOptions::default()
    };
    assert_eq!(
        read(good, &options),
        [" a/\n", "18446744073709551615", r"\xff\x00"]
    );
    for line in bad {
        assert_eq!(read(line, &options), ["!1"], "{line}");
    }
}

#[test]
fn what_is_written_reads_back_as_the_same_keys() {
    let pieces: [&[u8]; 12] = [
        b"a",
        b"a\0",
        b"\0",
        b" ",
        b"\r",
        b"\n",
        b"\"",
        b"\\",
        b"\x1f\x8b",
        b"\xff\xfe",
        "\u{feff}".as_bytes(),
        "\u{a0}".as_bytes(),
    ];
    let mut rng = fastrand::Rng::with_seed(1);
    let mut carried = 0;
    for round in 0..5000 {
        let mut key = || -> Vec<u8> {
            let parts = (0..rng.usize(1..4)).map(|_| rng.choice(pieces).unwrap());
            parts.flatten().copied().collect()
        };
        let keys = [key(), key()];
        let kind = [KeyKind::Bytes, KeyKind::Url][round % 2];
        let reads_back = |syntax: Syntax, write: fn(&mut Vec<u8>, &[u8])| {
            let mut file = Vec::new();
            for key in &keys {
                write(&mut file, key);
                file.push(b'\n');
            }
            let options = InputOptions {
                syntax,
                kind,
                utf8_only: true,
                is_vouched_for: true,
                ..InputOptions::default()
            };
            let (batches, _) = batches("f", &file[..], &options);
            assert_eq!(
                batches.iter().flat_map(Lines::keys).collect::<Vec<_>>(),
                keys
            );
        };
        reads_back(Syntax::Jsonl, |file, key| {
            json::write(file, &JsonKey(KeyKind::Bytes, key.into()))
        });
        if (0..2).all(|at| unfit_for_a_line(&keys[at], kind, at == 0).is_none()) {
            reads_back(Syntax::Lines, |file, key| file.extend(key));
            carried += 1;
        }
    }
    assert!(carried > 100, "{carried}");
}
