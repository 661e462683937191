//! The input of the commands that read keys: its flags, the thread that reads it, and its totals.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread;

use encoding_rs::Encoding;
use indicatif::{HumanCount, ProgressBar};

use super::console::{Console, ConsoleArgs, counted};
use super::{CommandError, Outcome};
use crate::Result;
use crate::cli::input::{self, CsvOptions, InputOptions, Lines, Syntax, unreadable};
use crate::model::KeyKind;

/// The exit code of a run that left out bad lines and did all the rest.
const SOME_LINES_BAD: u8 = 3;

/// How many batches may wait between the reading thread and the command.
const BATCHES_AHEAD: usize = 2;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// One key per line
    Lines,
    /// One JSON value per line, which can carry any key
    Jsonl,
}

#[derive(clap::Args)]
#[group(id = "input")]
pub struct FileArgs {
    /// Files with one key per line, plain or compressed; none, or `-`, is standard input
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,

    /// How the keys are written. `lines` also takes a file that looks like something else
    #[arg(long, value_enum)]
    format: Option<Format>,

    /// Read a JSON object from each line, and take the key from this field
    #[arg(long, value_name = "NAME", conflicts_with = "column")]
    field: Option<String>,

    /// The encoding of files with no byte-order mark, such as windows-1252 or utf-16le
    #[arg(long, value_name = "NAME", value_parser = encoding)]
    encoding: Option<&'static Encoding>,

    /// Read CSV, and take the keys from the column with this name, or this number from 1
    #[arg(long, value_name = "NAME|N", value_parser = column)]
    column: Option<String>,

    /// What separates the columns: one character, or `tab` [default: as in the header, or a comma]
    #[arg(long, value_name = "CHAR", requires = "column", value_parser = delimiter)]
    delimiter: Option<u8>,

    /// Skip the first row, when --column is a number
    #[arg(long, requires = "column")]
    header: bool,
}

fn encoding(label: &str) -> Result<&'static Encoding, &'static str> {
    Encoding::for_label_no_replacement(label.as_bytes())
        .ok_or("use a name such as utf-8, utf-16le, windows-1252, latin1, shift_jis or gbk")
}

fn column(text: &str) -> Result<String, &'static str> {
    match text.trim() {
        "" | "0" => Err("give a name from the header, or a number from 1"),
        column => Ok(column.to_owned()),
    }
}

fn delimiter(text: &str) -> Result<u8, &'static str> {
    match text.as_bytes() {
        b"tab" | br"\t" => Ok(b'\t'),
        &[byte] if !b"\"\r\n".contains(&byte) => Ok(byte),
        _ => Err("give one ASCII character other than a quote, or `tab`"),
    }
}

pub fn is_standard_stream(path: &Path) -> bool {
    path.as_os_str() == "-"
}

/// A file that is about to be read.
pub struct InputFile {
    path: PathBuf,
    pub name: String,
    /// Only a regular file has a size, and only such a file can be read twice.
    pub size: Option<u64>,
}

impl InputFile {
    pub fn find(path: &Path) -> Result<Self> {
        if is_standard_stream(path) {
            return Ok(Self {
                path: path.to_owned(),
                name: "standard input".to_owned(),
                size: None,
            });
        }
        let name = path.display().to_string();
        let metadata = path.metadata().map_err(|e| unreadable(&name, e))?;
        if metadata.is_dir() {
            return Err(unreadable(&name, "it is a folder: name the files in it"));
        }
        let size = if metadata.is_file() {
            Some(metadata.len())
        } else {
            None
        };
        Ok(Self {
            path: path.to_owned(),
            name,
            size,
        })
    }

    pub fn open(&self) -> Result<Box<dyn Read>> {
        if is_standard_stream(&self.path) {
            return Ok(Box::new(io::stdin()));
        }
        let file = File::open(&self.path).map_err(|e| unreadable(&self.name, e))?;
        Ok(Box::new(file))
    }
}

/// Files that exist, and how to read them.
pub struct Input {
    files: Vec<InputFile>,
    options: InputOptions,
    pub console: Console,
}

impl FileArgs {
    /// Looks for every file first, so that a typo stops the run before it has done anything.
    pub fn find(mut self, console: &ConsoleArgs, prints_to_terminal: bool) -> Outcome<Input> {
        if self.files.is_empty() {
            self.files.push("-".into());
        }
        let syntax = match (self.format, self.column, self.field) {
            (Some(Format::Jsonl), Some(_), _) => {
                return Err(CommandError::Usage(
                    "--column reads CSV: leave out --format jsonl".into(),
                ));
            }
            (_, Some(column), _) => Syntax::Csv(CsvOptions {
                column,
                delimiter: self.delimiter,
                header: self.header,
            }),
            (_, None, Some(field)) => Syntax::Field(field),
            (Some(Format::Jsonl), None, None) => Syntax::Jsonl,
            (_, None, None) => Syntax::Lines,
        };

        let mut files = Vec::new();
        for path in &self.files {
            files.push(InputFile::find(path)?);
        }
        let reads_stdin = self.files.iter().any(|path| is_standard_stream(path));
        let is_typed = reads_stdin && io::stdin().is_terminal();
        let total_bytes = files.iter().map(|file| file.size).sum();
        Ok(Input {
            files,
            options: InputOptions {
                syntax,
                encoding: self.encoding,
                is_vouched_for: self.format == Some(Format::Lines),
                ..InputOptions::default()
            },
            console: console.start(total_bytes, is_typed || prints_to_terminal),
        })
    }

    /// Like `find`, for keys that are sent to a server. Those must be text.
    pub fn find_for_server(
        self,
        console: &ConsoleArgs,
        prints_to_terminal: bool,
    ) -> Outcome<Input> {
        Ok(self.find(console, prints_to_terminal)?.utf8_only())
    }
}

impl Input {
    pub fn utf8_only(mut self) -> Self {
        self.options.utf8_only = true;
        self
    }

    /// Gives each batch to `handle`, which rejects the keys that it cannot use and returns how
    /// many it counts, such as the new ones. The next batch is read meanwhile.
    pub fn for_each(
        &mut self,
        kind: KeyKind,
        mut handle: impl FnMut(&mut Lines, &Console) -> Outcome<u64>,
    ) -> Outcome<Totals> {
        let options = InputOptions {
            kind,
            ..self.options.clone()
        };
        let files = std::mem::take(&mut self.files);
        let bar = self.console.bar.clone();
        let (sender, batches) = sync_channel(BATCHES_AHEAD);
        // After a failure here the thread is left behind, as it may wait on a pipe for ever.
        let reader = thread::spawn(move || read_all(&files, &options, &bar, &sender));

        let mut totals = Totals::default();
        for mut batch in batches {
            // The lines that are bad already gave no key. `handle` adds those whose key it rejects.
            let unread_lines = batch.bad.len();
            totals.title_rows += batch.title_rows;
            totals.counted += handle(&mut batch, &self.console)?;
            let rejected_keys = batch.bad.len() - unread_lines;
            totals.keys += (batch.len() - rejected_keys) as u64;
            totals.bad += batch.bad.len() as u64;

            batch.bad.sort_by_key(|bad| bad.line);
            for bad in &batch.bad {
                self.console
                    .warn(format_args!("{}:{}: {}", batch.file, bad.line, bad.why));
            }
        }

        match reader.join() {
            Ok(read) => read?,
            Err(panic) => std::panic::resume_unwind(panic),
        }
        Ok(totals)
    }
}

fn read_all(
    files: &[InputFile],
    options: &InputOptions,
    bar: &ProgressBar,
    batches: &SyncSender<Lines>,
) -> Result<()> {
    // Read the first keys of each later file now, so that one which would be misread stops the run
    // before it has done anything.
    for file in files.iter().skip(1) {
        if file.size.is_some() {
            input::read(&file.name, file.open()?, options, |lines| lines.is_empty())?;
        }
    }

    let mut is_wanted = true;
    for file in files {
        input::read(&file.name, bar.wrap_read(file.open()?), options, |batch| {
            is_wanted = batches.send(batch).is_ok();
            is_wanted
        })?;
        if !is_wanted {
            break;
        }
    }
    Ok(())
}

#[derive(Default)]
pub struct Totals {
    /// The keys that were read and not rejected.
    keys: u64,
    /// Those of them that the command counts, such as the new ones.
    counted: u64,
    bad: u64,
    title_rows: u64,
}

impl Totals {
    pub fn report_new(&self, console: &Console) -> ExitCode {
        let new = HumanCount(self.counted);
        let duplicates = counted(self.others(), "duplicate");
        self.summarise(console, format!("{new} new, {duplicates}"))
    }

    pub fn report(&self, console: &Console, counted_are: &str, others_are: &str) -> ExitCode {
        let count = HumanCount(self.counted);
        let others = HumanCount(self.others());
        self.summarise(
            console,
            format!("{count} {counted_are}, {others} {others_are}"),
        )
    }

    /// The keys that were not counted. It saturates, because the count may be a server's answer.
    fn others(&self) -> u64 {
        self.keys.saturating_sub(self.counted)
    }

    fn summarise(&self, console: &Console, outcome: String) -> ExitCode {
        let mut summary = format!("read {}: {outcome}", counted(self.keys, "key"));
        if self.title_rows > 0 {
            summary += &format!(
                ", skipped {} above the header",
                counted(self.title_rows, "row")
            );
        }
        if self.bad > 0 {
            summary += &format!(", and left out {}", counted(self.bad, "bad line"));
        }
        console.summary(summary);
        match self.bad {
            0 => ExitCode::SUCCESS,
            _ => SOME_LINES_BAD.into(),
        }
    }
}
