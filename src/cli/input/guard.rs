//! Recognises input that would be misread as keys, and names the flag that would read it.

use super::open::{COMPRESSED, Magic, format_of};
use super::trim::trim;
use super::url_shape::may_be_url;
use super::{InputOptions, Syntax};
use crate::model::KeyKind;

const WHAT_IS_READ: &str = "Keys are read from lines of text, from CSV with --column, or from JSON \
    lines with --field, each plain or compressed with gzip, zstd, xz or bzip2";

const OVERRIDE: &str = "--format lines takes each line as it is";

/// How much of the first line is examined.
const FIRST_LINE_BYTES: usize = 1024;

/// How many lines are examined for a column after the URL.
const SAMPLE_LINES: usize = 10;

/// A tar archive has its magic number at this offset, after its first file's name and details.
const TAR_MAGIC_AT: usize = 256;
const TAR_MAGIC: &[u8] = b"\0ustar";

const COMPRESSED_EXTENSIONS: [&str; 5] = ["gz", "zst", "zstd", "xz", "bz2"];

#[rustfmt::skip]
const BINARY: [Magic; 13] = [
    Magic::new("a zip archive or a spreadsheet, such as xlsx", b"PK\x03\x04"),
    Magic::new("an empty zip archive", b"PK\x05\x06"),
    Magic::new("an xls spreadsheet or another Office file", b"\xd0\xcf\x11\xe0"),
    Magic::new("a 7z archive", b"7z\xbc\xaf\x27\x1c"),
    Magic::new("a rar archive", b"Rar!\x1a\x07"),
    Magic::new("compressed with lz4", b"\x04\x22\x4d\x18"),
    Magic::new("compressed with lz4", b"\x02\x21\x4c\x18"),
    Magic::new("compressed with pzstd", b"?\x2a\x4d\x18"),
    Magic::new("compressed with `compress`", b"\x1f\x9d"),
    Magic::new("a Parquet file", b"PAR1\x15"),
    Magic::new("an Arrow file", b"ARROW1\0"),
    Magic::new("a SQLite database", b"SQLite format 3\0"),
    Magic::new("a firstseen backup, which `firstseen restore` reads", b"firstseen backup?\0"),
];

/// These patterns are in lower case, and match in any case.
const MARKUP: [Magic; 10] = [
    Magic::new("XML, such as a sitemap", b"<?xml"),
    Magic::new("a sitemap", b"<urlset"),
    Magic::new("a sitemap", b"<sitemapindex"),
    Magic::new("XML or HTML", b"<!--"),
    Magic::new("a feed", b"<rss"),
    Magic::new("a feed", b"<feed"),
    Magic::new("HTML", b"<!doctype"),
    Magic::new("HTML", b"<html"),
    Magic::new("a WARC file", b"warc/?."),
    Magic::new("a PDF file", b"%pdf-"),
];

/// Refuses a file by its name and the start of its text.
pub fn check(name: &str, start: &[u8], options: &InputOptions) -> Result<(), String> {
    if options.expects_text() && looks_like_utf16(start) {
        return Err(
            "every other byte is zero, as in UTF-16 with no byte-order mark: give \
                    --encoding utf-16le or utf-16be, or save it as UTF-8"
                .into(),
        );
    }
    // Only `dedup` on bytes can make keys of a binary file.
    let may_be_binary = options.is_vouched_for && !options.expects_text();
    if !may_be_binary && let Some(what) = binary_format(start) {
        return Err(format!("it is {what}. {WHAT_IS_READ}"));
    }
    if options.is_vouched_for {
        return Ok(());
    }

    let line = first_line(start);
    // `dedup` on bytes is a tool for the lines of any text, markup included.
    if options.expects_text()
        && let Some(what) = format_of(&line.to_ascii_lowercase(), &MARKUP)
    {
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

/// The start of the first line that is not blank.
fn first_line(start: &[u8]) -> &[u8] {
    let mut lines = start.split(|&byte| byte == b'\n').map(trim);
    let line = lines.find(|line| !line.is_empty()).unwrap_or_default();
    &line[..line.len().min(FIRST_LINE_BYTES)]
}

/// What binary format a file has, by the start of its unpacked text. The answer follows "it is".
pub fn binary_format(start: &[u8]) -> Option<&'static str> {
    if let Some(format) = format_of(start, &BINARY) {
        Some(format)
    } else if format_of(start, &COMPRESSED).is_some() {
        Some("compressed twice")
    } else if start.get(TAR_MAGIC_AT..TAR_MAGIC_AT + TAR_MAGIC.len()) == Some(TAR_MAGIC) {
        Some("a tar archive")
    } else {
        None
    }
}

/// Undecoded UTF-16 is valid UTF-8, and would pass for keys.
fn looks_like_utf16(start: &[u8]) -> bool {
    match *start {
        [a, 0, b, 0, ..] | [0, a, 0, b, ..] => a >= b' ' && b >= b' ',
        _ => false,
    }
}

/// Why a file does not seem to have one key on each line, if it does not.
fn misread_as_lines(name: &str, start: &[u8], first_line: &[u8], kind: KeyKind) -> Option<String> {
    let column = "give --column the name or the number of the keys' column";
    let json = "give --field the name of the keys' field, or --format jsonl if each line is one \
                JSON string";

    match extension(&name.to_lowercase()) {
        Some("csv" | "tsv" | "psv") => {
            return Some(format!("its name says that it is a table: {column}"));
        }
        Some("json" | "jsonl" | "ndjson" | "jl") => {
            return Some(format!("its name says that it is JSON: {json}"));
        }
        _ => {}
    }
    if first_line.contains(&0) {
        return Some(format!("it is not text. {WHAT_IS_READ}"));
    }
    if first_line.starts_with(b"{\"") {
        return Some(format!("it starts with a JSON object: {json}"));
    }
    if kind != KeyKind::Url {
        return None;
    }

    if !first_line.is_empty() && !may_be_url(first_line) {
        return Some(match first_line[0] {
            b'{' | b'[' => format!("it starts with JSON, not a URL: {json}"),
            b'"' => format!(
                "it starts with a quote, not a URL: {column}, or --format jsonl for JSON strings"
            ),
            _ => format!("its first line is not a URL. If it is a table, {column}"),
        });
    }
    if has_a_last_column(start) {
        return Some(format!(
            "its lines seem to have a column after the URL: {column}, and --delimiter"
        ));
    }
    None
}

/// A file name's last extension that does not name a compression, such as `csv` in `a.csv.gz`.
fn extension(name: &str) -> Option<&str> {
    let (_, extensions) = name.split_once('.')?;
    extensions
        .rsplit('.')
        .find(|extension| !COMPRESSED_EXTENSIONS.contains(extension))
}

/// Whether the first lines all end in a column. One URL may look so, but hardly all of a list.
fn has_a_last_column(start: &[u8]) -> bool {
    let lines: Vec<&[u8]> = start
        .split_inclusive(|&byte| byte == b'\n')
        .filter(|line| line.ends_with(b"\n"))
        .map(trim)
        .filter(|line| !line.is_empty())
        .take(SAMPLE_LINES)
        .collect();
    lines.len() > 1 && lines.into_iter().all(ends_in_a_column)
}

/// Whether a line ends like `,41` or ` [200]`.
fn ends_in_a_column(line: &[u8]) -> bool {
    let digits = line
        .iter()
        .rev()
        .take_while(|byte| byte.is_ascii_digit())
        .count();
    match line[..line.len() - digits] {
        [.., b',' | b';' | b'|' | b' '] => digits > 0,
        _ => line.ends_with(b"]") && line.windows(2).any(|pair| pair == b" ["),
    }
}
