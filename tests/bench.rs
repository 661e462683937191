//! The service benchmark's figures mean something only if its keys and its checks are right.

#[path = "../benches/service/plan.rs"]
pub mod plan;
#[path = "../benches/service/urls.rs"]
pub mod urls;

use std::collections::HashSet;

use plan::{Ledger, Mix, Plan};
use urls::{FIRST_ABSENT, Urls};

fn spell(urls: &Urls, number: u32) -> String {
    let mut url = String::new();
    urls.write(number, &mut url);
    url
}

#[test]
fn urls_are_distinct_canonical_and_about_75_bytes() {
    let urls = Urls::new(1);
    let numbers = (0..20_000).chain(FIRST_ABSENT..FIRST_ABSENT + 20_000);
    let all: HashSet<String> = numbers.map(|number| spell(&urls, number)).collect();
    assert_eq!(all.len(), 40_000);
    let mean = all.iter().map(String::len).sum::<usize>() as f64 / all.len() as f64;
    assert!((73.0..77.0).contains(&mean), "{mean}");
    for url in &all {
        assert_eq!(url::Url::parse(url).unwrap().as_str(), url);
        assert_eq!(serde_json::to_string(url).unwrap(), format!("\"{url}\""));
    }
}

#[test]
fn urls_come_in_runs_of_20_on_one_host() {
    let urls = Urls::new(1);
    let host = |number| spell(&urls, number).split('/').nth(2).unwrap().to_owned();
    assert!((41..60).all(|number| host(number) == host(40)));
    assert_ne!(host(39), host(40));
    assert_ne!(host(60), host(40));
}

#[test]
fn crawl_has_its_shares_and_repeats_for_a_seed() {
    let crawl = || Plan::mixed(Mix::CRAWL, 5_000_000, 200_000, 120, 1);
    assert!(crawl().batches().eq(crawl().batches()));

    let (mut known, mut new, mut recent, mut old) = (5_000_000, 0, 0, 0);
    for &number in crawl().batches().flatten() {
        match known - number {
            0 => (known, new) = (known + 1, new + 1),
            1..=50_000 => recent += 1,
            _ => old += 1,
        }
    }
    assert_eq!(
        [new, recent, old].map(|count| (count + 1000) / 2000),
        [10, 72, 18]
    );
    assert_eq!(crawl().known_after(5_000_000), known);
}

#[test]
fn the_ledger_lets_any_claim_win_but_only_one() {
    let settle = |answers: &[(u32, bool)]| {
        let mut ledger = Ledger::new(10);
        answers
            .iter()
            .try_for_each(|&(number, new)| ledger.record(number, new))?;
        ledger.close()
    };
    assert_eq!(
        settle(&[(9, false), (10, false), (11, true), (10, true)]),
        Ok(12)
    );
    assert_eq!(
        settle(&[(9, true)]).unwrap_err(),
        "old key 9 was called new"
    );
    assert_eq!(
        settle(&[(10, true), (10, true)]).unwrap_err(),
        "key 10 was called new twice"
    );
    assert_eq!(
        settle(&[(10, true), (11, false)]).unwrap_err(),
        "key 11 was never called new"
    );
}
