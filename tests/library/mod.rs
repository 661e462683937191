//! The Rust API, through its public names only.

mod client;
mod crawler;
mod sets;
mod store;

use firstseen::{Claimed, KeyKind, SetChange};

fn of_kind(kind: KeyKind) -> SetChange {
    SetChange {
        keys: Some(kind),
        capacity: Some(firstseen::Count(10_000)),
        ..SetChange::default()
    }
}

fn bytes() -> SetChange {
    of_kind(KeyKind::Bytes)
}

/// `n`, `c`, `d` or `r` for each answer.
fn letters(answers: firstseen::Result<Vec<Claimed>>) -> String {
    let letter = |answer: &Claimed| match answer {
        Claimed::New => 'n',
        Claimed::Changed => 'c',
        Claimed::Duplicate => 'd',
        Claimed::Rejected(_) => 'r',
    };
    answers.unwrap().iter().map(letter).collect()
}
