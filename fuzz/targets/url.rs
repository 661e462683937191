//! The URL rules never panic, change nothing the second time, and keep what names the page.

#![no_main]

use firstseen::internals::model::UrlRules;
use percent_encoding::percent_decode_str;
use url::{Position, Url};

fn decoded(part: &str, separator: char) -> Vec<Vec<u8>> {
    let pieces = part.split(separator);
    pieces.map(|p| percent_decode_str(p).collect()).collect()
}

// The first line is the URL, and any others are patterns for `drop_params`.
libfuzzer_sys::fuzz_target!(|input: &str| {
    let mut lines = input.split('\n');
    let text = lines.next().unwrap_or_default();
    let plain = UrlRules::default();
    let strict = UrlRules {
        keep_fragment: true,
        sort_query: true,
        drop_params: lines.map(Into::into).collect(),
        ..UrlRules::default()
    };
    for rules in [&plain, &strict] {
        let _ = rules.canonical_prefix(text);
        if let Some(key) = rules.canonical(text) {
            assert_eq!(
                rules.canonical(&key).as_deref(),
                Some(&*key),
                "from {text:?}"
            );
        }
    }

    let key = plain.canonical(text).map(|key| Url::parse(&key));
    if let (Ok(sent), Some(Ok(kept))) = (Url::parse(text), key) {
        let origin = |url: &Url| decoded(&url[..Position::BeforePath], '@');
        assert_eq!(origin(&sent), origin(&kept));
        assert_eq!(decoded(sent.path(), '/'), decoded(kept.path(), '/'));
        let parameters = |url: &Url| url.query().map(|query| decoded(query, '&'));
        assert_eq!(parameters(&sent), parameters(&kept));
    }
});
