//! `firstseen verify`

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use super::backup::BackupCounts;
use super::console::ConsoleArgs;
use super::files::InputFile;
use super::{CommandError, Outcome};
use crate::engine::embedded;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  firstseen verify crawl.backup
  firstseen verify --data-dir firstseen-data

Reads everything and changes nothing. Exits with 0 if it is sound, and with 1 if it is damaged.")]
pub struct VerifyArgs {
    /// A file that `firstseen backup` wrote; `-` is standard input
    #[arg(required_unless_present = "data_dir", conflicts_with = "data_dir")]
    file: Option<PathBuf>,

    /// A data folder that no server is using
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,

    #[command(flatten)]
    console: ConsoleArgs,
}

pub fn run(args: VerifyArgs) -> Outcome {
    if let Some(dir) = args.data_dir {
        return verify_folder(&dir, &args.console);
    }
    // The parser requires a file where there is no `--data-dir`.
    let file = args.file.unwrap_or_default();
    if file.is_dir() {
        return Err(CommandError::Usage(format!(
            "{} is a folder: name a data folder with --data-dir",
            file.display()
        )));
    }
    verify_backup(&file, &args.console)
}

fn verify_folder(dir: &Path, console: &ConsoleArgs) -> Outcome {
    let console = console.start(Some(0), false);
    let damage = embedded::verify(dir, &|done, total| console.set_progress(done, total))?;
    if damage.is_empty() {
        console.summary(format_args!("found {} sound", dir.display()));
        return Ok(ExitCode::SUCCESS);
    }
    console.bar.finish_and_clear();
    // The exit code is the answer, whether or not anybody reads the list.
    let _ = writeln!(io::stdout(), "{}", damage.join("\n"));
    Err(CommandError::new(format!(
        "{} is damaged: run `firstseen repair`, or restore a backup into an empty folder",
        dir.display()
    )))
}

fn verify_backup(file: &Path, console: &ConsoleArgs) -> Outcome {
    let input = InputFile::find(file)?;
    let console = console.start(input.size, false);
    let counts = BackupCounts::of(console.bar.wrap_read(input.open()?));
    let counts = counts.map_err(|error| format!("{}: {error}", input.name))?;
    console.summary(format_args!("found {} sound, {counts},", input.name));
    Ok(ExitCode::SUCCESS)
}
