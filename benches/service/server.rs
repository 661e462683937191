//! Starts, watches and stops the systems under test, each on loopback with a folder of its own.

use std::fs::File;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::TempDir;

use crate::options::Options;
use crate::system::System;
use crate::{Result, machine};

const START_LIMIT: Duration = Duration::from_secs(120);
const SETTLE_LIMIT: Duration = Duration::from_secs(900);
/// A server that uses at most one tick of CPU in this time is idle.
const QUIET: Duration = Duration::from_millis(200);

/// Asking for a system's version also shows that its program is there, before any time is spent.
pub fn version(system: System, options: &Options) -> Result<String> {
    machine::output_of(&options.program(system).to_string_lossy(), &["--version"])
}

/// A running server. Dropping it kills the process and deletes its data.
pub struct Server {
    pub system: System,
    pub address: SocketAddr,
    /// The nodes of the shared store, if this is a firstseen server that uses one.
    pub store: Vec<Server>,
    command: Command,
    child: Child,
    folder: TempDir,
    agent: ureq::Agent,
}

impl Server {
    pub fn start(system: System, options: &Options) -> Result<Self> {
        Self::start_with(system, &[], options)
    }

    pub fn start_with(system: System, settings: &[&str], options: &Options) -> Result<Self> {
        Self::launch(system, settings, Vec::new(), options)
    }

    /// Starts firstseen on a shared store. Several nodes are a cluster.
    pub fn start_on_store(store: Vec<Self>, options: &Options) -> Result<Self> {
        Self::launch(System::Firstseen, &[], store, options)
    }

    fn launch(
        system: System,
        settings: &[&str],
        store: Vec<Self>,
        options: &Options,
    ) -> Result<Self> {
        let folder = tempfile::Builder::new()
            .prefix("server-")
            .tempdir_in(&options.data)?;
        let data = folder.path().join("data");
        std::fs::create_dir(&data)?;
        let address = free_address()?;

        let mut command = Command::new(options.program(system));
        if let Some(cgroup) = &options.cgroup {
            // It must be inside before it starts, as it reads its limit then.
            command = Command::new("sh");
            command.args(["-c", r#"echo $$ > "$0/cgroup.procs" && exec "$@""#]);
            command.args([cgroup, &options.program(system)]);
        }
        command.args(system.settings()).args(settings);
        command.stdin(Stdio::null());
        if system.is_firstseen() {
            match &store[..] {
                [] => command.arg("--data-dir").arg(data),
                [lone] => command.arg("--store").arg(lone.redis_url()),
                [seed, ..] => command.arg(format!("--store=redis+cluster://{}", seed.address)),
            };
            command.args(&options.serve_arg);
        } else {
            let port = address.port().to_string();
            command
                .args(["--bind", "127.0.0.1", "--port", &port, "--dir"])
                .arg(data);
        }
        let child = spawn(&mut command, &folder)?;
        let settings = ureq::Agent::config_builder()
            .proxy(None)
            .http_status_as_error(false);
        let mut server = Self {
            system,
            address,
            store,
            command,
            child,
            folder,
            agent: settings.build().new_agent(),
        };
        server.await_ready()?;
        Ok(server)
    }

    /// SIGKILL.
    pub fn kill(&mut self) -> Result<()> {
        self.child.kill()?;
        self.child.wait()?;
        Ok(())
    }

    /// Starts a killed server on the data that it left.
    pub fn restart(&mut self) -> Result<()> {
        self.child = spawn(&mut self.command, &self.folder)?;
        self.await_ready()
    }

    fn await_ready(&mut self) -> Result<()> {
        let began = Instant::now();
        while self.probe().is_err() {
            if self.child.try_wait()?.is_some() || began.elapsed() > START_LIMIT {
                return Err(self.blame("did not start").into());
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    }

    fn probe(&mut self) -> Result<()> {
        if !self.system.is_firstseen() {
            return self.redis(&["PING"]).map(drop);
        }
        let log = self.log();
        let (_, rest) = log
            .split_once("listening on http://")
            .ok_or("not listening yet")?;
        let (address, _) = rest
            .split_once(|next: char| !matches!(next, '0'..='9' | '.' | ':'))
            .ok_or("the line is not whole yet")?;
        self.address = address.parse()?;
        Ok(())
    }

    fn log(&self) -> String {
        std::fs::read_to_string(self.folder.path().join("log")).unwrap_or_default()
    }

    /// A message about this server that ends with its last words.
    pub fn blame(&self, fault: &str) -> String {
        let log = self.log();
        let lines: Vec<&str> = log.lines().collect();
        let last = lines[lines.len().saturating_sub(10)..].join("\n");
        format!("{}: {fault}\nIts log ends:\n{last}", self.system.label())
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn data(&self) -> PathBuf {
        self.folder.path().join("data")
    }

    pub fn disk_bytes(&self) -> u64 {
        machine::allocated(machine::files_under(&self.data()))
    }

    /// With that of its store, if it has one.
    pub fn activity(&self) -> Result<machine::Activity> {
        let mut activity = machine::activity(self.pid())?;
        for store in &self.store {
            let store = store.activity()?;
            activity.cpu += store.cpu;
            activity.has_child |= store.has_child;
        }
        Ok(activity)
    }

    /// Waits until flushes, compactions and log rewrites are over.
    pub fn settle(&self) -> Result<()> {
        let began = Instant::now();
        while began.elapsed() < SETTLE_LIMIT {
            let before = self.activity()?;
            std::thread::sleep(QUIET);
            let after = self.activity()?;
            if !before.has_child && !after.has_child && after.cpu - before.cpu <= machine::TICK {
                return Ok(());
            }
        }
        Err(self
            .blame(&format!("still busy after {SETTLE_LIMIT:?} without load"))
            .into())
    }

    /// One request to firstseen.
    pub fn http(&self, method: &str, path: &str, body: &str) -> Result<Value> {
        let url = format!("http://{}{path}", self.address);
        let request = ureq::http::Request::builder()
            .method(method)
            .uri(url)
            .header("idempotency-key", fastrand::u128(..).to_string())
            .body(body)?;
        let mut reply = self.agent.run(request)?;
        let text = reply.body_mut().read_to_string()?;
        if !reply.status().is_success() {
            return Err(format!("{method} {path}: {text}").into());
        }
        if text.is_empty() {
            return Ok(Value::Null);
        }
        Ok(serde_json::from_str(&text)?)
    }

    /// An untimed command to a peer.
    pub fn redis(&self, words: &[&str]) -> Result<String> {
        Ok(redis::Cmd::new().arg(words).query(&mut self.connect()?)?)
    }

    pub fn connect(&self) -> Result<redis::Connection> {
        Ok(redis::Client::open(self.redis_url())?.get_connection()?)
    }

    fn redis_url(&self) -> String {
        format!("redis://{}", self.address)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Err(error) = self.kill() {
            eprintln!("cannot stop process {}: {error}", self.pid());
        }
    }
}

pub fn free_address() -> Result<SocketAddr> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?)
}

fn spawn(command: &mut Command, folder: &TempDir) -> Result<Child> {
    let log = File::create(folder.path().join("log"))?;
    let child = command.stdout(log.try_clone()?).stderr(log).spawn();
    Ok(
        child
            .map_err(|error| format!("cannot run {}: {error}", command.get_program().display()))?,
    )
}
