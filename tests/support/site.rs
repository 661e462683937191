//! A small site for the example crawlers.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::{Command, Stdio};

const PAGES: usize = 300;

/// Page n links to its two children in a tree, to the start in two spellings, and outside the site.
/// The first request for the last page fails.
fn serve_site() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let site = format!("http://{}/site/", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let mut failing = Some(PAGES - 1);
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let page = |line: &String| line.split([' ', '/']).nth(3)?.parse::<usize>().ok();
            let Some(page) = head.first().and_then(page) else {
                continue;
            };
            if failing.take_if(|failing| *failing == page).is_some() {
                let _ = write!(stream, "HTTP/1.1 503 Busy\r\nconnection: close\r\n\r\n");
                continue;
            }
            let children = [2 * page + 1, 2 * page + 2]
                .into_iter()
                .filter(|&n| n < PAGES);
            let links: String = children.map(|n| format!("<a href='{n}'>")).collect();
            let others = "<a href=0><a href='./0#top'><a href=/elsewhere>";
            let _ = write!(
                stream,
                "HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n{links}{others}"
            );
        }
    });
    site
}

/// Kills a crawler in the middle of the site, and runs it again on the same `place`.
pub fn loses_no_page(mut command: Command, place: &str) {
    let site = serve_site();
    command
        .args([&format!("{site}0"), place])
        .env("no_proxy", "127.0.0.1");
    let mut first = command.stdout(Stdio::piped()).spawn().unwrap();
    let mut output = BufReader::new(first.stdout.take().unwrap())
        .lines()
        .map(Result::unwrap);
    let mut printed: Vec<_> = output.by_ref().take(20).collect();
    first.kill().unwrap();
    first.wait().unwrap();
    printed.extend(output);

    let second = command.output().unwrap();
    assert!(second.status.success(), "{second:?}");
    printed.extend(second.stdout.lines().map(Result::unwrap));
    // Only the four pages in hand at the kill may be printed twice.
    assert!(printed.len() <= PAGES + 4, "{}", printed.len());
    let expected = (0..PAGES).map(|n| format!("{site}{n} {}", (n + 1).ilog2()));
    assert_eq!(BTreeSet::from_iter(printed), expected.collect());
}
