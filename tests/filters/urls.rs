//! Which URLs are one key, and what a prefix matches.

use std::borrow::Cow;

use firstseen::internals::model::{KeyKind, KeyRules, UrlRules};

fn key(rules: &UrlRules, url: &str) -> String {
    rules.canonical(url).unwrap_or(url.into()).into_owned()
}

fn rules(keep_fragment: bool, sort_query: bool, drop_params: &[&str]) -> UrlRules {
    UrlRules {
        keep_fragment,
        sort_query,
        drop_params: drop_params.iter().map(|&name| name.into()).collect(),
        ..UrlRules::default()
    }
}

fn every_option() -> Vec<UrlRules> {
    let lists: [&[&str]; 2] = [&[], &["utm_*", "b", "é"]];
    let latest = (0..8).map(|n| rules(n & 1 != 0, n & 2 != 0, lists[n / 4]));
    Vec::from_iter(latest.chain([first(rules(false, true, lists[1]))]))
}

fn first(rules: UrlRules) -> UrlRules {
    UrlRules {
        version: 1,
        ..rules
    }
}

/// Mostly ordinary URLs with a few odd pieces, so that many lie at the edge of the fast path.
fn random_urls(seed: u64, count: usize) -> impl Iterator<Item = String> {
    let words = |list: &'static str| Vec::from_iter(list.split(' '));
    let odd_starts = words("HTTP:// http: http:/// file:/// file:// ftp:// data: a:/ a:// //");
    let host = words("a shop example . . - b1 com");
    let odd_host = words("xn-- xn--bcher-kva 0x 1 .1 A _ é %41 @ : :80 :443 :0 :080 :8080 :65536");
    let tail = words("/ / / a b Z 1 .html ? & = utm_x b= ;b= ; a=1 # - %20 %2F %C3%A9");
    let odd_tail =
        words(". .. /. /../ %2e %2E % %% %4 %41 %61 %32 %2f %7e %25 #/ #! é C| C: // %43");
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..count).map(move |_| {
        let (mut url, oddness) = (String::new(), rng.u8(..40));
        let (hosts, tails) = (rng.usize(..4), rng.usize(..10));
        let mut push = |usual: &[&str], odd: &[&str], times| {
            for _ in 0..times {
                match rng.u8(..100) {
                    n if n < oddness / 4 => url.push(*rng.choice(b" \t\\").unwrap() as char),
                    n if n < oddness / 2 => url.push(rng.u8(..128).into()),
                    n if n < oddness * 3 / 2 => url.push_str(rng.choice(odd).unwrap()),
                    _ => url.push_str(rng.choice(usual).unwrap()),
                }
            }
        };
        push(&["http://", "https://"], &odd_starts, 1);
        push(&host, &odd_host, hosts);
        push(&["/"], &odd_host, 1);
        push(&tail, &odd_tail, tails);
        url
    })
}

#[test]
fn the_model_labelled_pairs_are_one_key_or_two() {
    let pairs = include_str!("../fixtures/url-pairs.jsonl");
    assert!(pairs.lines().count() > 40);
    for line in pairs.lines() {
        let pair: serde_json::Value = serde_json::from_str(line).unwrap();
        let [a, b] = ["a", "b"].map(|at| key(&UrlRules::default(), pair[at].as_str().unwrap()));
        assert_eq!(pair["same"], a == b, "{line}");
    }
}

#[test]
fn different_pages_stay_different_keys() {
    for pair in [
        ["/n%231", "/n%232"],
        ["/%%32%46", "/%2F"],
        ["/%%32F", "/%2F"],
        ["/%2%46", "/%2F"],
        ["/v/aB", "/v/ab"],
        ["/d/", "/d"],
        ["/?k", "/?k="],
        ["/?", "/"],
        ["/#/cart", "/#/help"],
        ["/#!/cart", "/#!/help"],
    ] {
        for rules in every_option() {
            let [a, b] = pair.map(|path| key(&rules, &format!("https://s.example{path}")));
            assert_ne!(a, b);
        }
    }
}

#[test]
fn each_rule_gives_its_stored_form() {
    let (default, dropping) = (UrlRules::default(), rules(false, false, &["utm_*", "词"]));
    for (rules, sent, stored) in [
        (&default, "/a#top", "/a"),
        (&default, "/100%/%41%2f?%=%7e", "/100%/A%2F?%=~"),
        (&default, "/%%7a", "/%z"),
        (&default, "/#/%7e%2f", "/#/~%2F"),
        (&rules(true, false, &[]), "/a#top", "/a#top"),
        (&rules(false, true, &[]), "/?b=2&a=9&b=1", "/?a=9&b=2&b=1"),
        (&dropping, "/?utm_a=1&x=utm_b&%75tm_c", "/?x=utm_b"),
        (&dropping, "/?utm_a=%&词=1#/r", "/#/r"),
        (
            &rules(false, false, &["a*b*a"]),
            "/?aba&a&aa&axbya",
            "/?a&aa",
        ),
    ] {
        let [sent, stored] = [sent, stored].map(|path| format!("https://s.example{path}"));
        assert_eq!(key(rules, &sent), stored);
    }
    assert_eq!(key(&default, "http://%61%3a@s/"), "http://a%3A@s/");
    for unparsed in ["/a#top", "http://a b/%41", "http://s:99999/#x", ""] {
        assert_eq!(default.canonical(unparsed), None);
    }
}

#[test]
fn semicolons_and_an_empty_route_follow_the_sets_version() {
    let latest = rules(false, false, &["sid", "*sessionid"]);
    for (sent, under_first, under_latest) in [
        ("/?sid=9f;topic=1", "/", "/?topic=1"),
        (
            "/?topic=1;sid=9f&a=b;c",
            "/?topic=1;sid=9f&a=b;c",
            "/?topic=1&a=b;c",
        ),
        ("/?sid=1;", "/", "/"),
        ("/?cols=id;sid", "/?cols=id;sid", "/?cols=id;sid"),
        (
            "/rates;jsessionid=A1?y=1",
            "/rates;jsessionid=A1?y=1",
            "/rates?y=1",
        ),
        (
            "/a;sid=1;v=2/sid=3;sid",
            "/a;sid=1;v=2/sid=3;sid",
            "/a;v=2/sid=3;sid",
        ),
        ("/a/..;sid=1/b", "/a/..;sid=1/b", "/a/..;sid=1/b"),
        ("/a#!", "/a#!", "/a"),
        ("/a#!b", "/a#!b", "/a#!b"),
    ] {
        let [sent, old, new] =
            [sent, under_first, under_latest].map(|path| format!("https://s{path}"));
        assert_eq!(
            [key(&first(latest.clone()), &sent), key(&latest, &sent)],
            [old, new]
        );
    }
    let no_query = rules(false, false, &["*"]);
    assert_eq!(
        key(&no_query, "https://s/cars;colour=red?a=1;b"),
        "https://s/cars;colour=red"
    );
}

/// If this fails after an update of the parser, stored keys would no longer match their URLs.
#[test]
fn the_escaping_of_each_character_is_frozen() {
    let all = " \"$%&'()*+,-.:;<=>@[]^_`{|}~\u{7f}é!";
    assert_eq!(
        key(
            &UrlRules::default(),
            &format!("http://s/{all}?{all}#!{all}")
        ),
        "http://s/%20%22$%&'()*+,-.:;%3C=%3E@[]%5E_%60%7B|%7D~%7F%C3%A9!\
         ?%20%22$%&%27()*+,-.:;%3C=%3E@[]^_`{|}~%7F%C3%A9!\
         #!%20%22$%&'()*+,-.:;%3C=%3E@[]^_%60{|}~%7F%C3%A9!"
    );
}

#[test]
fn canonicalising_twice_changes_nothing() {
    for (seed, rules) in (0..).zip(every_option()) {
        let known = [
            "file:///%43|/a",
            "data:a #b",
            "data:a ?b",
            "http://s/?b=%&a=%41",
        ];
        for url in random_urls(seed, 15_000).chain(known.map(String::from)) {
            let once = key(&rules, &url);
            assert_eq!(key(&rules, &once), once, "{url:?} under {rules:?}");
        }
    }
}

#[test]
fn the_fast_path_agrees_with_the_parser() {
    let each_byte = (0..128u8).map(char::from).flat_map(|c| {
        [
            "a{}b/", "a:1{}/", "a/{}", "a/b{}c", "a/%2{}", "a/?{}", "a/#{}/",
        ]
        .map(|rest| format!("http://{}", rest.replace("{}", &c.to_string())))
    });
    for (seed, rules) in (100..).zip(every_option()) {
        let mut borrowed = 0;
        for url in random_urls(seed, 15_000).chain(each_byte.clone()) {
            let fast = rules.canonical(&url);
            borrowed += u32::from(matches!(fast, Some(Cow::Borrowed(_))));
            let parsed = rules.canonical_by_parsing(&url);
            assert_eq!(
                fast.as_deref(),
                parsed.as_deref(),
                "{url:?} under {rules:?}"
            );
        }
        assert!(borrowed > 1000, "the fast path took only {borrowed}");
    }
}

#[test]
fn a_prefix_is_canonicalised_but_never_widened() {
    let rules = KeyRules {
        kind: KeyKind::Url,
        url: rules(false, true, &["utm_*"]),
        seed: 0,
    };
    for (sent, stored) in [
        ("HTTPS://Shop.Example:443/%7ea", "https://shop.example/~a"),
        ("https://shop.example", "https://shop.example/"),
        ("https://shop.example:8443", "https://shop.example:8443/"),
        ("http://192.0.2.1", "http://192.0.2.1/"),
        ("https://s/新", "https://s/%E6%96%B0"),
        ("https://s/a/.", "https://s/a/."),
        ("https://s/a/%2e%2e", "https://s/a/.."),
        ("https://s/a ", "https://s/a%20"),
        ("https://s/a?", "https://s/a?"),
        ("https://s/a?b=1&z=2&", "https://s/a?b=1&z=2&"),
        ("https://s/#", "https://s/#"),
        ("https://s/#/cart", "https://s/#/cart"),
        ("https://", "https://"),
        ("not a url", "not a url"),
    ] {
        assert_eq!(rules.prefix(sent), Ok(stored.into()), "{sent}");
    }
    for refused in [
        "",
        "https://s/#top",
        "https://s#top",
        "https://s/?utm_source=mail",
        "https://s/?id=1&utm_source=",
        "https://s/?b=1&a=2",
        "http://192.168.1.",
    ] {
        let why = rules.prefix(refused).unwrap_err().to_string();
        assert!(why.starts_with("`prefix` "), "{why}");
    }
}

#[test]
fn a_piece_of_a_stored_key_is_its_own_prefix() {
    let rules = UrlRules::default();
    for url in random_urls(200, 3000).filter(|url| url.starts_with("https://")) {
        let Some(stored) = rules.canonical(&url) else {
            continue;
        };
        let path = 8 + stored[8..].find('/').unwrap();
        for piece in (path + 1..=stored.len()).map(|end| &stored[..end]) {
            assert_eq!(rules.canonical_prefix(piece).as_deref(), Ok(piece));
        }
    }
}
