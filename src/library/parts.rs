//! Sends a long list of keys in parts, and joins the answers by position.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::BoxFuture;

use super::backend::{Backend, KeyList, Part, PartAnswer};
use super::keys::Counted;
use super::unanswered::{PartState, Tries};
use crate::model::Rejected;
use crate::service::ByPosition;
use crate::{Error, Result};

/// A part ends at either size.
pub const PART_KEYS: usize = 10_000;
const PART_BYTES: usize = 4 << 20;

/// The method of a backend that each part of a list is sent to.
pub type SendPart<T> =
    for<'a> fn(&'a dyn Backend, &'a str, Part) -> BoxFuture<'a, Result<PartAnswer<T>>>;

/// The answers to all parts of a list.
pub struct ListAnswer<T> {
    parts: Vec<AnsweredPart<T>>,
    /// Positions count from the start of the list.
    rejected: Vec<Rejected>,
}

struct AnsweredPart<T> {
    key_count: usize,
    /// `None` for a single key that was too large to send.
    value: Option<T>,
}

/// Sends a list in order, halving any part that is past a limit. A claim has `tries`, with which a
/// repeated call sends the same parts, so that each is a retry.
pub async fn send<T>(
    backend: &dyn Backend,
    set: &str,
    list: Arc<KeyList>,
    tries: Option<Arc<Tries>>,
    request: SendPart<T>,
) -> Result<ListAnswer<T>> {
    let mut answer = ListAnswer {
        parts: Vec::new(),
        rejected: Vec::new(),
    };
    // A stack, with the next part on top.
    let mut waiting = split(&list);
    waiting.reverse();
    while let Some(range) = waiting.pop() {
        let may_have_landed = match tries.as_ref().map(|tries| tries.state_of(&range)) {
            Some(PartState::Halved) => {
                push_halves(&mut waiting, range);
                continue;
            }
            Some(PartState::Sent { may_have_landed }) => may_have_landed,
            None => Arc::default(),
        };
        let part = Part {
            list: list.clone(),
            range: range.clone(),
            idempotency_key: tries.as_ref().map(|tries| tries.key_of(&range)),
            may_have_landed: may_have_landed.clone(),
        };

        match request(backend, set, part).await {
            Ok(part_answer) => answer.push(range, part_answer)?,
            Err(Error::TooLarge(why)) if tries.is_some() && may_have_landed.load(Relaxed) => {
                return Err(Error::TooLarge(format!(
                    "an earlier try may have claimed these keys, and smaller parts would call \
                     them duplicates, so repeat the call once the server takes it whole: {why}"
                )));
            }
            Err(Error::TooLarge(_)) if range.len() > 1 => {
                if let Some(tries) = &tries {
                    tries.mark_halved(&range);
                }
                push_halves(&mut waiting, range);
            }
            Err(Error::TooLarge(why)) => answer.push_too_large(range.start, why),
            Err(error) => return Err(error),
        }
    }

    debug_assert_eq!(
        answer
            .parts
            .iter()
            .map(|part| part.key_count)
            .sum::<usize>(),
        list.count(),
        "each key of a list is in exactly one answered part"
    );
    Ok(answer)
}

fn split(list: &KeyList) -> Vec<Range<usize>> {
    let mut parts = Vec::new();
    let mut start = 0;
    let mut bytes = 0;
    for index in 0..list.count() {
        bytes += list.size_of(index);
        let end = index + 1;
        if end - start == PART_KEYS || bytes >= PART_BYTES || end == list.count() {
            parts.push(start..end);
            start = end;
            bytes = 0;
        }
    }
    parts
}

/// Puts the halves of a part on the stack, with the first on top.
fn push_halves(waiting: &mut Vec<Range<usize>>, range: Range<usize>) {
    debug_assert!(range.len() > 1, "both halves of a part hold keys");
    let middle = range.start + range.len() / 2;
    waiting.push(middle..range.end);
    waiting.push(range.start..middle);
}

impl<T> ListAnswer<T> {
    fn push(&mut self, range: Range<usize>, answer: PartAnswer<T>) -> Result<()> {
        for Rejected { index, detail } in answer.rejected {
            if index >= range.len() {
                return Err(misaligned());
            }
            let index = range.start + index;
            self.rejected.push(Rejected { index, detail });
        }
        self.parts.push(AnsweredPart {
            key_count: range.len(),
            value: Some(answer.value),
        });
        Ok(())
    }

    /// Rejects a key that is past a limit even in a part of its own.
    fn push_too_large(&mut self, index: usize, why: String) {
        self.rejected.push(Rejected {
            index,
            detail: why.into(),
        });
        self.parts.push(AnsweredPart {
            key_count: 1,
            value: None,
        });
    }
}

impl ListAnswer<u64> {
    pub fn counted(self) -> Counted {
        Counted {
            count: self.parts.iter().filter_map(|part| part.value).sum(),
            rejected: self.rejected,
        }
    }
}

impl<T> ListAnswer<ByPosition<T>> {
    /// One answer for each key. A wrong "duplicate" loses a page, so answers that do not line up
    /// with the keys are an error.
    pub fn by_position(self) -> Result<Vec<Result<T, Rejected>>> {
        let mut answers = Vec::new();
        let mut rejected = self.rejected.into_iter();
        for part in self.parts {
            let values = part.value.unwrap_or_else(|| vec![None]);
            if values.len() != part.key_count {
                return Err(misaligned());
            }
            for value in values {
                let answer = match value {
                    Some(value) => Ok(value),
                    None => match rejected.next() {
                        Some(key) if key.index == answers.len() => Err(key),
                        _ => return Err(misaligned()),
                    },
                };
                answers.push(answer);
            }
        }
        Ok(answers)
    }
}

fn misaligned() -> Error {
    Error::UnexpectedAnswer("the server did not give one answer for each key".into())
}
