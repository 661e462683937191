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

pub type SendPart<T> = for<'a> fn(&'a dyn Backend, &'a str, Part) -> BoxFuture<'a, PartAnswer<T>>;

/// Sends a list in order, halving any part that is past a limit. A repeated call sends the same
/// parts, so that each is a retry.
pub async fn send<T>(
    backend: &dyn Backend,
    set: &str,
    list: Arc<KeyList>,
    tries: Option<Arc<Tries>>,
    request: SendPart<T>,
) -> Result<ListAnswer<T>> {
    let mut sent = ListAnswer {
        parts: Vec::new(),
        rejected: Vec::new(),
    };
    let mut waiting = split(&list);
    waiting.reverse();
    while let Some(range) = waiting.pop() {
        let (start, length) = (range.start, range.len());
        let halves = [start + length / 2..range.end, start..start + length / 2];
        let state = tries.as_ref().map(|tries| {
            let mut parts = tries.parts.lock();
            let state = parts.entry(range.clone());
            state
                .or_insert_with(|| PartState::Sent(Arc::default()))
                .clone()
        });
        let may_have_landed = match state {
            Some(PartState::Halved) => {
                waiting.extend(halves);
                continue;
            }
            Some(PartState::Sent(may_have_landed)) => may_have_landed,
            None => Arc::default(),
        };
        let part = Part {
            list: list.clone(),
            range: range.clone(),
            // Two parts may hold the same keys, and the second must not pass for a retry.
            idempotency_key: tries
                .as_ref()
                .map(|tries| format!("{}.{start}", tries.idempotency_key)),
            may_have_landed: may_have_landed.clone(),
        };
        let (value, rejected) = match request(backend, set, part).await {
            Ok((value, rejected)) => (Some(value), rejected),
            Err(Error::TooLarge(why)) if tries.is_some() && may_have_landed.load(Relaxed) => {
                return Err(Error::TooLarge(format!(
                    "an earlier try may have claimed these keys, and smaller parts would call \
                         them duplicates, so repeat the call once the server takes it whole: {why}"
                )));
            }
            Err(Error::TooLarge(_)) if length > 1 => {
                if let Some(tries) = &tries {
                    tries.parts.lock().insert(range, PartState::Halved);
                }
                waiting.extend(halves);
                continue;
            }
            Err(Error::TooLarge(why)) => (
                None,
                vec![Rejected {
                    index: 0,
                    detail: why.into(),
                }],
            ),
            Err(error) => return Err(error),
        };
        for Rejected { index, detail } in rejected {
            let index = range.clone().nth(index).ok_or_else(misaligned)?;
            sent.rejected.push(Rejected { index, detail });
        }
        sent.parts.push((length, value));
    }
    Ok(sent)
}

/// The answers to a list.
pub struct ListAnswer<T> {
    /// Each part's number of keys and its answer; `None` for one key that was too large to send.
    parts: Vec<(usize, Option<T>)>,
    rejected: Vec<Rejected>,
}

fn split(list: &KeyList) -> Vec<Range<usize>> {
    let (mut parts, mut start, mut bytes) = (Vec::new(), 0, 0);
    for index in 0..list.count() {
        bytes += list.size_of(index);
        let end = index + 1;
        if end - start == PART_KEYS || bytes >= PART_BYTES || end == list.count() {
            parts.push(start..end);
            (start, bytes) = (end, 0);
        }
    }
    parts
}

pub fn counted(ListAnswer { parts, rejected }: ListAnswer<u64>) -> Counted {
    let count = parts.into_iter().filter_map(|(_, count)| count).sum();
    Counted { count, rejected }
}

/// A wrong "duplicate" loses a page, so an answer that does not line up is an error.
pub fn by_position<T>(sent: ListAnswer<ByPosition<T>>) -> Result<Vec<Result<T, Rejected>>> {
    let (mut answers, mut rejected) = (Vec::new(), sent.rejected.into_iter());
    for (length, flags) in sent.parts {
        let flags = flags.unwrap_or_else(|| vec![None]);
        if flags.len() != length {
            return Err(misaligned());
        }
        for flag in flags {
            answers.push(match flag {
                Some(flag) => Ok(flag),
                None => Err((rejected.next().filter(|key| key.index == answers.len()))
                    .ok_or_else(misaligned)?),
            });
        }
    }
    Ok(answers)
}

fn misaligned() -> Error {
    Error::UnexpectedAnswer("the server did not give one answer for each key".into())
}
