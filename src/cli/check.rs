//! `firstseen check`

use std::io::{self, IsTerminal};

use super::Outcome;
use super::connect::{SetArgs, WORKER_TOKEN};
use super::files::FileArgs;
use super::output::Output;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  firstseen check --set pages links.txt > unseen.txt
  firstseen check --set pages --seen --column url report.csv

It changes nothing, so a key that is repeated in the input is printed each time.
Exit codes: 0 done; 1 failed; 3 done, but for the bad lines that it named.")]
pub struct CheckArgs {
    /// Print the keys that are stored, in place of those that are not
    #[arg(long)]
    seen: bool,

    #[command(flatten)]
    files: FileArgs,

    #[command(flatten)]
    remote_set: SetArgs,
}

pub fn run(args: CheckArgs) -> Outcome {
    let mut output = Output::new()?;
    let prints_to_terminal = io::stdout().is_terminal();
    let mut input = args
        .files
        .find_for_server(&args.remote_set.console, prints_to_terminal)?;
    let (remote, set) = args.remote_set.connect(WORKER_TOKEN, &input.console)?;
    let totals = input.for_each(set.key_kind(), |lines, _| {
        let answers = remote.call(set.check(lines.keys()))?;
        let present = lines.answers(answers);
        output.gather(lines, present.iter().map(|&found| found == Some(args.seen)));
        output.print()?;
        Ok(present.iter().filter(|&&found| found == Some(true)).count() as u64)
    })?;
    Ok(totals.report(&input.console, "stored", "not stored"))
}
