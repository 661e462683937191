//! `firstseen export`

use std::io::{self, BufRead, BufReader, BufWriter, IsTerminal, Read, Write};
use std::process::ExitCode;

use super::client::{Role, ServerArgs};
use super::console::{ConsoleArgs, counted};
use super::files::{Format, ListArgs};
use super::{Failure, Outcome};
use crate::cli::input::{MAX_LINE_BYTES, unfit_for_a_line};
use crate::wire::key::read_key;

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
    let mut client = args.server.client(Role::Admin)?;
    let kind = client.key_kind(&set, &console)?;
    let stream = client.stream(&format!("/sets/{set}/export"), &console)?;
    let mut stream = BufReader::with_capacity(64 << 10, stream);
    let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());

    let (mut line, mut keys) = (Vec::new(), 0);
    loop {
        let cut_short = |why: &dyn std::fmt::Display| {
            let keys = counted(keys, "key");
            format!("the export was cut short after {keys} ({why}): discard it and run it again")
        };
        line.clear();
        let mut bounded = (&mut stream).take(MAX_LINE_BYTES as u64);
        if (bounded.read_until(b'\n', &mut line)).map_err(|e| cut_short(&e))? == 0 {
            break;
        }
        let value = line.strip_suffix(b"\n");
        let value = value.ok_or_else(|| cut_short(&"its last line has no end"))?;
        let key = read_key(value).map_err(|why| cut_short(&why))?;
        let text = match format {
            Format::Jsonl => value,
            Format::Lines => match unfit_for_a_line(&key, kind, keys == 0) {
                None => &key,
                Some(why) => {
                    return Err(Failure::new(format!(
                        "a key {why}, so it would not read back from a line and this export is \
                         not whole: run it again with --format jsonl"
                    )));
                }
            },
        };
        (out.write_all(text).and_then(|()| out.write_all(b"\n"))).map_err(Failure::stdout)?;
        keys += 1;
    }
    out.flush().map_err(Failure::stdout)?;
    console.summary(format_args!("exported {}", counted(keys, "key")));
    Ok(ExitCode::SUCCESS)
}
