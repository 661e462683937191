//! `firstseen requeue`

use std::process::ExitCode;

use super::Outcome;
use super::connect::{SetArgs, WORKER_TOKEN};
use super::console::counted;
use super::files::FileArgs;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  firstseen requeue --set pages --reason http_503
  firstseen export --set pages --state set_aside | grep /shop/ | firstseen requeue --set pages

Workers can then reclaim the keys, with their payloads and with no attempts.
Exit codes: 0 done; 1 failed, and safe to run again; 3 done, but for the bad lines that it named.")]
pub struct RequeueArgs {
    /// Requeue the keys that were set aside for this reason, in place of those in files; repeatable
    #[arg(long, value_name = "REASON", conflicts_with_all = ["input", "all"])]
    reason: Vec<String>,

    /// Requeue every key that is set aside
    #[arg(long, conflicts_with = "input")]
    all: bool,

    #[command(flatten)]
    files: FileArgs,

    #[command(flatten)]
    remote_set: SetArgs,
}

pub fn run(args: RequeueArgs) -> Outcome {
    if !args.all && args.reason.is_empty() {
        return from_files(args);
    }
    let console = args.remote_set.console.start_waiting();
    let (remote, set) = args.remote_set.connect(WORKER_TOKEN, &console)?;
    let count = if args.all {
        remote.call(set.requeue_all())?
    } else {
        remote.call(set.requeue_reasons(args.reason))?
    };
    console.summary(format_args!("requeued {}", counted(count, "key")));
    Ok(ExitCode::SUCCESS)
}

fn from_files(args: RequeueArgs) -> Outcome {
    let mut input = args
        .files
        .find_for_server(&args.remote_set.console, false)?;
    let (remote, set) = args.remote_set.connect(WORKER_TOKEN, &input.console)?;
    let totals = input.for_each(set.key_kind(), |lines, _| {
        let requeued = remote.call(set.requeue(lines.keys()))?;
        Ok(lines.count(requeued))
    })?;
    Ok(totals.report(&input.console, "requeued", "not set aside"))
}
