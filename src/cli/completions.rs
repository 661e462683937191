//! `firstseen completions`

use std::io::{self, Write};
use std::process::ExitCode;

use super::{CommandError, Outcome};

#[derive(clap::Args)]
pub struct CompletionsArgs {
    shell: clap_complete::Shell,
}

pub fn run(args: CompletionsArgs, mut command: clap::Command) -> Outcome {
    // The generator panics on a failed write, so it writes to memory.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "firstseen", &mut script);
    io::stdout()
        .write_all(&script)
        .map_err(CommandError::stdout)?;
    Ok(ExitCode::SUCCESS)
}
