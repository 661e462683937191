//! `firstseen remove`

use std::process::ExitCode;

use super::Outcome;
use super::connect::{ADMIN_TOKEN, SetArgs, WORKER_TOKEN};
use super::console::{counted, will_ask};
use super::files::FileArgs;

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

    // Counting is a scan of its own, so it is done only if the user decides by its result.
    if args.dry_run || will_ask(args.yes) {
        let count = remote.call(set.count(prefix))?;
        let keys = format!("{} from the set {name:?}", counted(count, "key"));
        if args.dry_run {
            console.warn(format_args!("would remove {keys}"));
            return Ok(ExitCode::SUCCESS);
        }
        if count == 0 {
            console.summary("removed 0 keys");
            return Ok(ExitCode::SUCCESS);
        }
        console.confirm(format_args!("this removes {keys}"), args.yes)?;
    }

    let removed = remote.call(set.remove_prefix(prefix))?;
    console.summary(format_args!("removed {}", counted(removed, "key")));
    Ok(ExitCode::SUCCESS)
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
