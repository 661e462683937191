//! Crawls the pages under a URL and prints each one's address and depth. Stop it in any way and run
//! it again: it goes on where it was. On a server, any number of them share the work.
//! A page that fails five times is set aside, and the crawl then ends with an error.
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

use firstseen::{Client, Failure, KeyKind, Set, SetChange, Store, Work, WorkOptions};
use html5gum::{Token, Tokenizer};
use url::Url;

type Result<T, E = Box<dyn Error>> = std::result::Result<T, E>;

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
    let options = WorkOptions {
        concurrency: 4,
        lease_ttl: Duration::from_secs(5),
        retry_after: Duration::from_secs(2),
    };
    // A page's payload is how many links away from the start it is.
    pages
        .queue([Work::new(start.as_str()).with_payload(0)?])
        .await?;
    let visit = async |page: Work| {
        let (url, depth) = (page.key.to_string(), page.payload::<u32>()?);
        let mut links = Vec::new();
        for link in fetch_links(&http, &url).await? {
            if link.starts_with(site.as_str()) {
                links.push(Work::new(link).with_payload(depth + 1)?);
            }
        }
        println!("{url} {depth}");
        Ok(links)
    };
    match pages.work(options, visit).await?.set_aside {
        0 => Ok(()),
        count => Err(format!("{count} pages were set aside: Set::set_aside lists them").into()),
    }
}

/// A missing page has no links.
async fn fetch_links(http: &reqwest::Client, url: &str) -> Result<Vec<String>, Failure> {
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
