//! The links of the installed Rust documentation, as a crawler would find them.

use std::collections::HashMap;
use std::fmt::Write;
use std::path::Path;

use memchr::memmem;
use url::Url;

use crate::plan::Plan;
use crate::{Result, machine};

const SITE: &str = "https://doc.rust-lang.org/stable/";

pub struct Links {
    /// With repeats.
    pub count: u32,
    /// Numbered in the order in which they are first met.
    distinct: Vec<String>,
    pages: Vec<Vec<u32>>,
}

impl Links {
    pub fn read() -> Result<Self> {
        let index = machine::output_of("rustup", &["doc", "--path"])?;
        let root = Path::new(&index).with_file_name("");
        let mut files: Vec<_> = machine::files_under(&root)
            .map(|file| file.into_path())
            .collect();
        files.retain(|path| path.extension().is_some_and(|end| end == "html"));
        files.sort();

        let site = Url::parse(SITE)?;
        let mut numbers = HashMap::new();
        let (mut distinct, mut pages) = (Vec::new(), Vec::new());
        for file in files {
            let base = site.join(&file.strip_prefix(&root)?.to_string_lossy())?;
            let html = std::fs::read_to_string(&file)?;
            let page: Vec<u32> = targets(&html)
                .filter_map(|target| absolute(&base, target))
                .map(|link| {
                    *numbers.entry(link).or_insert_with_key(|link| {
                        distinct.push(link.clone());
                        distinct.len() as u32 - 1
                    })
                })
                .collect();
            if !page.is_empty() {
                pages.push(page);
            }
        }
        if pages.is_empty() {
            return Err("no Rust documentation found: run `rustup component add rust-docs`".into());
        }
        let count = pages.iter().map(|page| page.len() as u32).sum();
        eprintln!(
            "real: {} pages, {count} links, {} distinct",
            pages.len(),
            distinct.len()
        );
        Ok(Self {
            count,
            distinct,
            pages,
        })
    }

    /// A batch for each page until there are `keys` links. After the site come mirrors of it.
    pub fn plan(&self, keys: u32) -> Plan {
        let mut plan = Plan::default();
        for first in (0..).step_by(self.distinct.len()) {
            for page in &self.pages {
                if plan.keys() >= keys as usize {
                    return plan;
                }
                plan.push(page.iter().map(|link| first + link));
            }
        }
        plan
    }

    /// Appends a link. Those of a mirror have a subdomain of their own, so they are new again.
    pub fn write(&self, number: u32, out: &mut String) {
        let count = self.distinct.len();
        let (mirror, link) = (
            number as usize / count,
            &self.distinct[number as usize % count],
        );
        match link.split_once("://") {
            Some((scheme, rest)) if mirror > 0 => {
                write!(out, "{scheme}://m{mirror}.{rest}").expect("a string takes any text");
            }
            _ => out.push_str(link),
        }
    }
}

/// The `href` of each `<a>`. The pages are generated, so their attributes are all double-quoted.
fn targets(html: &str) -> impl Iterator<Item = &str> {
    memmem::find_iter(html.as_bytes(), "<a ").filter_map(|start| {
        let (tag, _) = html[start..].split_once('>')?;
        let (_, value) = tag.split_once(" href=\"")?;
        Some(value.split_once('"')?.0)
    })
}

/// `None` for a jump within the page, and for what a crawler cannot fetch.
fn absolute(base: &Url, target: &str) -> Option<String> {
    let target = target.split('#').next().filter(|rest| !rest.is_empty())?;
    let url = base.join(&target.replace("&amp;", "&")).ok()?;
    matches!(url.scheme(), "http" | "https").then(|| url.into())
}
