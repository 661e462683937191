//! `firstseen export`

use std::io::{self, BufWriter, IsTerminal, Write};
use std::process::ExitCode;

use futures_util::stream::{BoxStream, StreamExt};

use super::connect::{ADMIN_TOKEN, ServerArgs};
use super::console::{Console, ConsoleArgs, counted};
use super::files::{Format, ListArgs};
use super::input::unfit_for_a_line;
use super::{Failure, Outcome};
use crate::library::Key;
use crate::model::KeyKind;
use crate::wire::json;
use crate::wire::key::JsonKey;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  firstseen export --set pages | gzip > pages.txt.gz
  firstseen export --format jsonl | firstseen import --format jsonl --server http://other:7331

The list is whole only if the exit code is 0. Needs the admin token, if the server has tokens.")]
pub struct ExportArgs {
    #[command(flatten)]
    list: ListArgs,

    #[command(flatten)]
    console: ConsoleArgs,

    #[command(flatten)]
    server: ServerArgs,
}

pub fn run(args: ExportArgs) -> Outcome {
    let ListArgs { set, format } = args.list;
    let console = args.console.start(None, io::stdout().is_terminal());
    let remote = args.server.connect(ADMIN_TOKEN, &console)?;
    let set = remote.call(remote.client.set(&set))?;
    let keys = remote.call(set.export())?;
    let count = remote
        .runtime
        .block_on(print(keys, set.key_kind(), format, &console))?;
    console.summary(format_args!("exported {}", counted(count, "key")));
    Ok(ExitCode::SUCCESS)
}

async fn print(
    mut keys: BoxStream<'_, crate::Result<Key>>,
    kind: KeyKind,
    format: Format,
    console: &Console,
) -> Outcome<u64> {
    let mut out = BufWriter::with_capacity(64 << 10, console.bar.wrap_write(io::stdout().lock()));
    let (mut line, mut count) = (Vec::new(), 0);
    while let Some(key) = keys.next().await {
        let Key(key) = key.map_err(|why| {
            format!(
                "{why}. Discard the {} printed, and run it again",
                counted(count, "key")
            )
        })?;
        line.clear();
        if format == Format::Jsonl && kind != KeyKind::Integer {
            json::write(&mut line, &JsonKey(kind, key.into()));
        } else if let Some(why) = unfit_for_a_line(&key, kind, count == 0) {
            return Err(Failure::new(format!(
                "a key {why}, so it would not read back from a line and this export is not whole: \
                 run it again with --format jsonl"
            )));
        } else {
            line.extend(key);
        }
        line.push(b'\n');
        out.write_all(&line).map_err(Failure::stdout)?;
        count += 1;
    }
    out.flush().map_err(Failure::stdout)?;
    Ok(count)
}
