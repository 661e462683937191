//! `firstseen import`

use serde::Deserialize;

use super::Outcome;
use super::client::{Client, Role, ServerArgs, TooLarge};
use super::console::Console;
use super::files::{FileArgs, ListArgs};
use crate::cli::input::Lines;
use crate::wire::key::write_key;

const KEYS_A_REQUEST: usize = 10_000;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  firstseen import crawled.txt.gz
  firstseen import --set pages --column url --delimiter ';' report.csv

Exit codes: 0 done; 1 failed, and safe to run again; 3 done, but for the bad lines that it named.")]
pub struct ImportArgs {
    #[command(flatten)]
    list: ListArgs,

    #[command(flatten)]
    files: FileArgs,

    #[command(flatten)]
    server: ServerArgs,
}

pub fn run(args: ImportArgs) -> Outcome {
    let ListArgs { set, format } = args.list;
    let mut input = args.files.find(format, false)?.utf8_only();
    let mut client = args.server.client(Role::Worker)?;
    let kind = client.key_kind(&set, &input.console)?;
    let mut importer = Importer {
        client,
        path: format!("/sets/{set}/add"),
        keys_a_request: KEYS_A_REQUEST,
    };
    let totals = input.for_each(kind, |batch, console| importer.add(batch, console))?;
    Ok(totals.report(&input.console))
}

#[derive(Deserialize)]
struct Added {
    added: u64,
    #[serde(default)]
    rejected: Vec<Rejected>,
}

#[derive(Deserialize)]
struct Rejected {
    index: usize,
    detail: String,
}

struct Importer {
    client: Client,
    path: String,
    /// Halves on a 413, and creeps back so that a few long keys do not slow the whole run.
    keys_a_request: usize,
}

impl Importer {
    fn add(&mut self, batch: &mut Lines, console: &Console) -> Outcome<u64> {
        let (mut start, mut new) = (0, 0);
        while start < batch.len() {
            let count = self.keys_a_request.min(batch.len() - start);
            let body = body((start..start + count).map(|index| batch.key(index)));
            match self.client.post(&self.path, &body, console)? {
                Ok(Added { added, rejected }) => {
                    new += added;
                    for key in rejected.into_iter().filter(|key| key.index < count) {
                        batch.reject(start + key.index, key.detail);
                    }
                    let more = self.keys_a_request.div_ceil(16);
                    self.keys_a_request = KEYS_A_REQUEST.min(self.keys_a_request + more);
                }
                Err(TooLarge(why)) if count == 1 => batch.reject(start, why),
                Err(TooLarge(_)) => {
                    self.keys_a_request = count / 2;
                    continue;
                }
            }
            start += count;
        }
        Ok(new)
    }
}

fn body<'a>(keys: impl Iterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut body = br#"{"keys":["#.to_vec();
    for (index, key) in keys.enumerate() {
        if index > 0 {
            body.push(b',');
        }
        write_key(&mut body, key);
    }
    body.extend(b"]}");
    body
}
