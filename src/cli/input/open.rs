//! From a file's bytes to its text. Only a magic number, a byte-order mark or a flag changes a
//! byte: a guess could make two different keys one.

use std::io::{self, Cursor, Read, Take};

use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;
use liblzma::read::XzDecoder;

use super::READ_BYTES;

/// How the files of one format start.
pub struct Magic {
    format: &'static str,
    /// Each `?` stands for any byte.
    pattern: &'static [u8],
}

impl Magic {
    pub const fn new(format: &'static str, pattern: &'static [u8]) -> Self {
        Self { format, pattern }
    }

    /// Whether `bytes` match the pattern as far as the shorter of the two goes.
    fn agrees_with(&self, bytes: &[u8]) -> bool {
        let mut pairs = self.pattern.iter().zip(bytes);
        pairs.all(|(&expected, &byte)| expected == byte || expected == b'?')
    }
}

/// These replace niffler's own test, which would take a key that starts with `BZ` for bzip2, and
/// would hold back a short first line on a pipe.
pub const COMPRESSED: [Magic; 5] = [
    Magic::new("gzip", b"\x1f\x8b"),
    Magic::new("zstd", b"\x28\xb5\x2f\xfd"),
    Magic::new("xz", b"\xfd7zXZ\0"),
    Magic::new("bzip2", b"BZh?1AY&SY"),
    Magic::new("bzip2", b"BZh?\x17rE8P\x90"),
];

const BYTE_ORDER_MARKS: [Magic; 3] = [
    Magic::new("UTF-8", b"\xef\xbb\xbf"),
    Magic::new("UTF-16LE", b"\xff\xfe"),
    Magic::new("UTF-16BE", b"\xfe\xff"),
];

/// A file's text, unpacked and without its byte-order mark.
pub struct Decoded<'a> {
    pub text: Box<dyn Read + 'a>,
    /// The encoding that the text is being converted from, or `None` if its bytes pass unchanged.
    pub from: Option<&'static Encoding>,
}

/// Opens a file's text. A byte-order mark overrides `encoding`.
pub fn decode<'a>(
    file: impl Read + 'a,
    encoding: Option<&'static Encoding>,
) -> io::Result<Decoded<'a>> {
    let mut head = Vec::new();
    let rest = read_magic(unpack(file)?, &BYTE_ORDER_MARKS, &mut head)?;
    let encoding = match Encoding::for_bom(&head) {
        Some((marked, _)) => {
            head.clear();
            marked
        }
        None => encoding.unwrap_or(UTF_8),
    };
    let bytes = Cursor::new(head).chain(rest);

    if encoding == UTF_8 {
        return Ok(Decoded {
            text: Box::new(bytes),
            from: None,
        });
    }
    let text = DecodeReaderBytesBuilder::new()
        .encoding(Some(encoding))
        .build_with_buffer(bytes, vec![0; READ_BYTES])?;
    Ok(Decoded {
        text: Box::new(text),
        from: Some(encoding),
    })
}

/// Decompresses a file if it starts with one of the [`COMPRESSED`] magic numbers.
fn unpack<'a>(file: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut head = Vec::new();
    let rest = read_magic(file, &COMPRESSED, &mut head)?;
    let format = format_of(&head, &COMPRESSED);
    let bytes: Box<dyn Read> = Box::new(Cursor::new(head).chain(rest));
    let Some(format) = format else {
        return Ok(bytes);
    };

    let decoder: Box<dyn Read> = if format == "xz" {
        // niffler ends at an xz file's first stream, and would drop the others in silence.
        Box::new(XzDecoder::new_multi_decoder(bytes))
    } else {
        let (decoder, _) = niffler::get_reader(bytes).map_err(|why| damaged(format, why))?;
        decoder
    };
    Ok(Box::new(Unpacked { format, decoder }))
}

/// Reads into `head` only while it could still become one of `magics`, and returns the rest of the
/// file.
fn read_magic<R: Read>(file: R, magics: &[Magic], head: &mut Vec<u8>) -> io::Result<Take<R>> {
    let could_match = |head: &[u8]| {
        magics
            .iter()
            .any(|magic| magic.pattern.len() > head.len() && magic.agrees_with(head))
    };
    let mut rest = file.take(u64::MAX);
    while could_match(head) {
        if rest.by_ref().take(1).read_to_end(head)? == 0 {
            // The file must not be read past its end: a terminal would wait for another Ctrl-D.
            rest.set_limit(0);
            break;
        }
    }
    Ok(rest)
}

/// The format of the first of `magics` that `start` begins with.
pub fn format_of(start: &[u8], magics: &[Magic]) -> Option<&'static str> {
    magics
        .iter()
        .find(|magic| start.len() >= magic.pattern.len() && magic.agrees_with(start))
        .map(|magic| magic.format)
}

/// A decoder whose errors say that the compressed data is at fault. The decoders' own do not.
struct Unpacked<'a> {
    format: &'static str,
    decoder: Box<dyn Read + 'a>,
}

impl Read for Unpacked<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.decoder
            .read(buffer)
            .map_err(|why| damaged(self.format, why))
    }
}

fn damaged(format: &str, why: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!("its {format} data is damaged or cut short ({why})"))
}
