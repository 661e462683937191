//! `firstseen remove`

use std::process::ExitCode;

use super::Outcome;
use super::connect::{ADMIN_TOKEN, SetArgs};
use super::console::counted;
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
        None => listed(args),
    }
}

fn by_prefix(prefix: &str, args: RemoveArgs) -> Outcome {
    let (console, name) = (
        args.remote_set.console.start_waiting(),
        args.remote_set.set.clone(),
    );
    let (remote, set) = args.remote_set.connect(ADMIN_TOKEN, &console)?;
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

fn listed(args: RemoveArgs) -> Outcome {
    let (remote, set, mut input) = args.remote_set.connect_with(args.files, false)?;
    let totals = input.for_each(set.key_kind(), |lines, _| {
        if !args.dry_run {
            let removed = remote.call(set.remove(lines.keys()))?;
            return Ok(lines.count(removed));
        }
        let present = remote.call(set.check(lines.keys()))?;
        let present = lines.answers(present).into_iter().flatten();
        Ok(present.map(u64::from).sum())
    })?;
    let done = if args.dry_run {
        "would be removed"
    } else {
        "removed"
    };
    Ok(totals.report(&input.console, [done, "not stored"]))
}
