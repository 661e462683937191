use super::*;

fn csv(column: &str, delimiter: Option<u8>, header: bool) -> InputOptions {
    let table = CsvOptions {
        column: column.into(),
        delimiter,
        header,
    };
    with(|o| o.syntax = Syntax::Csv(table))
}

#[test]
fn a_column_is_found_by_name_or_number() {
    let file = "id,URL\r\n1,\"a,\"\"b\"\"\"\r\n\r\n,\r\n\"2\n2\",c,\r\n3,d";
    for options in [csv("url", None, false), csv("2", None, true)] {
        assert_eq!(read(file, &options), ["a,\"b\"", "c", "d"]);
    }
    assert_eq!(read("1\ta\n", &csv("2", Some(b'\t'), false)), ["a"]);
    let titled = "sep=;\nLinks of May\n\nid; url \r1;a\r";
    assert_eq!(read(titled, &csv("url", Some(b';'), false)), ["a"]);
}

#[test]
fn a_name_finds_its_delimiter() {
    let by_name = csv("url", None, false);
    for file in [
        "id;url\n1,5;a,b\n",
        "Report, May\n\n;;\n\"title, long\";\"URL\"\nx;a,b\n",
        "\turl\n0\ta,b\n",
        "url|n;m\na,b|1;2\n",
        "sep=;\nurl\na,b\n",
        "URL | weekly report\nMay\nurl,n\n\"a,b\",1\n",
    ] {
        assert_eq!(read(file, &by_name), ["a,b"], "{file}");
    }
    assert_eq!(read("url\na;b|c\n", &by_name), ["a;b|c"]);
    let (titled, _) = batches("f", &b"Report\nMay\nurl\na\n"[..], &by_name);
    assert_eq!(titled[0].title_rows, 2);
}

#[test]
fn rows_of_joined_files_are_not_lost_in_silence() {
    let by_name = csv("url", None, false);
    let late_header = "Site,https://a/\nhttps://a/1,1\nurl,n\nhttps://a/2,1\n";
    assert_eq!(read(late_header, &by_name), ["https://a/2", "!2"]);
    assert_eq!(read("a,1\n".repeat(11) + "url,n\n", &by_name).len(), 11);
    assert_refused("url;n\na;1\nurl,n\nb,2\n", &by_name, "another delimiter");
}

#[test]
fn a_header_with_too_many_indented_quotes_is_refused() {
    for (delimiter, times) in [(';', 1000), ('|', 1001), (',', 1000)] {
        let file = format!("url{}\n", format!("{delimiter} \"x\"").repeat(times));
        assert_refused(file, &csv("url", None, false), "too many quoted cells");
    }
}

#[test]
fn a_row_with_too_many_cells_is_refused() {
    for (cell, times) in [(", \"x\"", 1100), (",", 2_000_000)] {
        let file = format!("url,n\na{}\n", cell.repeat(times));
        let refused = events(file.as_bytes(), &csv("url", None, false)).concat();
        assert!(refused.contains("the row at line 2"), "{refused}");
    }
}

#[test]
fn a_list_of_urls_is_one_column() {
    let urls = [
        "https://a.example/p;jsessionid=1",
        "https://a.example/?a=1;b=2",
    ];
    assert_eq!(read(urls.join("\n"), &csv("1", None, false)), urls);
    let table = "https://a.example/p;jsessionid=1;41\n";
    assert_refused(table, &csv("1", None, false), "--delimiter");
}

#[test]
fn a_row_is_long_up_to_its_limit() {
    let file = |length: usize| {
        let page = io::repeat(b'x').take(length as u64);
        b"url,page\na,\"".chain(page).chain(&b"\"\nb,\n"[..])
    };
    let by_name = csv("url", None, false);
    assert_eq!(events(file(2 << 20), &by_name), ["a", "b"]);
    let refused = events(file(MAX_RECORD_BYTES + (1 << 20)), &by_name).concat();
    assert!(
        refused.contains("line 2 is longer than 32 MiB"),
        "{refused}"
    );
}

#[test]
fn a_bad_row_is_named_by_its_first_line() {
    for end in ["\n", "\r\n"] {
        let file = "id,url\n1\n\n\"2\n2\",a,b\n3,\n4,\"a\nb\"\n5,ok\n".replace('\n', end);
        let events = read(file, &csv("url", None, false));
        assert_eq!(events, ["ok", "!2", "!4", "!6", "!7"]);
    }
}

#[test]
fn tables_that_would_be_misread_are_refused() {
    let by_name = csv("url", None, false);
    assert_refused("id;link\n1;a\n", &by_name, "named \"url\"");
    assert_refused("1;a\n", &csv("1", None, false), "--delimiter");
    assert_refused("url,URL\na,b\n", &by_name, "two columns");
    assert_refused("url,note\na,x\nb,\"y\nc,z\n", &by_name, "line 3 opens");
}

#[test]
fn a_stray_quote_never_swallows_rows_in_silence() {
    let by_name = csv("url", None, false);
    for closer in ["\"Four\"", "\"Four, too\"", "27\" monitor"] {
        let file = format!("url,title\na,\"Best\nb,Two\nc,{closer}\nd,Five\n");
        assert_eq!(read(&file, &by_name), ["d", "!2"]);
        assert_eq!(read(file.replace('\n', "\r"), &by_name), ["d", "!2"]);
        let why = reason(&file, &by_name);
        assert!(why.contains("stray quote") && why.contains("lines 2 to 4"));
    }
    assert_refused("url,\"title\na,\"One\"\nb,c\n", &by_name, "stray quote");
    assert_eq!(read("url\n\"red\" shoes\n27\"\n", &by_name), ["27\"", "!2"]);
    let sound = "url,title\na,\"1\n\"\"2\"\"\"\nb,\"1\n2\" \nc,\"Best\" deals\nd,27\"\n";
    assert_eq!(read(sound, &by_name), ["a", "b", "c", "d"]);
}

#[test]
fn a_column_number_does_not_hide_a_wrong_delimiter() {
    let files = [
        "a;1,5\nb;2,5\n",
        "\"a\";\"Shoes, red\"\n",
        "a\tShoes, red\n",
        "Crawl report\nurl;title\na;One\n",
        "Report, May\nurl; title\n",
    ];
    for file in files {
        for header in [false, true] {
            assert_refused(file, &csv("1", None, header), "--delimiter");
        }
    }
    let second = csv("2", None, false);
    let sound = "Shoes | Shop,a,x;y\n\"1;2\",b;v=1,\n";
    assert_eq!(read(sound, &second), ["a", "b;v=1"]);
    assert_eq!(read("a;1,5\n", &csv("1", Some(b','), false)), ["a;1"]);
}

#[test]
fn with_no_header_rows_must_be_as_wide_as_the_first() {
    let file = "a,1\nb?x=1,2,3\nc\nd,,\n";
    assert_eq!(read(file, &csv("1", None, false)), ["a", "d", "!2", "!3"]);
    assert_eq!(read("Title\n1,a\n", &csv("2", None, false)), ["a", "!1"]);
}

#[test]
fn spaces_after_the_delimiter_are_not_part_of_the_key() {
    let file = "id, note, url\n1, \"x, y\", \"a\" \n2, z, a\n3,, \" b\"\n";
    for options in [csv("url", None, false), csv("3", None, true)] {
        assert_eq!(read(file, &options), ["a", "a", " b"]);
    }
    assert_eq!(read("id,url\n1, a\n", &csv("url", None, false)), [" a"]);
    let spanning = "note, url\n \"x,\", a\n \"1\n2\", b\n";
    assert_eq!(read(spanning, &csv("url", None, false)), ["a", "b"]);
}

#[test]
fn joined_files_and_sep_lines_give_only_their_keys() {
    let parts = [
        "url,n\na,1\n",
        "\u{feff}\"url\",\"n\"\r\n\"a\",1\r\n",
        "\u{feff}sep=,\r\nurl,n\r\na,1\r\n",
        "sep=;\nurl;n\na;1,5\n",
    ];
    for options in [csv("url", None, false), csv("1", None, true)] {
        for part in parts {
            assert_eq!(read(part.repeat(2), &options), ["a", "a"], "{part}");
        }
        assert_refused("url,n\na,1\nn,url\n2,b\n", &options, "another order");
        assert_eq!(read("url,n\nurl,1\n", &options), ["url"]);
        assert_eq!(read("url\na\nurl\n", &options), ["a", "!3"]);
        let kind = KeyKind::Url;
        assert_eq!(
            read("url\n/a\nurl\n", &InputOptions { kind, ..options }),
            ["/a"]
        );
    }
}

#[test]
fn a_name_matches_in_any_case_and_script() {
    assert_eq!(read("id,Ссылка\n1,a\n", &csv("ссылка", None, false)), ["a"]);
}

#[test]
fn any_bytes_give_the_same_keys_however_they_arrive() {
    let pieces = ["a", "\"", ",", " ", "\n", "\r", "\u{feff}", "sep=", ";"];
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        let file: String = (0..12).map(|_| rng.choice(pieces).unwrap()).collect();
        for options in [csv("a", None, false), csv("1", None, false)] {
            let whole = events(file.as_bytes(), &options);
            let trickled = events(Trickle(file.as_bytes()), &options);
            assert!(
                whole == trickled || whole.concat().contains("error"),
                "{file:?}"
            );
        }
    }
}
