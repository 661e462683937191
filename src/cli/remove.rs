//! `firstseen remove`

use std::process::ExitCode;

use super::Outcome;
use super::connect::{ADMIN_TOKEN, SetArgs, WORKER_TOKEN};
use super::console::counted;
use super::files::FileArgs;
use crate::{Error, Set};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  firstseen remove --set pages gone.txt
  firstseen remove --set pages --prefix https://shop.example/ --dry-run

A removed key is new again. --prefix needs the admin token, if the server has tokens.
Exit codes: 0 done; 1 failed, and safe to run again; 3 done, but for the bad lines that it named.")]
pub struct RemoveArgs {
    /// Remove every key that starts with this. In a url set, name a whole host: https://shop.example/
    #[arg(long, value_name = "PREFIX", conflicts_with = "input")]
    prefix: Option<String>,

    /// Only say how many keys would be removed
    #[arg(long)]
    dry_run: bool,

    /// Do not ask before removing a prefix
    #[arg(short, long)]
    yes: bool,

    #[command(flatten)]
    files: FileArgs,

    #[command(flatten)]
    remote_set: SetArgs,
}

pub fn run(mut args: RemoveArgs) -> Outcome {
    match args.prefix.take() {
        Some(prefix) => by_prefix(&prefix, args),
        None => from_files(args),
    }
}

fn by_prefix(prefix: &str, args: RemoveArgs) -> Outcome {
    let console = args.remote_set.console.start_waiting();
    let name = args.remote_set.set.clone();
    let (remote, set) = args.remote_set.connect(ADMIN_TOKEN, &console)?;
    if !args.dry_run && console.confirms_silently(args.yes) {
        remote.call(remove_without_counting(&set, prefix))?;
        return Ok(ExitCode::SUCCESS);
    }

    // Counting is a scan of its own, but the user sees its result before anything is removed: in a
    // dry run, in the question, or in the notice that takes the question's place.
    let count = remote.call(set.count(prefix))?;
    let keys = format!("{} from the set {name:?}", counted(count, "key"));
    if args.dry_run {
        console.warn(format_args!("would remove {keys}"));
        return Ok(ExitCode::SUCCESS);
    }
    let mut removed = 0;
    if count > 0 {
        console.confirm(format_args!("this removes {keys}"), args.yes)?;
        removed = remote.call(set.remove_prefix(prefix))?;
    }
    console.summary(format_args!("removed {}", counted(removed, "key")));
    Ok(ExitCode::SUCCESS)
}

async fn remove_without_counting(set: &Set, prefix: &str) -> crate::Result<u64> {
    let removed = set.remove_prefix(prefix).await;
    // A wrong token or prefix must be reported in the same words with and without `--quiet`. The
    // server refuses the count for the same reason, before it scans the set.
    if matches!(removed, Err(Error::Forbidden(_) | Error::Invalid(_))) {
        set.count(prefix).await?;
    }
    removed
}

fn from_files(args: RemoveArgs) -> Outcome {
    let mut input = args
        .files
        .find_for_server(&args.remote_set.console, false)?;
    let (remote, set) = args.remote_set.connect(WORKER_TOKEN, &input.console)?;
    let totals = input.for_each(set.key_kind(), |lines, _| {
        if !args.dry_run {
            let removed = remote.call(set.remove(lines.keys()))?;
            return Ok(lines.count(removed));
        }
        let answers = remote.call(set.check(lines.keys()))?;
        let present = lines.answers(answers);
        Ok(present.iter().filter(|&&found| found == Some(true)).count() as u64)
    })?;
    let done = if args.dry_run {
        "would be removed"
    } else {
        "removed"
    };
    Ok(totals.report(&input.console, done, "not stored"))
}
