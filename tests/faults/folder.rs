//! A data folder held in memory, to be compared, or altered and written out again.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::support::script::{History, server_on};
use crate::support::{Server, firstseen};

#[derive(Debug, Clone, Copy)]
pub enum Stop {
    Clean,
    Kill,
}

impl Stop {
    pub fn apply(self, server: &mut Server) {
        match self {
            Self::Clean => assert!(server.terminate().success()),
            Self::Kill => server.kill(),
        }
    }
}

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Folder {
    pub files: BTreeMap<PathBuf, Vec<u8>>,
    folders: Vec<PathBuf>,
}

impl Folder {
    /// What a server leaves after the whole script.
    pub fn left_by(stop: Stop) -> Self {
        let data = TempDir::new().unwrap();
        let mut server = server_on(data.path()).start();
        let mut history = History::default();
        history.run(&server).unwrap();
        history.verify(&server);
        stop.apply(&mut server);
        let folder = Self::read(data.path());
        assert!(folder.named("table").next().is_some());
        folder
    }

    pub fn named(&self, extension: &str) -> impl Iterator<Item = &PathBuf> {
        (self.files.keys()).filter(move |name| name.extension() == Some(extension.as_ref()))
    }

    pub fn read(root: &Path) -> Self {
        let (mut folder, mut unread) = (Self::default(), vec![root.to_owned()]);
        while let Some(path) = unread.pop() {
            let name = path.strip_prefix(root).unwrap().to_owned();
            if path.is_dir() {
                unread.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
                folder.folders.push(name);
            } else {
                folder.files.insert(name, fs::read(path).unwrap());
            }
        }
        folder.folders.sort();
        folder
    }

    pub fn write(&self) -> TempDir {
        let root = TempDir::new().unwrap();
        for name in &self.folders {
            fs::create_dir_all(root.path().join(name)).unwrap();
        }
        for (name, bytes) in &self.files {
            fs::write(root.path().join(name), bytes).unwrap();
        }
        root
    }
}

/// The length without the zeros that a file may be padded with.
pub fn used(bytes: &[u8]) -> usize {
    let last = bytes.iter().rposition(|byte| *byte != 0);
    last.map_or(0, |last| last + 1)
}

/// The exit code of `verify` or `repair` on a folder, and all that it printed.
pub fn run(command: &str, data: &Path) -> (i32, String) {
    let output = firstseen()
        .args([command, "--data-dir"])
        .arg(data)
        .output()
        .unwrap();
    let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.code().expect(&said), said)
}
