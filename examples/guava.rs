//! A published experiment with Guava's Bloom filter: add the integers 0..99,999,999 at 3%, then
//! test 10,000..100,009,999. Guava reports 99,990,291 present where the truth is 99,990,000.
//!
//! `cargo run --release --example guava [KEYS]` repeats it on a real store in a temporary folder,
//! once with the filter alone and once confirmed by the store.

use std::error::Error;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use firstseen::internals::engine::embedded::EmbeddedEngine;
use firstseen::internals::engine::{Claim, Engine, EngineOptions};
use firstseen::internals::model::sizing::FilterKind;
use firstseen::internals::model::{BatchBuilder, KeyBatch, KeyKind, KeyRules, SetChange};
use firstseen::internals::util::{Count, Rate, Size};

/// How far the tested numbers are shifted, and so how many of them were never added.
const ABSENT: u64 = 10_000;
const BATCH: usize = 50_000;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let Count(keys) = std::env::args().nth(1).unwrap_or("100M".into()).parse()?;
    let dir = tempfile::tempdir()?;
    let engine = EmbeddedEngine::open(dir.path(), EngineOptions::default())?;
    let settings = SetChange {
        keys: Some(KeyKind::Integer),
        filter: Some(FilterKind::Bloom),
        capacity: Some(Count(keys)),
        fpr: Some(Rate(0.03)),
        ..SetChange::default()
    };
    engine.put_set("guava", settings, true).await?;
    let set = engine.set("guava").await?;

    let started = Instant::now();
    for batch in batches(set.rules(), 0..keys) {
        set.claim(batch, Claim::default()).await?;
    }
    let params = set.params().await?;
    println!(
        "added {} keys in {:.0?}; the filter takes {} and estimates a rate of {:.2}%",
        params.count,
        started.elapsed(),
        Size(params.filter.memory_bytes),
        params.filter.estimated_fpr * 100.0
    );

    let count = |answers: Vec<bool>| answers.into_iter().map(u64::from).sum::<u64>();
    let (mut maybe, mut present) = (0, 0);
    for batch in batches(set.rules(), ABSENT..keys + ABSENT) {
        maybe += count(set.maybe(batch.clone()).await?);
        present += count(set.check(batch).await?);
    }
    engine.close().await?;

    let truth = keys.saturating_sub(ABSENT);
    println!("the truth               {truth}");
    println!(
        "the filter alone        {maybe} ({} too many)",
        maybe - truth
    );
    println!("confirmed by the store  {present}");
    assert_eq!(present, truth);
    Ok(())
}

fn batches(rules: &KeyRules, numbers: Range<u64>) -> impl Iterator<Item = Arc<KeyBatch>> {
    numbers.clone().step_by(BATCH).map(move |start| {
        let mut batch = BatchBuilder::new(rules, 8, BATCH, 8 * BATCH);
        for number in (start..numbers.end).take(BATCH) {
            batch.push_stored(&number.to_be_bytes());
        }
        Arc::new(batch.finish())
    })
}
