//! `firstseen import`

use super::Outcome;
use super::connect::{SetArgs, WORKER_TOKEN};
use super::files::FileArgs;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  firstseen import crawled.txt.gz
  firstseen import --set pages --column url report.csv
  firstseen import --set pages --field url items.jsonl

Exit codes: 0 done; 1 failed, and safe to run again; 3 done, but for the bad lines that it named.")]
pub struct ImportArgs {
    #[command(flatten)]
    files: FileArgs,

    #[command(flatten)]
    remote_set: SetArgs,
}

pub fn run(args: ImportArgs) -> Outcome {
    let mut input = args
        .files
        .find_for_server(&args.remote_set.console, false)?;
    let (remote, set) = args.remote_set.connect(WORKER_TOKEN, &input.console)?;
    let totals = input.for_each(set.key_kind(), |lines, _| {
        let added = remote.call(set.add(lines.keys()))?;
        Ok(lines.count(added))
    })?;
    Ok(totals.report_new(&input.console))
}
