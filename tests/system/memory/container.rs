//! A container with a memory limit and no swap. Its image is empty, and it borrows this machine's
//! libraries and loopback.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Once;

use serde_json::Value;
use tempfile::TempDir;

use crate::support::{Builder, Client, Reply, Server, wait_for};

const IMAGE: &str = "firstseen-ci/empty";

/// Removed on drop, with whatever still runs in it.
pub struct Container {
    name: String,
    mebibytes: usize,
    /// On a real disk, since a tmpfs would count against the limit.
    dir: TempDir,
}

impl Container {
    pub fn of(mebibytes: usize) -> Self {
        static IMPORT: Once = Once::new();
        IMPORT.call_once(import_empty_image);
        Self {
            name: format!("firstseen-test-{:x}", fastrand::u64(..)),
            mebibytes,
            dir: TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap(),
        }
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// The command to which the binary and its arguments are added.
    pub fn docker_run(&self, options: &[&str]) -> Vec<String> {
        let (name, limit) = (&self.name, self.mebibytes);
        let fixed = format!(
            "docker run --rm --log-driver none --name {name} --network host --memory {limit}m \
             --memory-swap {limit}m --env FIRSTSEEN_LISTEN"
        );
        let mut words = Vec::from_iter(fixed.split(' ').map(String::from));
        let shared = ["/usr", "/lib", "/lib64", env!("CARGO_BIN_EXE_firstseen")];
        let shared = shared.into_iter().filter(|path| Path::new(path).exists());
        words.extend(shared.map(|path| format!("--volume={path}:{path}:ro")));
        let dir = self.dir().display();
        words.extend([
            format!("--volume={dir}:{dir}"),
            format!("--env=TMPDIR={dir}"),
        ]);
        words.extend(options.iter().chain([&IMAGE]).map(|word| word.to_string()));
        words
    }

    pub fn server(&self) -> Builder {
        let data = self.dir().join("data");
        Server::builder()
            .data_dir(data)
            .wrapper(self.docker_run(&[]))
    }

    /// Kills the server in it, and starts another on the same folder.
    pub fn crash(&self, server: &mut Server) {
        assert!(docker(&["kill", &self.name]), "the server had died");
        server.wait();
        server.restart();
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        docker(&["rm", "--force", &self.name]);
    }
}

fn docker(args: &[&str]) -> bool {
    let output = Command::new("docker").args(args).output();
    output.expect("these tests need Docker").status.success()
}

fn import_empty_image() {
    if docker(&["image", "inspect", IMAGE]) {
        return;
    }
    let mut import = Command::new("docker");
    let import = import.args(["import", "-", IMAGE]).stdin(Stdio::piped());
    let mut import = import.stdout(Stdio::null()).spawn().unwrap();
    let empty_tar = [0; 1024];
    import.stdin.take().unwrap().write_all(&empty_tar).unwrap();
    assert!(import.wait().unwrap().success());
}

/// Posts until the server has room. Whatever it refuses, it must name the limit.
pub fn post(client: &Client, path: &str, body: &Value) -> Reply {
    let body = body.to_string();
    wait_for("room", || {
        let reply = client.send("POST", path, body.as_bytes());
        if matches!(reply.status, 413 | 503) {
            let text = reply.text();
            assert!(
                text.contains("`memory`") || text.contains("`max_"),
                "{text}"
            );
        }
        (reply.status != 503).then_some(reply)
    })
}
