//! The state of one pass over a body, which all the visitors share.

use serde::de;

use super::shape::Shape;
use crate::model::BatchBuilder;
use crate::service::{BatchSpec, KeysRequest};

pub struct Pass<'a> {
    pub builder: BatchBuilder<'a>,
    pub spec: BatchSpec<'a>,
    pub integers: bool,
    pub shape: Shape,
    pub careful: bool,
    /// The field being read, for an error's message.
    pub field: Option<&'static str>,
    pub too_many: bool,
    /// The one version for all keys, which may itself be none.
    pub version: Option<Option<String>>,
    pub request: KeysRequest,
}

impl Pass<'_> {
    pub fn check_count<E: de::Error>(&mut self, count: usize) -> Result<(), E> {
        self.too_many = count > self.spec.limits.max_keys;
        if self.too_many {
            return Err(E::custom("too many"));
        }
        Ok(())
    }
}
