//! The input of `dedup` and `import`: its flags, the thread that reads it, and its totals.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread;

use encoding_rs::Encoding;
use indicatif::{HumanCount, ProgressBar};

use super::console::{Console, ConsoleArgs, counted};
use super::{Failure, Outcome};
use crate::Result;
use crate::cli::input::{CsvOptions, InputOptions, InputReader, Lines, Syntax, unreadable};
use crate::model::{DEFAULT_SET, KeyKind};

/// The exit code of a run that left out bad lines and did all the rest.
const SOME_LINES_BAD: u8 = 3;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// One key per line
    Lines,
    /// One JSON value per line, which can carry any key
    Jsonl,
}

/// What `import` and `export` must agree on.
#[derive(clap::Args)]
pub struct ListArgs {
    /// The set, which must exist
    #[arg(long, value_name = "NAME", default_value = DEFAULT_SET)]
    pub set: String,

    /// How the keys are written
    #[arg(long, value_enum, default_value_t = Format::Lines)]
    pub format: Format,
}

#[derive(clap::Args)]
pub struct FileArgs {
    /// Files with one key per line, gzipped or not; none, or `-`, is standard input
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,

    /// The encoding of files with no byte-order mark, such as windows-1252 or utf-16le
    #[arg(long, value_name = "NAME", value_parser = encoding)]
    encoding: Option<&'static Encoding>,

    /// Read CSV, and take the keys from the column with this name, or this number from 1
    #[arg(long, value_name = "NAME|N", value_parser = column)]
    column: Option<String>,

    /// What parts the columns: one character, or `tab` [default: ,]
    #[arg(long, value_name = "CHAR", requires = "column", value_parser = delimiter)]
    delimiter: Option<u8>,

    /// Skip the first row, when --column is a number
    #[arg(long, requires = "column")]
    header: bool,

    #[command(flatten)]
    console: ConsoleArgs,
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
    /// Known for a regular file.
    pub size: Option<u64>,
}

impl InputFile {
    pub fn find(path: &Path) -> Result<Self> {
        let (name, size) = if is_standard_stream(path) {
            ("standard input".to_owned(), None)
        } else {
            let name = path.display().to_string();
            let about = path.metadata().map_err(|e| unreadable(&name, e))?;
            if about.is_dir() {
                return Err(unreadable(&name, "it is a folder: name the files in it"));
            }
            (name, about.is_file().then_some(about.len()))
        };
        let path = path.to_owned();
        Ok(Self { path, name, size })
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
    sources: Vec<InputFile>,
    options: InputOptions,
    pub console: Console,
}

impl FileArgs {
    /// Looks for every file first, so that a typo stops the run before it has done anything.
    pub fn find(mut self, format: Format, prints_to_terminal: bool) -> Outcome<Input> {
        if self.files.is_empty() {
            self.files.push("-".into());
        }
        let syntax = match (format, self.column) {
            (Format::Lines, None) => Syntax::Lines,
            (Format::Jsonl, None) => Syntax::Jsonl,
            (Format::Lines, Some(column)) => Syntax::Csv(CsvOptions {
                column,
                delimiter: self.delimiter,
                header: self.header,
            }),
            (Format::Jsonl, Some(_)) => {
                return Err(Failure::Usage(
                    "--column reads CSV: leave out --format jsonl".into(),
                ));
            }
        };
        let sources = self.files.iter().map(|path| InputFile::find(path));
        let sources = sources.collect::<Result<Vec<_>>>()?;
        let typed = self.files.iter().any(|f| is_standard_stream(f)) && io::stdin().is_terminal();
        let total = sources.iter().map(|source| source.size).sum();
        Ok(Input {
            sources,
            options: InputOptions {
                syntax,
                encoding: self.encoding,
                ..InputOptions::default()
            },
            console: self.console.start(total, typed || prints_to_terminal),
        })
    }
}

impl Input {
    pub fn utf8_only(mut self) -> Self {
        self.options.utf8_only = true;
        self
    }

    /// Gives each batch to `handle`, which rejects the keys that it cannot use and returns how
    /// many were new. The next batch is read meanwhile.
    pub fn for_each(
        &mut self,
        kind: KeyKind,
        mut handle: impl FnMut(&mut Lines, &Console) -> Outcome<u64>,
    ) -> Outcome<Totals> {
        let options = InputOptions {
            kind,
            ..self.options.clone()
        };
        let (sources, bar) = (std::mem::take(&mut self.sources), self.console.bar.clone());
        let (sender, batches) = sync_channel(2);
        // After a failure here the thread is left behind, as it may wait on a pipe for ever.
        let reader = thread::spawn(move || read_all(&sources, &options, &bar, &sender));

        let mut totals = Totals::default();
        for mut batch in batches {
            let unreadable = batch.bad.len();
            totals.new += handle(&mut batch, &self.console)?;
            totals.keys += (batch.len() + unreadable - batch.bad.len()) as u64;
            totals.bad += batch.bad.len() as u64;
            batch.bad.sort_by_key(|bad| bad.line);
            for bad in &batch.bad {
                (self.console).warn(format_args!("{}:{}: {}", batch.file, bad.line, bad.why));
            }
        }
        let read = reader.join();
        read.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        Ok(totals)
    }
}

fn read_all(
    sources: &[InputFile],
    options: &InputOptions,
    bar: &ProgressBar,
    batches: &SyncSender<Lines>,
) -> Result<()> {
    for source in sources {
        for batch in InputReader::new(&source.name, bar.wrap_read(source.open()?), options)? {
            if batches.send(batch?).is_err() {
                return Ok(());
            }
        }
    }
    Ok(())
}

#[derive(Default)]
pub struct Totals {
    keys: u64,
    new: u64,
    bad: u64,
}

impl Totals {
    pub fn report(&self, console: &Console) -> ExitCode {
        let mut summary = format!(
            "read {}: {} new, {}",
            counted(self.keys, "key"),
            HumanCount(self.new),
            counted(self.keys.saturating_sub(self.new), "duplicate"),
        );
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
