//! `firstseen import`

use super::Outcome;
use super::connect::{ServerArgs, WORKER_TOKEN};
use super::files::{FileArgs, ListArgs};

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
    let remote = args.server.connect(WORKER_TOKEN, &input.console)?;
    let set = remote.call(remote.client.set(&set))?;
    let totals = input.for_each(set.key_kind(), |lines, _| {
        let added = remote.call(set.add(lines.keys()))?;
        for key in added.rejected {
            lines.reject(key.index, key.detail);
        }
        Ok(added.count)
    })?;
    Ok(totals.report(&input.console))
}
