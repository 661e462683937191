//! From a file's bytes to its text. Only a magic number, a byte-order mark or a flag changes a
//! byte: a guess could make two different keys one.

use std::io::{self, Cursor, Read};

use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

use super::READ_BYTES;

const GZIP: &[u8] = b"\x1f\x8b";
const BYTE_ORDER_MARKS: [&[u8]; 3] = [b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff"];

/// Archives that are not unpacked here. Each `?` stands for any byte.
const ARCHIVES: [(&str, &[u8]); 5] = [
    ("zip", b"PK\x03\x04"),
    ("xz", b"\xfd7zXZ\0"),
    ("zstd", b"\x28\xb5\x2f\xfd"),
    ("bzip2", b"BZh?1AY&SY"),
    ("7z", b"7z\xbc\xaf\x27\x1c"),
];

/// Enough for [`archive_format`] and [`looks_wide`].
pub const START_BYTES: usize = 10;

/// The text, and the encoding that it is being decoded from, if any.
pub fn text<'a>(
    mut file: impl Read + 'a,
    encoding: Option<&'static Encoding>,
) -> io::Result<(Box<dyn Read + 'a>, Option<&'static Encoding>)> {
    let head = read_magic(&mut file, &[GZIP])?;
    let packed = head == GZIP;
    let file = Cursor::new(head).chain(file);
    let mut bytes: Box<dyn Read> = if packed {
        Box::new(Gunzip(MultiGzDecoder::new(file)))
    } else {
        Box::new(file)
    };

    let mut head = read_magic(&mut bytes, &BYTE_ORDER_MARKS)?;
    let marked = Encoding::for_bom(&head).map(|(encoding, _)| encoding);
    if marked.is_some() {
        head.clear();
    }
    let bytes = Cursor::new(head).chain(bytes);
    match marked.or(encoding).filter(|&encoding| encoding != UTF_8) {
        None => Ok((Box::new(bytes), None)),
        Some(encoding) => {
            let text = DecodeReaderBytesBuilder::new()
                .encoding(Some(encoding))
                .build_with_buffer(bytes, vec![0; READ_BYTES])?;
            Ok((Box::new(text), Some(encoding)))
        }
    }
}

/// Reads only while the bytes could still become a magic number, so a short first line on a pipe
/// is not held back.
fn read_magic(file: &mut impl Read, magics: &[&[u8]]) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    let could_match =
        |head: &[u8]| (magics.iter()).any(|m| m.len() > head.len() && m.starts_with(head));
    while could_match(&head) && file.take(1).read_to_end(&mut head)? > 0 {}
    Ok(head)
}

/// Parts of an archive would pass for keys.
pub fn archive_format(start: &[u8]) -> Option<&'static str> {
    let matches = |magic: &[u8]| {
        start.len() >= magic.len() && (magic.iter().zip(start)).all(|(m, b)| m == b || *m == b'?')
    };
    (ARCHIVES.iter()).find_map(|&(format, magic)| matches(magic).then_some(format))
}

/// Whether text starts like undecoded UTF-16, which is valid UTF-8 and would pass for keys.
pub fn looks_wide(start: &[u8]) -> bool {
    match *start {
        [a, 0, b, 0, ..] | [0, a, 0, b, ..] => a >= b' ' && b >= b' ',
        _ => false,
    }
}

/// Says that an error is the archive's, which the decoder's own messages do not.
struct Gunzip<R>(MultiGzDecoder<R>);

impl<R: Read> Read for Gunzip<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|error| {
            let why = format!("its gzip data is damaged or cut short ({error})");
            io::Error::new(error.kind(), why)
        })
    }
}
