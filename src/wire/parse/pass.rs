//! The state of one pass over a body, which all the visitors share.

use serde::de;

use super::shape::Shape;
use crate::model::{BatchBuilder, KeyKind, Versions};
use crate::service::{BatchSpec, KeysRequest};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// Takes plain keys with no allocation for each, and fails at any other.
    Quick,
    /// Looks at each key's JSON text, and rejects a bad key alone.
    Careful,
}

pub struct Pass<'a> {
    pub spec: BatchSpec<'a>,
    pub shape: Shape,
    pub mode: Mode,
    pub has_integer_keys: bool,
    /// The keys read so far.
    pub builder: BatchBuilder<'a>,
    /// The other fields read so far.
    pub request: KeysRequest,
    /// The field `version`, which applies to all keys. It is `Some(None)` if that was `null`.
    pub version: Option<Option<String>>,
    /// The field being read, for an error's message.
    pub field: Option<&'static str>,
    /// Whether a list was longer than `max_keys`. A serde error cannot carry that distinction.
    pub too_many: bool,
}

impl<'a> Pass<'a> {
    pub fn new(spec: BatchSpec<'a>, shape: Shape, mode: Mode) -> Self {
        Self {
            spec,
            shape,
            mode,
            has_integer_keys: spec.rules.kind == KeyKind::Integer,
            builder: spec.builder(),
            request: KeysRequest::default(),
            version: None,
            field: None,
            too_many: false,
        }
    }

    /// Fails once a list has more than `max_keys` elements.
    pub fn check_count<E: de::Error>(&mut self, count: usize) -> Result<(), E> {
        self.too_many = count > self.spec.limits.max_keys;
        if self.too_many {
            return Err(E::custom("too many"));
        }
        Ok(())
    }

    pub fn finish(self) -> KeysRequest {
        let mut request = self.request;
        request.keys = self.builder.finish();
        if request.versions.is_none()
            && let Some(version) = self.version
        {
            let positions = request.keys.positions();
            request.versions = Some(Versions::repeat(version.as_deref(), positions));
        }
        request
    }
}
