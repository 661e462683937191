//! Reads a body of keys straight into a batch.
//!
//! The quick pass takes the keys as the JSON parser decodes them, with no allocation for each, and
//! gives up at the first that is not a plain key. The careful pass then reads the body again and
//! looks at each key's JSON text, so that a bad one is rejected alone.
//!
//! `object` runs a pass. It looks each field up in the body's `shape`, and hands the value to
//! `keys` or `options`, which fill in the state in `pass`.
//!
//! The visitors keep serde from quoting a long value in an error, which would take several times
//! the body's size.

mod keys;
mod object;
mod options;
mod pass;
mod shape;
mod values;
mod versions;

use std::sync::LazyLock;

use bytes::Bytes;
use memchr::memmem::Finder;

use super::json::{longest_list, object_text};
use super::problem::{Code, Problem};
use crate::service::{BatchSpec, Extras, KeySource, KeysRequest, SourceSize};
use pass::{Mode, Pass};

pub use shape::Shape;

/// A body of keys as the server received it, not yet parsed.
pub struct KeysBody {
    pub shape: Shape,
    pub bytes: Bytes,
}

impl KeySource for KeysBody {
    type Error = Problem;

    fn size(&self) -> SourceSize {
        let commas = memchr::memchr_iter(b',', &self.bytes).count();
        SourceSize {
            bytes: self.bytes.len(),
            keys: commas + 1,
        }
    }

    fn count(&self) -> usize {
        longest_list(&self.bytes)
    }

    /// Guesses from the field names in the raw text, without parsing it.
    fn extras(&self) -> Extras {
        static NAME_END: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new("\":"));

        let mut extras = Extras::default();
        if self.shape != Shape::Claim {
            return extras;
        }
        let body = &self.bytes[..];
        for end in NAME_END.find_iter(body) {
            let follows = |name: &str| body[..end].ends_with(name.as_bytes());
            extras.is_unfinished |= follows("\"lease") || follows("\"queue");
            extras.has_versions |= follows("\"version") || follows("\"versions");
        }
        extras
    }

    fn read(&self, spec: BatchSpec<'_>) -> Result<KeysRequest, Problem> {
        let text = object_text(&self.bytes)?;
        let run = |mode| object::read(Pass::new(spec, self.shape, mode), text);

        // Only the careful pass rejects the positions that the `BatchSpec` refuses.
        let first_mode = if spec.refusals.is_empty() {
            Mode::Quick
        } else {
            Mode::Careful
        };
        match run(first_mode) {
            Err(problem) if problem.code != Code::TooLarge => run(Mode::Careful),
            outcome => outcome,
        }
    }
}
