//! A request that carries keys, from its body to its answer.

use std::sync::Arc;

use axum::response::Response;

use super::budget::{LARGE_BODY, Permit};
use super::call::Call;
use super::json::{respond, write};
use super::parse::{KeysBody, Shape, parse};
use super::problem::Answer;
use crate::engine::KeySet;
use crate::model::key::{KeyBatch, KeyKind};
use crate::util::threads::blocking;

/// What a key costs beside its bytes: its slots in the batch and the engine, and its answer, which
/// at worst is a rejection.
const BYTES_PER_KEY: usize = 256;

pub struct Batch {
    pub set: Arc<dyn KeySet>,
    pub keys: Arc<KeyBatch>,
    /// The rest of the body.
    pub fields: KeysBody,
    /// Held until the answer is rendered, and so for as long as the engine has the keys.
    permit: Permit,
}

impl Batch {
    pub async fn read(call: &mut Call, shape: Shape) -> Answer<Self> {
        Self::read_for_answer(call, shape, |_| 0).await
    }

    /// `answer_bytes` says how much more room the answer for so many keys may need.
    pub async fn read_for_answer(
        call: &mut Call,
        shape: Shape,
        answer_bytes: impl FnOnce(usize) -> usize,
    ) -> Answer<Self> {
        let (set, body) = (call.set().await?, std::mem::take(&mut call.body));
        let app = &call.app;
        let commas = memchr::memchr_iter(b',', &body).count();
        let expected = (commas + 1).min(app.settings.max_keys.0 as usize);
        // The body, the batch and the store's copy. A URL's escapes can triple it, and its
        // spelling is kept too.
        let copies = if set.rules().kind == KeyKind::Url {
            6
        } else {
            3
        };
        let cost = copies * body.len() + BYTES_PER_KEY * expected + answer_bytes(expected);
        let permit = app.budget.reserve(cost).await?;

        let mut fields = if body.len() <= LARGE_BODY {
            parse(&body, shape, set.rules(), &app.settings, expected)?
        } else {
            // The permits bound how many of these run at once.
            let (app, set) = (app.clone(), set.clone());
            blocking(move || Ok(parse(&body, shape, set.rules(), &app.settings, expected)))
                .await??
        };
        Ok(Self {
            keys: Arc::new(std::mem::take(&mut fields.batch)),
            set,
            fields,
            permit,
        })
    }

    /// `{"field": [...]}`. `answer` takes a key's index and whether this is its first position.
    pub fn flags(self, field: &str, answer: impl Fn(usize, bool) -> bool) -> Response {
        self.each(field, 6, |out, index, first| match answer(index, first) {
            true => out.extend_from_slice(b"true"),
            false => out.extend_from_slice(b"false"),
        })
    }

    /// One value for each position, of about `width` bytes, with `null` for a rejected key.
    pub fn each(
        self,
        field: &str,
        width: usize,
        mut render: impl FnMut(&mut Vec<u8>, usize, bool),
    ) -> Response {
        let mut out = start(field, width * self.keys.positions());
        if !self.fields.single {
            out.push(b'[');
        }
        for place in self.keys.places() {
            match place {
                Some((index, first)) => render(&mut out, index, first),
                None => out.extend_from_slice(b"null"),
            }
            out.push(b',');
        }
        out.pop_if(|last| *last == b',');
        if !self.fields.single {
            out.push(b']');
        }
        self.finish(out)
    }

    /// `{"field": count}`
    pub fn count(self, field: &str, count: u64) -> Response {
        let mut out = start(field, 0);
        write(&mut out, &count);
        self.finish(out)
    }

    fn finish(self, mut out: Vec<u8>) -> Response {
        if !self.keys.rejected().is_empty() {
            out.extend_from_slice(b",\"rejected\":");
            write(&mut out, self.keys.rejected());
        }
        out.push(b'}');
        respond(out, self.permit)
    }
}

fn start(field: &str, room: usize) -> Vec<u8> {
    let mut out = Vec::with_capacity(room + 32);
    for part in ["{\"", field, "\":"] {
        out.extend_from_slice(part.as_bytes());
    }
    out
}
