//! Runs the binary in a scratch folder.

use std::fs;
use std::io::{Read, Write};
use std::ops::Range;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::thread;

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use tempfile::TempDir;

use crate::support::{Server, firstseen};

/// The working folder of its commands. Their `TMPDIR` is `tmp` inside it.
pub struct Folder(TempDir);

impl Folder {
    pub fn new() -> Self {
        let folder = Self(TempDir::new().unwrap());
        fs::create_dir(folder.path("tmp")).unwrap();
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn list(&self, name: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(name)).unwrap();
        let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let mut names: Vec<_> = names.collect();
        names.sort();
        names
    }

    /// `args` is split at spaces.
    pub fn command(&self, args: &str) -> Command {
        let mut command = firstseen();
        command.args(args.split(' ')).current_dir(self.0.path());
        command.env("TMPDIR", self.path("tmp"));
        (command.stdin(Stdio::piped()).stdout(Stdio::piped())).stderr(Stdio::piped());
        command
    }

    pub fn spawn(&self, args: &str) -> Child {
        self.command(args).spawn().unwrap()
    }

    pub fn run(&self, args: &str, stdin: impl AsRef<[u8]>) -> Ran {
        finish(self.spawn(args), stdin)
    }

    pub fn run_at(&self, url: &str, args: &str, stdin: impl AsRef<[u8]>) -> Ran {
        self.run(&format!("{args} --server {url}"), stdin)
    }

    /// Runs with a terminal for all three streams, on which `typed` is typed. Returns the exit code
    /// and what the terminal showed.
    pub fn run_on_terminal(&self, url: &str, args: &str, typed: &str) -> (i32, String) {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let terminal = openpt(flags).unwrap();
        unlockpt(&terminal).unwrap();
        let side = || ioctl_tiocgptpeer(&terminal, flags).unwrap();
        let mut command = self.command(&format!("{args} --server {url}"));
        let mut child = (command.stdin(side()).stdout(side()).stderr(side()).spawn()).unwrap();
        drop(command);
        let (mut terminal, mut shown) = (fs::File::from(terminal), Vec::new());
        terminal.write_all(typed.as_bytes()).unwrap();
        // A terminal ends with an error, once its other side is closed.
        let _ = terminal.read_to_end(&mut shown);
        (
            child.wait().unwrap().code().unwrap(),
            String::from_utf8(shown).unwrap(),
        )
    }

    pub fn serve(&self, data_dir: &str) -> Server {
        Server::builder().data_dir(self.path(data_dir)).start()
    }
}

/// Gives a child the rest of its input, and waits for it.
pub fn finish(mut child: Child, stdin: impl AsRef<[u8]>) -> Ran {
    let (pipe, stdin) = (child.stdin.take(), stdin.as_ref());
    let output = thread::scope(|scope| {
        // A child that fails early does not read its input.
        scope.spawn(move || pipe.map(|mut pipe| pipe.write_all(stdin)));
        child.wait_with_output().unwrap()
    });
    Ran {
        code: output.status.code(),
        stdout: output.stdout,
        stderr: String::from_utf8(output.stderr).unwrap(),
    }
}

pub fn send(child: &mut Child, text: &str) {
    let stdin = child.stdin.as_mut().unwrap();
    stdin.write_all(text.as_bytes()).unwrap();
}

/// Reads exactly this much of a running child's output.
#[track_caller]
pub fn expect_output(child: &mut Child, text: &str) {
    let mut bytes = vec![0; text.len()];
    let stdout = child.stdout.as_mut().unwrap();
    stdout.read_exact(&mut bytes).unwrap();
    assert_eq!(String::from_utf8(bytes).unwrap(), text);
}

pub struct Ran {
    pub code: Option<i32>,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Ran {
    #[track_caller]
    pub fn exits(&self, code: i32) -> &Self {
        assert_eq!(self.code, Some(code), "{}", self.stderr);
        self
    }

    #[track_caller]
    pub fn says(&self, text: &str) -> &Self {
        assert!(self.stderr.contains(text), "no {text:?} in {}", self.stderr);
        self
    }

    pub fn text(&self) -> &str {
        str::from_utf8(&self.stdout).unwrap()
    }

    /// The output of a run that must succeed.
    #[track_caller]
    pub fn ok(&self) -> &str {
        self.exits(0).text()
    }

    #[track_caller]
    pub fn sorted(&self) -> Vec<&str> {
        let mut lines: Vec<_> = self.ok().split_terminator('\n').collect();
        lines.sort();
        lines
    }
}

/// One URL a line, in sorted order.
pub fn urls(numbers: Range<u32>) -> String {
    let url = |number| format!("https://shop.example/item/{number:07}\n");
    numbers.map(url).collect()
}

pub fn server_with_urls(count: u32) -> (Folder, Server) {
    let (folder, server) = (Folder::new(), Server::start());
    folder
        .run_at(server.url(), "import", urls(0..count))
        .exits(0);
    (folder, server)
}
