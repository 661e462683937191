//! What the data commands show on standard error: progress on a terminal, and a closing summary.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use indicatif::{HumanCount, ProgressBar, ProgressFinish, ProgressStyle};

use super::{CommandError, Outcome};

const REDRAW_PERIOD: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct ConsoleArgs {
    /// Show no progress and no summary
    #[arg(short, long)]
    quiet: bool,
}

pub struct Console {
    /// The bar counts bytes.
    pub bar: ProgressBar,
    quiet: bool,
    started: Instant,
}

impl ConsoleArgs {
    /// `shares_terminal` says that keys are typed or printed on the terminal, which a bar would
    /// garble.
    pub fn start(&self, total_bytes: Option<u64>, shares_terminal: bool) -> Console {
        if self.quiet || shares_terminal {
            return self.show(ProgressBar::hidden(), "");
        }
        match total_bytes {
            Some(total) => self.show(
                ProgressBar::new(total),
                "{wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left",
            ),
            None => self.show(
                ProgressBar::no_length(),
                "{spinner} {bytes}, {bytes_per_sec}",
            ),
        }
    }

    /// For a command that waits for a server, and cannot tell how far that has come.
    pub fn start_waiting(&self) -> Console {
        if self.quiet {
            return self.show(ProgressBar::hidden(), "");
        }
        self.show(ProgressBar::no_length(), "{spinner} {elapsed}")
    }

    fn show(&self, bar: ProgressBar, template: &str) -> Console {
        let style = ProgressStyle::with_template(template).expect("the templates are valid");
        let bar = bar.with_style(style).with_finish(ProgressFinish::AndClear);
        if !bar.is_hidden() {
            bar.enable_steady_tick(REDRAW_PERIOD);
        }
        Console {
            bar,
            quiet: self.quiet,
            started: Instant::now(),
        }
    }
}

impl Console {
    /// Shows a message, even with `--quiet`.
    pub fn warn(&self, message: impl Display) {
        self.warner()(&message);
    }

    /// `warn`, for another thread.
    pub fn warner(&self) -> impl Fn(&dyn Display) + use<> {
        let bar = self.bar.clone();
        move |message| {
            let line = format!("firstseen: {message}\n");
            // A closed standard error must not stop the work.
            let _ = bar.suspend(|| io::stderr().write_all(line.as_bytes()));
        }
    }

    /// Says what is about to be lost. On a terminal it asks first, unless `is_agreed`.
    pub fn confirm(&self, loss: impl Display, is_agreed: bool) -> Outcome<()> {
        let Some(terminal) = terminal_to_ask(is_agreed) else {
            if !self.quiet {
                self.warn(loss);
            }
            return Ok(());
        };
        let question = format!("firstseen: {loss}. Go on? [y/N] ");
        if let Ok(answer) = self.bar.suspend(|| ask(terminal.as_fd(), &question))
            && matches!(&*answer.trim().to_lowercase(), "y" | "yes")
        {
            return Ok(());
        }
        Err(CommandError::new(
            "nothing was changed: answer y, or pass --yes",
        ))
    }

    pub fn set_progress(&self, done_bytes: u64, total_bytes: u64) {
        self.bar.set_length(total_bytes);
        self.bar.set_position(done_bytes);
    }

    pub fn summary(&self, summary: impl Display) {
        self.bar.finish_and_clear();
        if !self.quiet {
            let seconds = self.started.elapsed().as_secs_f64();
            self.warn(format_args!("{summary} in {seconds:.1} s"));
        }
    }
}

/// A reading thread may still hold the bar, which must not be drawn over an error.
impl Drop for Console {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

/// Whether [`Console::confirm`] would ask the user.
pub fn will_ask(is_agreed: bool) -> bool {
    terminal_to_ask(is_agreed).is_some()
}

/// The terminal on which to ask for agreement, if that is still needed and there is one.
fn terminal_to_ask(is_agreed: bool) -> Option<Box<dyn AsFd>> {
    // Under `xargs` only standard error is the terminal, and with a log only standard input.
    if is_agreed {
        None
    } else if io::stdin().is_terminal() {
        Some(Box::new(io::stdin()))
    } else if io::stderr().is_terminal() {
        Some(Box::new(io::stderr()))
    } else {
        None
    }
}

/// Returns the line that was typed in answer.
fn ask(terminal: BorrowedFd<'_>, question: &str) -> io::Result<String> {
    let mut terminal = File::from(terminal.try_clone_to_owned()?);
    // Standard input may be open for reading only.
    if terminal.write_all(question.as_bytes()).is_err() {
        io::stderr().write_all(question.as_bytes())?;
    }
    let mut answer = String::new();
    BufReader::new(terminal).read_line(&mut answer)?;
    Ok(answer)
}

/// Such as `1 key` or `2,500 keys`.
pub fn counted(count: u64, noun: &str) -> String {
    let plural = if count == 1 { "" } else { "s" };
    format!("{} {noun}{plural}", HumanCount(count))
}
