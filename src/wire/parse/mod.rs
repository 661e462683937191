//! Reads a body of keys straight into a batch.
//!
//! The quick pass takes the keys as the JSON parser decodes them, with no allocation for each, and
//! gives up at the first that is not a plain key. The careful pass then reads the body again and
//! looks at each key's JSON text, so that a bad one is rejected alone.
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
use crate::model::KeyKind;
use crate::service::{BatchSpec, Extras, KeySource, KeysRequest};
use pass::Pass;

pub use shape::Shape;

/// A body as the server received it.
pub struct KeysBody(pub Shape, pub Bytes);

impl KeySource for KeysBody {
    type Error = Problem;

    fn size(&self) -> (usize, usize) {
        (self.1.len(), memchr::memchr_iter(b',', &self.1).count() + 1)
    }

    fn count(&self) -> usize {
        longest_list(&self.1)
    }

    fn extras(&self) -> Extras {
        static NAME_END: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new("\":"));
        let mut extras = Extras::default();
        let body = if self.0 == Shape::Claim {
            &self.1[..]
        } else {
            &[]
        };
        for end in NAME_END.find_iter(body) {
            let is = |name: &str| body[..end].ends_with(name.as_bytes());
            extras.is_unfinished |= is("\"lease") || is("\"queue");
            extras.has_versions |= is("\"version") || is("\"versions");
        }
        extras
    }

    fn read(&self, spec: BatchSpec<'_>) -> Result<KeysRequest, Problem> {
        let text = object_text(&self.1)?;
        let pass = |careful| Pass {
            builder: spec.builder(),
            spec,
            integers: spec.rules.kind == KeyKind::Integer,
            shape: self.0,
            careful,
            field: None,
            too_many: false,
            version: None,
            request: KeysRequest::default(),
        };
        let careful = !spec.refusals.is_empty();
        match pass(careful).run(text) {
            Err(problem) if problem.code != Code::TooLarge => pass(true).run(text),
            outcome => outcome,
        }
    }
}
