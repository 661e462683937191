//! From a file's bytes to its text. Only a magic number, a byte-order mark or a flag changes a
//! byte: a guess could make two different keys one.

use std::io::{self, Cursor, Read, Take};

use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;
use liblzma::read::XzDecoder;

use super::READ_BYTES;

/// A format's name, and how its files start. Each `?` stands for any byte.
pub type Magic = (&'static str, &'static [u8]);

/// niffler's own test would take a key that starts with `BZ` for bzip2, and would hold back a short
/// first line on a pipe.
pub const COMPRESSED: [Magic; 5] = [
    ("gzip", b"\x1f\x8b"),
    ("zstd", b"\x28\xb5\x2f\xfd"),
    ("xz", b"\xfd7zXZ\0"),
    ("bzip2", b"BZh?1AY&SY"),
    ("bzip2", b"BZh?\x17rE8P\x90"),
];

const BYTE_ORDER_MARKS: [Magic; 3] = [
    ("UTF-8", b"\xef\xbb\xbf"),
    ("UTF-16LE", b"\xff\xfe"),
    ("UTF-16BE", b"\xfe\xff"),
];

/// The text, and the encoding that it is being decoded from, if any.
pub fn text<'a>(
    file: impl Read + 'a,
    encoding: Option<&'static Encoding>,
) -> io::Result<(Box<dyn Read + 'a>, Option<&'static Encoding>)> {
    let (head, file) = read_magic(file, &COMPRESSED)?;
    let format = format_of(&head, &COMPRESSED);
    let mut bytes: Box<dyn Read> = Box::new(Cursor::new(head).chain(file));
    if let Some(format) = format {
        let unpacked = match format {
            // niffler ends at an xz file's first stream, and would drop the others in silence.
            "xz" => Box::new(XzDecoder::new_multi_decoder(bytes)),
            _ => (niffler::get_reader(bytes).map_err(|why| damaged(format, why))?).0,
        };
        bytes = Box::new(Unpacked(format, unpacked));
    }

    let (mut head, bytes) = read_magic(bytes, &BYTE_ORDER_MARKS)?;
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

/// Reads only while the bytes could still become a magic number, and returns them with the rest.
fn read_magic<R: Read>(file: R, magics: &[Magic]) -> io::Result<(Vec<u8>, Take<R>)> {
    let (mut head, mut rest) = (Vec::new(), file.take(u64::MAX));
    let could_match = |head: &[u8]| {
        (magics.iter()).any(|(_, magic)| magic.len() > head.len() && agrees(magic, head))
    };
    while could_match(&head) && rest.limit() > 0 {
        if rest.by_ref().take(1).read_to_end(&mut head)? == 0 {
            // A terminal would wait for another Ctrl-D.
            rest.set_limit(0);
        }
    }
    Ok((head, rest))
}

pub fn format_of(start: &[u8], magics: &[Magic]) -> Option<&'static str> {
    let found =
        (magics.iter()).find(|(_, magic)| start.len() >= magic.len() && agrees(magic, start));
    found.map(|(format, _)| *format)
}

fn agrees(magic: &[u8], bytes: &[u8]) -> bool {
    (magic.iter().zip(bytes)).all(|(magic, byte)| magic == byte || *magic == b'?')
}

/// Says that an error is the compressed data's, which the decoders' own messages do not.
struct Unpacked<'a>(&'static str, Box<dyn Read + 'a>);

impl Read for Unpacked<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.1.read(buffer).map_err(|why| damaged(self.0, why))
    }
}

fn damaged(format: &str, why: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!("its {format} data is damaged or cut short ({why})"))
}
