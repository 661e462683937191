//! Recognises input that would be misread as keys, and names the flag that would read it.

use super::open::{COMPRESSED, Magic, format_of};
use super::trim::trim;
use super::url_shape::may_be_url;
use super::{InputOptions, Syntax};
use crate::model::KeyKind;

const WHAT_IS_READ: &str = "Keys are read from lines of text, from CSV with --column, or from JSON \
    lines with --field, each plain or compressed with gzip, zstd, xz or bzip2";

const OVERRIDE: &str = "--format lines takes each line as it is";

#[rustfmt::skip]
const BINARY: [Magic; 13] = [
    ("a zip archive or a spreadsheet, such as xlsx", b"PK\x03\x04"),
    ("an empty zip archive", b"PK\x05\x06"),
    ("an xls spreadsheet or another Office file", b"\xd0\xcf\x11\xe0"),
    ("a 7z archive", b"7z\xbc\xaf\x27\x1c"),
    ("a rar archive", b"Rar!\x1a\x07"),
    ("compressed with lz4", b"\x04\x22\x4d\x18"),
    ("compressed with lz4", b"\x02\x21\x4c\x18"),
    ("compressed with pzstd", b"?\x2a\x4d\x18"),
    ("compressed with `compress`", b"\x1f\x9d"),
    ("a Parquet file", b"PAR1\x15"),
    ("an Arrow file", b"ARROW1\0"),
    ("a SQLite database", b"SQLite format 3\0"),
    ("a firstseen backup, which `firstseen restore` reads", b"firstseen backup?\0"),
];

/// In lower case.
const MARKUP: [Magic; 10] = [
    ("XML, such as a sitemap", b"<?xml"),
    ("a sitemap", b"<urlset"),
    ("a sitemap", b"<sitemapindex"),
    ("XML or HTML", b"<!--"),
    ("a feed", b"<rss"),
    ("a feed", b"<feed"),
    ("HTML", b"<!doctype"),
    ("HTML", b"<html"),
    ("a WARC file", b"warc/?."),
    ("a PDF file", b"%pdf-"),
];

/// Refuses a file by its name and the start of its text.
pub fn check(name: &str, start: &[u8], options: &InputOptions) -> Result<(), String> {
    if options.expects_text() && looks_wide(start) {
        return Err(
            "every other byte is zero, as in UTF-16 with no byte-order mark: give \
                    --encoding utf-16le or utf-16be, or save it as UTF-8"
                .into(),
        );
    }
    // Only `dedup` on bytes can make keys of a binary file.
    let may_be_binary = options.is_vouched_for && !options.expects_text();
    if let Some(what) = binary_format(start).filter(|_| !may_be_binary) {
        return Err(format!("it is {what}. {WHAT_IS_READ}"));
    }
    if options.is_vouched_for {
        return Ok(());
    }
    let mut lines = start.split(|&byte| byte == b'\n').map(trim);
    let line = lines.find(|line| !line.is_empty()).unwrap_or_default();
    let line = &line[..line.len().min(1024)];
    // `dedup` on bytes is a tool for the lines of any text.
    let markup = format_of(&line.to_ascii_lowercase(), &MARKUP).filter(|_| options.expects_text());
    if let Some(what) = markup {
        return Err(format!(
            "it is {what}: extract its URLs first. {WHAT_IS_READ}"
        ));
    }
    match options.syntax {
        Syntax::Lines if options.expects_text() => {
            match misread_as_lines(name, start, line, options.kind) {
                Some(why) => Err(format!("{why}; {OVERRIDE}")),
                None => Ok(()),
            }
        }
        Syntax::Field(_) if line.starts_with(b"[") => {
            Err("it is a JSON array, not one object per line: pass it through jq -c '.[]'".into())
        }
        _ => Ok(()),
    }
}

pub fn binary_format(start: &[u8]) -> Option<&'static str> {
    let is_tar = start.get(256..262) == Some(b"\0ustar");
    (format_of(start, &BINARY))
        .or(format_of(start, &COMPRESSED).map(|_| "compressed twice"))
        .or(is_tar.then_some("a tar archive"))
}

/// Undecoded UTF-16 is valid UTF-8, and would pass for keys.
fn looks_wide(start: &[u8]) -> bool {
    match *start {
        [a, 0, b, 0, ..] | [0, a, 0, b, ..] => a >= b' ' && b >= b' ',
        _ => false,
    }
}

fn misread_as_lines(name: &str, start: &[u8], first_line: &[u8], kind: KeyKind) -> Option<String> {
    let name = name.to_lowercase();
    let mut extensions = name.rsplit('.').take(name.matches('.').count());
    let extension = extensions.find(|text| !["gz", "zst", "zstd", "xz", "bz2"].contains(text));
    let is_no_url = kind == KeyKind::Url && !first_line.is_empty() && !may_be_url(first_line);
    let column = "give --column the name or the number of the keys' column";
    let json = "give --field the name of the keys' field, or --format jsonl if each line is one \
                JSON string";
    Some(match (extension, first_line.first()) {
        (Some("csv" | "tsv" | "psv"), _) => format!("its name says that it is a table: {column}"),
        (Some("json" | "jsonl" | "ndjson" | "jl"), _) => {
            format!("its name says that it is JSON: {json}")
        }
        _ if first_line.contains(&0) => format!("it is not text. {WHAT_IS_READ}"),
        _ if first_line.starts_with(b"{\"") => format!("it starts with a JSON object: {json}"),
        (_, Some(b'{' | b'[')) if is_no_url => format!("it starts with JSON, not a URL: {json}"),
        (_, Some(b'"')) if is_no_url => format!(
            "it starts with a quote, not a URL: {column}, or --format jsonl for JSON strings"
        ),
        _ if is_no_url => format!("its first line is not a URL. If it is a table, {column}"),
        _ if kind == KeyKind::Url && has_a_last_column(start) => {
            format!("its lines seem to have a column after the URL: {column}, and --delimiter")
        }
        _ => return None,
    })
}

/// Whether the first lines all end like `,41` or ` [200]`. One URL may, but hardly all of a list.
fn has_a_last_column(start: &[u8]) -> bool {
    let ends_in_a_column = |line: &&[u8]| {
        let digits = line
            .iter()
            .rev()
            .take_while(|byte| byte.is_ascii_digit())
            .count();
        match line[..line.len() - digits] {
            [.., b',' | b';' | b'|' | b' '] => digits > 0,
            _ => line.ends_with(b"]") && line.windows(2).any(|pair| pair == b" ["),
        }
    };
    let whole = start
        .split_inclusive(|&byte| byte == b'\n')
        .filter(|line| line.ends_with(b"\n"));
    let lines = Vec::from_iter(whole.map(trim).filter(|line| !line.is_empty()).take(10));
    lines.len() > 1 && lines.iter().all(ends_in_a_column)
}
