//! `firstseen repair`

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use super::console::ConsoleArgs;
use super::{CommandError, Outcome};
use crate::engine::{EngineOptions, embedded};

#[derive(clap::Args)]
#[command(after_help = "Keeps all that can be read, and prints what was lost. \
    Lost keys are new again.\nThe damaged files and the report are kept in DIR/damaged. \
    A repair that is interrupted may be run again.")]
pub struct RepairArgs {
    /// A data folder that no server is using
    #[arg(long, value_name = "DIR")]
    data_dir: PathBuf,

    /// Take this machine's clock to be right, and later times in the folder to be a mistake
    #[arg(long)]
    reset_clock: bool,

    #[command(flatten)]
    console: ConsoleArgs,
}

pub fn run(args: RepairArgs) -> Outcome {
    let console = args.console.start(Some(0), false);
    let progress = |done, total| console.set_progress(done, total);
    let options = EngineOptions::default();
    let report = embedded::repair(&args.data_dir, options, args.reset_clock, &progress)?;

    console.bar.finish_and_clear();
    for line in &report {
        writeln!(io::stdout(), "{line}").map_err(CommandError::stdout)?;
    }
    let dir = args.data_dir.display();
    if !report.is_empty() {
        console.summary(format_args!(
            "repaired {dir}, keeping its report and any damaged files under damaged/,"
        ));
    } else if args.reset_clock {
        console.summary(format_args!("reset the clock of {dir}"));
    } else {
        console.summary(format_args!("found {dir} sound"));
    }
    Ok(ExitCode::SUCCESS)
}
