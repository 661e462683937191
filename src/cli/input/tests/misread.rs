use super::*;

fn urls() -> InputOptions {
    with(|o| o.kind = KeyKind::Url)
}

/// Nothing is passed on, unless the user vouches for the file.
#[track_caller]
fn assert_stops(name: &str, file: impl AsRef<[u8]>, mut options: InputOptions, words: &str) {
    let (sent, ended) = batches(name, file.as_ref(), &options);
    let why = ended.unwrap_err().to_string();
    assert!(sent.is_empty() && why.contains(words), "{why}");
    assert!(
        why.contains("--format lines") || why.contains("lines of text"),
        "{why}"
    );
    options.is_vouched_for = true;
    assert_eq!(batches(name, file.as_ref(), &options).1, Ok(()));
}

#[test]
fn a_file_that_does_not_start_with_a_url_names_the_flag_that_reads_it() {
    for (first, words) in [
        ("Top pages,Clicks", "--column"),
        ("url,clicks", "--column"),
        ("\n\nurl", "--column"),
        ("1;https://shop.example/", "--column"),
        ("https://shop.example,41", "--column"),
        ("\"https://shop.example/\"", "--format jsonl"),
        (
            r#"{"url": "https://shop.example/tea", "price": 4}"#,
            "--field",
        ),
        ("# exported today", "not a URL"),
        ("12/01/2026,https://a.example/,41", "--column"),
        ("2026-01-01T10:00:00,https://a.example/", "--column"),
        ("Page/URL,Clicks", "--column"),
        ("dc:url,dc:title", "--column"),
        ("https://shop.example/milk [200]", "--delimiter"),
        ("https://shop.example/milk,7", "--column"),
    ] {
        assert_stops(
            "f",
            format!("{first}\nhttps://shop.example/tea,41\n"),
            urls(),
            words,
        );
    }
}

#[test]
fn a_name_that_says_table_or_json_stops_all_but_plain_dedup() {
    let sent = with(|o| o.utf8_only = true);
    for (name, words) in [
        ("a.csv", "--column"),
        ("A.TSV.gz", "--column"),
        ("a.jsonl", "--field"),
    ] {
        assert_stops(name, "https://shop.example/\n", sent.clone(), words);
        assert_eq!(
            batches(name, &b"a,1\n"[..], &InputOptions::default()).1,
            Ok(())
        );
    }
    assert_stops("f", r#"{"url": "a"}"#, sent.clone(), "--field");
    for name in ["csv", "a.csv/urls", "a.csv.txt"] {
        assert_eq!(batches(name, &b"a\n"[..], &sent).1, Ok(()));
    }
}

#[test]
fn other_formats_are_refused_with_what_is_read() {
    let tar = [
        &b"urls.txt"[..],
        &[0; 249],
        b"ustar\0\nhttps://a.example/\n",
    ]
    .concat();
    let binary = [
        &b"PK\x03\x04\na\n"[..],
        b"\x04\x22\x4d\x18a\n",
        b"PAR1\x15\x04\n",
        &tar,
    ];
    for file in binary {
        assert_stops("f", file, InputOptions::default(), "lines of text");
    }
    for file in [
        "<?xml version=\"1.0\"?>\n",
        " <urlset>",
        "<!-- generator -->\n",
        "WARC/1.0\r\n",
        "\0\x01\x02\n",
    ] {
        assert_stops(
            "f",
            gzip(file),
            with(|o| o.utf8_only = true),
            "lines of text",
        );
        assert_eq!(read(file, &InputOptions::default()).len(), 1);
    }
}

#[test]
fn a_later_line_that_is_no_url_is_bad() {
    let good = [
        "https://a,b@s/x, y",
        "shop.example",
        "/a?b c",
        "a/b",
        "localhost:80",
        "mailto:a@b",
    ];
    let file = good.join("\n") + "\nTotal,41\n(not set)\nNote: cut\nhttps://s/p/1\t23\n";
    assert_eq!(
        read(&file, &urls()),
        [&good[..], &["!7", "!8", "!9", "!10"]].concat()
    );
    let tabs = "https://s/p/1\t23\nhttps://s/p/12\t3\n";
    assert_eq!(read(tabs, &urls()), ["!1", "!2"]);
    assert!(reason(tabs, &urls()).contains("--column"));
}
