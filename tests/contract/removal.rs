use serde_json::json;

use crate::support::set::{Set, keys, sorted};

pub fn a_removed_key_is_new_again(set: &Set) {
    set.create(json!({})).claim(["a", "b"]);
    assert_eq!(set.remove(["a", "a", "never"]), 1);
    assert_eq!(set.remove(["a"]), 0);
    assert_eq!(set.check(["a", "b"]), [false, true]);
    assert_eq!(set.entry("a"), json!(null));
    assert_eq!(set.params()["count"], 1);
    assert_eq!(set.claim(["a", "b"]), [true, false]);
}

pub fn a_prefix_is_plain_text(set: &Set) {
    let prefixes = ["a*", "a?", "a[b]", "a\\", "{a}", "a\u{0}", "é", "(", "["];
    let bystanders = ["a", "ab", "abx", "a+", "ê", "b"];
    set.create(json!({})).claim(bystanders);
    for prefix in prefixes {
        set.claim([
            prefix,
            &format!("{prefix}x"),
            &format!("{prefix}\u{10ffff}"),
        ]);
    }
    for prefix in prefixes {
        assert_eq!(set.remove_prefix(prefix), 3, "{prefix:?}");
    }
    assert_eq!(set.remove_prefix("nothing"), 0);
    assert_eq!(set.post("/remove", json!({"prefix": ""})).status, 422);
    assert_eq!(set.export(), sorted(bystanders));
}

pub fn a_prefix_spans_many_pages(set: &Set) {
    let (doomed, kept) = (keys("https://a.example/", 6000), keys("https://a.ex/", 300));
    set.create(json!({})).claim([&doomed[..], &kept].concat());
    assert_eq!(set.remove_prefix("https://a.example/"), doomed.len());
    assert_eq!(set.export(), sorted(&kept));
    assert_eq!(set.params()["count"], kept.len());
    assert_eq!(set.claim(&doomed[..50]), [true; 50]);
}

pub fn removing_an_unfinished_key_drops_its_work(set: &Set) {
    set.create(json!({}));
    set.abandon(json!({"keys": ["a", "p/1", "p/2", "kept"]}));
    assert_eq!(set.remove(["a"]), 1);
    assert_eq!(set.remove_prefix("p/"), 2);
    assert_eq!(set.work_counts(), [1, 1, 0]);
    assert_eq!(set.claim(["a"]), [true]);
    assert_eq!(set.ack(["a", "p/1"]), 0);
    assert_eq!(set.reclaim(&set.lease("1h"), 9), ["kept"]);
}
