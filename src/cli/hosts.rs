//! `firstseen hosts`

use std::process::ExitCode;

use super::Outcome;
use super::connect::{ADMIN_TOKEN, SetArgs};
use super::output::print_table;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  firstseen hosts --set pages --limit 5

Each line has a host and its number of keys, over all schemes and ports. In a pipe, a tab
separates them. It reads the whole set, and needs the admin token if the server has tokens.")]
pub struct HostsArgs {
    /// How many hosts to print
    #[arg(long, value_name = "N", default_value = "20")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    limit: u32,

    #[command(flatten)]
    remote_set: SetArgs,
}

pub fn run(args: HostsArgs) -> Outcome {
    let console = args.remote_set.console.start_waiting();
    let (remote, set) = args.remote_set.connect(ADMIN_TOKEN, &console)?;
    let hosts = remote.call(set.hosts(args.limit as usize))?;
    if hosts.is_empty() {
        console.summary("found no URL in the set");
    }
    drop(console);
    let rows = hosts
        .into_iter()
        .map(|entry| [entry.host, entry.count.to_string()]);
    print_table(["HOST", "KEYS"], rows.collect())?;
    Ok(ExitCode::SUCCESS)
}
