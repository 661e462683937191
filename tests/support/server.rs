//! Runs the real binary's `serve` on a free loopback port, and talks JSON to it.
//!
//! ```ignore
//! let mut server = Server::builder().args(["--capacity", "1k"]).start();
//! let reply = server.post("/check-and-add", json!({"key": "a"}));
//! assert_eq!(reply.ok(), json!({"new": true}));
//! server.kill();
//! server.restart();
//! ```

use std::ffi::{OsStr, OsString};
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::ops::Deref;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tempfile::TempDir;

use super::client::Client;
use super::wait_for;

/// The binary, with none of the `FIRSTSEEN_*` variables of whoever runs the tests.
pub fn firstseen() -> Command {
    clean_command(env!("CARGO_BIN_EXE_firstseen").as_ref())
}

pub fn clean_command(program: &OsStr) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"FIRSTSEEN_") {
            command.env_remove(name);
        }
    }
    command
}

#[derive(Clone, Default)]
pub struct Builder {
    args: Vec<OsString>,
    env: Vec<(OsString, OsString)>,
    wrapper: Vec<OsString>,
    data_dir: PathBuf,
    /// Lives as long as any server that uses it.
    temporary: Option<Arc<TempDir>>,
}

/// A server that exited instead of listening.
#[derive(Debug)]
pub struct Refusal {
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stderr: String,
}

impl Builder {
    /// Flags for `serve`. With `--store` among them, no data folder is passed.
    pub fn args<A: AsRef<OsStr>>(mut self, args: impl IntoIterator<Item = A>) -> Self {
        (self.args).extend(args.into_iter().map(|arg| arg.as_ref().to_owned()));
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.env.push((name.into(), value.as_ref().to_owned()));
        self
    }

    /// A command, such as `["prlimit", "--nofile=64"]`, that runs the binary. Signals go to both.
    pub fn wrapper<A: AsRef<OsStr>>(mut self, command: impl IntoIterator<Item = A>) -> Self {
        (self.wrapper).extend(command.into_iter().map(|arg| arg.as_ref().to_owned()));
        self
    }

    /// A data folder in place of a temporary one.
    pub fn data_dir(mut self, dir: impl AsRef<Path>) -> Self {
        self.data_dir = dir.as_ref().to_owned();
        self
    }

    pub fn start(self) -> Server {
        self.try_start()
            .unwrap_or_else(|refusal| panic!("the server did not start: {refusal:#?}"))
    }

    /// Expects start-up to fail.
    pub fn refused(self) -> Refusal {
        self.try_start().err().expect("the server should not start")
    }

    pub fn try_start(mut self) -> Result<Server, Refusal> {
        if self.data_dir.as_os_str().is_empty() {
            let temporary = TempDir::new().unwrap();
            self.data_dir = temporary.path().join("data");
            self.temporary = Some(Arc::new(temporary));
        }
        let logs = Arc::default();
        let (process, scheme, addr) = self.spawn("127.0.0.1:0", &logs)?;
        Ok(Server {
            client: Client::new(format!("{scheme}://{addr}")),
            process,
            addr,
            logs,
            builder: self,
        })
    }

    fn spawn(&self, listen: &str, logs: &Logs) -> Result<(Process, String, SocketAddr), Refusal> {
        let mut command = firstseen();
        if let Some((program, args)) = self.wrapper.split_first() {
            let binary = command.get_program().to_owned();
            command = clean_command(program);
            command.args(args).arg(binary).process_group(0);
        }
        command.arg("serve").args(&self.args);
        let has = |flag: &str| self.args.iter().any(|arg| arg == flag);
        if !has("--store") && !has("--data-dir") {
            command.arg("--data-dir").arg(&self.data_dir);
        }
        command.env("FIRSTSEEN_LISTEN", listen);
        command.envs(self.env.iter().cloned());
        command.stdin(Stdio::null()).stderr(Stdio::piped());

        let start = logs.lock().len();
        let mut child = command.spawn().expect("the server's command should run");
        let (stderr, sink) = (BufReader::new(child.stderr.take().unwrap()), logs.clone());
        let reader = thread::spawn(move || {
            for line in stderr.split(b'\n').map_while(Result::ok) {
                *sink.lock() += &format!("{}\n", String::from_utf8_lossy(&line));
            }
        });
        let mut process = Process {
            child,
            reader: Some(reader),
            grouped: !self.wrapper.is_empty(),
        };
        let (scheme, addr) = wait_for("the server to listen or exit", || {
            if let Some(found) = listening(&logs.lock()[start..]) {
                return Some(Ok(found));
            }
            process.child.try_wait().unwrap()?;
            let code = process.wait().code();
            let stderr = logs.lock()[start..].to_owned();
            Some(Err(Refusal { code, stderr }))
        })?;
        Ok((process, scheme, addr))
    }
}

fn listening(logs: &str) -> Option<(String, SocketAddr)> {
    let (scheme, rest) = logs.split_once("listening on ")?.1.split_once("://")?;
    let addr = rest.split(['"', ' ', '\n']).next()?.parse().ok()?;
    Some((scheme.to_owned(), addr))
}

type Logs = Arc<Mutex<String>>;

struct Process {
    child: Child,
    reader: Option<JoinHandle<()>>,
    grouped: bool,
}

impl Process {
    fn signal(&mut self, signal: Signal) {
        // Once the child is reaped, its id may be another process's.
        if self.child.try_wait().unwrap().is_none() {
            let pid = Pid::from_child(&self.child);
            let _ = match self.grouped {
                true => kill_process_group(pid, signal),
                false => kill_process(pid, signal),
            };
        }
    }

    fn wait(&mut self) -> ExitStatus {
        let status = wait_for("the server to exit", || self.child.try_wait().unwrap());
        if let Some(reader) = self.reader.take() {
            reader.join().unwrap();
        }
        status
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        let _ = self.child.wait();
    }
}

/// A running server, killed on drop. It has all the methods of its [`Client`].
pub struct Server {
    process: Process,
    client: Client,
    addr: SocketAddr,
    logs: Logs,
    builder: Builder,
}

impl Server {
    pub fn builder() -> Builder {
        Builder::default()
    }

    pub fn start() -> Self {
        Self::builder().start()
    }

    pub fn addr(&self) -> SocketAddr {
        self.addr
    }

    pub fn pid(&self) -> u32 {
        self.process.child.id()
    }

    pub fn data_dir(&self) -> &Path {
        &self.builder.data_dir
    }

    /// A client for another thread. It outlives restarts.
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// Standard error so far, of every run.
    pub fn logs(&self) -> String {
        self.logs.lock().clone()
    }

    pub fn signal(&mut self, signal: Signal) {
        self.process.signal(signal);
    }

    pub fn wait(&mut self) -> ExitStatus {
        self.process.wait()
    }

    /// `kill -9`
    pub fn kill(&mut self) {
        self.signal(Signal::KILL);
        self.wait();
    }

    /// Sends SIGTERM and waits for the exit.
    pub fn terminate(&mut self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.wait()
    }

    /// Starts again on the same folder and port, after `kill -9` if it still runs.
    pub fn restart(&mut self) {
        self.try_restart()
            .unwrap_or_else(|refusal| panic!("the server did not restart: {refusal:#?}"));
    }

    pub fn try_restart(&mut self) -> Result<(), Refusal> {
        self.kill();
        // Another test's connection may hold the port for a moment.
        self.process = wait_for("the port to be free", || {
            match self.builder.spawn(&self.addr.to_string(), &self.logs) {
                Err(refusal) if refusal.stderr.contains("Address already in use") => None,
                spawned => Some(spawned.map(|(process, ..)| process)),
            }
        })?;
        Ok(())
    }
}

impl Deref for Server {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("--- the server's log ---\n{}", self.logs());
        }
    }
}
