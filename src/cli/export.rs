//! `firstseen export`

use std::io::{self, IsTerminal};
use std::process::ExitCode;

use futures_util::stream::{BoxStream, StreamExt};

use super::config::named;
use super::connect::{ADMIN_TOKEN, SetArgs};
use super::console::{Console, counted};
use super::files::Format;
use super::input::unfit_for_a_line;
use super::output::Output;
use super::{CommandError, Outcome};
use crate::library::Key;
use crate::model::{KeyKind, KeyState};

/// Lines are printed once this much is waiting.
const WRITE_BYTES: usize = 64 << 10;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  firstseen export --set pages | gzip > pages.txt.gz
  firstseen export --set pages --prefix https://shop.example/ --state set_aside
  firstseen export --format jsonl | firstseen import --format jsonl --server http://other:7331

The list is whole only if the exit code is 0. Needs the admin token, if the server has tokens.")]
pub struct ExportArgs {
    /// Print only the keys that start with this. In a url set, name a whole host: https://shop.example/
    #[arg(long, value_name = "PREFIX")]
    prefix: Option<String>,

    /// Print only the keys in this state
    #[arg(long, value_name = "STATE", value_parser = named::<KeyState>(&["unfinished", "set_aside"]))]
    state: Option<KeyState>,

    /// How the keys are written
    #[arg(long, value_enum, default_value_t = Format::Lines)]
    format: Format,

    #[command(flatten)]
    remote_set: SetArgs,
}

pub fn run(args: ExportArgs) -> Outcome {
    let output = Output::new()?;
    let console = args
        .remote_set
        .console
        .start(None, io::stdout().is_terminal());
    let (remote, set) = args.remote_set.connect(ADMIN_TOKEN, &console)?;
    let keys = remote.call(set.export_matching(args.prefix.as_deref(), args.state))?;
    let printing = print(keys, set.key_kind(), args.format, output, &console);
    let count = remote.runtime.block_on(printing)?;
    console.summary(format_args!("exported {}", counted(count, "key")));
    Ok(ExitCode::SUCCESS)
}

/// Prints the keys, and counts them.
async fn print(
    mut keys: BoxStream<'_, crate::Result<Key>>,
    kind: KeyKind,
    format: Format,
    mut output: Output,
    console: &Console,
) -> Outcome<u64> {
    let mut count = 0;
    while let Some(key) = keys.next().await {
        let Key(key) = key.map_err(|why| format!("{why}. Discard the keys that were printed"))?;
        if format == Format::Jsonl && kind != KeyKind::Integer {
            output.push_json(&key);
        } else if let Some(why) = unfit_for_a_line(&key, kind, count == 0) {
            return Err(CommandError::new(format!(
                "a key {why}, so it would not read back from a line and this export is not whole: \
                 run it again with --format jsonl"
            )));
        } else {
            output.push(&key);
        }
        count += 1;
        if output.waiting_bytes() >= WRITE_BYTES {
            console.bar.inc(output.waiting_bytes() as u64);
            output.print()?;
        }
    }
    output.print()?;
    Ok(count)
}
