//! Crawls the pages under a URL and prints each one's address and depth. Stop it in any way and run
//! it again: it goes on where it was. A page that five tries did not finish is set aside, and the
//! crawl then ends with an error.
//!
//! ```sh
//! cargo run --example crawler -- https://shop.example/docs/ crawl-data             # embedded
//! cargo run --example crawler -- https://shop.example/docs/ http://127.0.0.1:7331  # on a server
//! ```
//!
//! It reads no robots.txt, so point it at a site of your own. Beside firstseen and tokio, a copy of
//! it needs the crates html5gum, reqwest and url.

use std::error::Error;
use std::time::Duration;

use firstseen::{Claimed, Client, KeyKind, Lease, Set, SetChange, Store};
use html5gum::{Token, Tokenizer};
use url::Url;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// A URL, and how many links away from the start it is.
type Page = (String, u32);

/// How long a dead crawler's pages wait before they can be taken over.
const LEASE_TTL: Duration = Duration::from_secs(5);

#[tokio::main]
async fn main() -> Result<()> {
    let [start, place] = &Vec::from_iter(std::env::args().skip(1))[..] else {
        return Err("usage: crawler START_URL FOLDER_OR_SERVER_URL".into());
    };
    let start = Url::parse(start)?;
    let as_urls = SetChange {
        keys: Some(KeyKind::Url),
        ..SetChange::default()
    };
    if place.contains("://") {
        let mut client = Client::builder(place);
        if let Ok(token) = std::env::var("FIRSTSEEN_WORKER_TOKEN") {
            client = client.token(token);
        }
        crawl(&client.build()?.put_set("crawl", as_urls).await?, &start).await
    } else {
        let store = Store::open(place).await?;
        crawl(&store.put_set("crawl", as_urls).await?, &start).await?;
        Ok(store.close().await?)
    }
}

/// The same code runs on a folder and on a server.
async fn crawl(pages: &Set, start: &Url) -> Result<()> {
    let (http, site) = (http_client()?, start.join("./")?);
    // Each round has its own lease, whose release hands the pages that failed to the next round.
    loop {
        let lease = pages.lease(LEASE_TTL).await?;
        let mut todo = claim(&lease, vec![(start.to_string(), 0)]).await?;
        for work in lease.reclaim(10_000).await? {
            todo.push((work.key.to_string(), work.payload()?));
        }
        while let Some((url, depth)) = todo.pop() {
            let links = match fetch_links(&http, &url).await {
                Ok(links) => links.into_iter(),
                Err(error) => {
                    eprintln!("{url} is left for later: {error}");
                    continue;
                }
            };
            let inside = links.filter(|link| link.starts_with(site.as_str()));
            todo.extend(claim(&lease, inside.map(|link| (link, depth + 1)).collect()).await?);
            println!("{url} {depth}");
            // Only now is the page done: its links are claimed, and its result is out.
            pages.ack([url]).await?;
        }
        lease.release().await?;
        // An unfinished page has failed, or belongs to another crawler, which may yet die.
        if pages.params().await?.leases.unfinished == 0 {
            break;
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    match pages.params().await?.leases.set_aside {
        0 => Ok(()),
        count => Err(format!("{count} pages were set aside: Set::set_aside lists them").into()),
    }
}

/// The pages that are new. Each one's depth is its payload.
async fn claim(lease: &Lease, pages: Vec<Page>) -> Result<Vec<Page>> {
    let answers = lease
        .claim_with_payloads(pages.iter().map(|(url, depth)| (url, depth)))
        .await?;
    let mut new = Vec::new();
    for (page, answer) in pages.into_iter().zip(answers) {
        match answer {
            Claimed::New => new.push(page),
            Claimed::Duplicate => {}
            Claimed::Rejected(link) => eprintln!("skipping a link: {}", link.detail),
        }
    }
    Ok(new)
}

/// A missing page has no links.
async fn fetch_links(http: &reqwest::Client, url: &str) -> Result<Vec<String>> {
    let response = http.get(url).send().await?;
    if matches!(response.status().as_u16(), 404 | 410) {
        return Ok(Vec::new());
    }
    let base = response.url().clone();
    let html = response.error_for_status()?.bytes().await?;
    let links = Tokenizer::new(&html[..]).filter_map(|token| match token {
        Ok(Token::StartTag(tag)) if *tag.name == b"a" => {
            let href = str::from_utf8(tag.attributes.get(&b"href"[..])?).ok()?;
            base.join(href).ok().map(String::from)
        }
        _ => None,
    });
    Ok(links.collect())
}

fn http_client() -> Result<reqwest::Client> {
    // Delete this statement in a copy: reqwest's default features, which this package leaves out,
    // bring a TLS provider.
    #[expect(deprecated)]
    let _ = rustls::crypto::ring::default_provider().install_default();
    Ok(reqwest::Client::builder()
        .timeout(Duration::from_secs(30))
        .build()?)
}
