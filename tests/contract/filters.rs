//! Cases for a set's only writer, whose filter is in use.

use serde_json::json;

use crate::support::set::{Set, race};

fn numbers(range: std::ops::Range<u64>) -> Vec<u64> {
    range.collect()
}

fn count(answers: Vec<bool>) -> usize {
    answers.into_iter().filter(|&answer| answer).count()
}

pub fn bloom(set: &Set) {
    screens_grows_and_forgets(set, "bloom");
}

pub fn counting(set: &Set) {
    screens_grows_and_forgets(set, "counting");
}

pub fn cuckoo(set: &Set) {
    screens_grows_and_forgets(set, "cuckoo");
}

pub fn bitmap(set: &Set) {
    screens_grows_and_forgets(set, "bitmap");
}

fn screens_grows_and_forgets(set: &Set, filter: &str) {
    set.create(json!({"keys": "integer", "filter": filter, "capacity": 1000}));
    assert_eq!(set.params()["filter_complete"], true);
    assert_eq!(set.params()["observed_fpr"], json!(null));
    let (first, absent) = (numbers(0..600), numbers(50_000..51_000));
    assert_eq!(count(set.claim(&first)), 600);
    assert_eq!(count(set.maybe(&first)), 600);
    assert!(count(set.maybe(&absent)) < 50);
    assert_eq!(count(set.check(&absent)), 0);
    let params = set.params();
    assert_eq!(params["filter"], filter);
    assert!(params["store_reads_saved"].as_u64().unwrap() > 1500);
    assert!(params["observed_fpr"].as_f64().unwrap() < 0.05);

    assert_eq!(set.remove(&first[..300]), 300);
    if filter == "bloom" {
        assert_eq!(set.post("/rebuild", json!({})).status, 202);
        set.wait_for_filter();
    }
    assert!(count(set.maybe(&first[..300])) < 30);
    assert_eq!(count(set.maybe(&first[300..])), 300);

    let many = numbers(0..6000);
    assert_eq!(count(set.claim(&many)), 5700);
    assert_eq!(count(set.check(&many)), 6000);
    wait_until_grown(set, &absent);
    assert_eq!(count(set.maybe(&many)), 6000);

    let other = if filter == "bloom" { "cuckoo" } else { "bloom" };
    set.put(json!({"filter": other})).ok();
    set.wait_for_params(json!({"filter": other, "filter_complete": true}));
    assert_eq!(count(set.maybe(&many)), 6000);
    assert_eq!(set.params()["count"], 6000);
}

fn wait_until_grown(set: &Set, absent: &[u64]) {
    set.wait_for_filter();
    assert!(count(set.maybe(absent)) < 50, "{}", set.params());
}

pub fn a_rebuild_misses_no_claim(set: &Set) {
    set.create(json!({"keys": "integer", "filter": "counting"}));
    set.claim(numbers(100_000..103_000));
    race(3, |thread| {
        for round in 0..10 {
            let start = 1000 * thread as u64 + 100 * round;
            let batch = numbers(start..start + 100);
            assert_eq!(set.post("/rebuild", json!({})).status, 202);
            assert_eq!(count(set.claim(&batch)), 100);
            assert_eq!(set.remove(&batch[..50]), 50);
            assert_eq!(count(set.maybe(&batch[50..])), 50);
        }
    });
    set.wait_for_filter();
    let expected: Vec<_> = (0..3000).map(|n| n % 100 >= 50).collect();
    assert!(set.check(numbers(0..3000)) == expected);
    assert_eq!(count(set.maybe(numbers(100_000..103_000))), 3000);
}
