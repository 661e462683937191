//! A disk and a wall clock that misbehave on request: the controls of `shim.c`.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use tempfile::{NamedTempFile, TempDir};

use super::Builder;
use super::script::server_on;

static LIBRARY: LazyLock<PathBuf> = LazyLock::new(|| {
    // Built aside and moved into place, as another run may have the library loaded.
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let built = NamedTempFile::new_in(folder).unwrap().into_temp_path();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/support/shim.c");
    let status = Command::new("cc")
        .args(["-shared", "-fPIC", "-pthread", source, "-ldl", "-o"])
        .arg(&built)
        .status();
    assert!(status.expect("cc should be on PATH").success());
    let library = folder.join("shim.so");
    built.persist(&library).unwrap();
    library
});

#[derive(Debug, Clone, Copy)]
pub enum SyncFault {
    Stall,
    Fail,
}

impl SyncFault {
    fn order(self) -> &'static str {
        match self {
            Self::Stall => "stall",
            Self::Fail => "fail",
        }
    }
}

pub struct Shim {
    home: TempDir,
    data: PathBuf,
}

impl Shim {
    pub fn create() -> Self {
        let home = TempDir::new().unwrap();
        for folder in ["data", "synced", "pinned"] {
            fs::create_dir(home.path().join(folder)).unwrap();
        }
        let data = home.path().join("data").canonicalize().unwrap();
        Self { home, data }
    }

    /// With a copy of a folder's files, which count as synced.
    pub fn holding(folder: &Path) -> Self {
        let shim = Self::create();
        let mut copy = Command::new("cp");
        assert!(
            copy.arg("-r")
                .arg(folder.join("."))
                .arg(&shim.data)
                .status()
                .unwrap()
                .success()
        );
        let files = fs::read_dir(&shim.data)
            .unwrap()
            .map(|entry| entry.unwrap().path());
        let mut sync = Command::new("sync");
        assert!(
            sync.envs(shim.variables())
                .args(files)
                .arg(&shim.data)
                .status()
                .unwrap()
                .success()
        );
        shim
    }

    pub fn data(&self) -> &Path {
        &self.data
    }

    pub fn server(&self) -> Builder {
        (self.variables()).fold(server_on(&self.data), |server, (name, value)| {
            server.env(name, value)
        })
    }

    /// The binary, for a command other than `serve`.
    pub fn command(&self) -> Command {
        let mut command = super::firstseen();
        command.envs(self.variables());
        command
    }

    fn variables(&self) -> impl Iterator<Item = (&'static str, PathBuf)> {
        (self.clock_variables().into_iter()).chain([("SHIM_DATA", self.data.clone())])
    }

    /// The variables that put another program under this shim's clock.
    pub fn clock_variables(&self) -> [(&'static str, PathBuf); 2] {
        [
            ("LD_PRELOAD", LIBRARY.clone()),
            ("SHIM_HOME", self.home.path().into()),
        ]
    }

    pub fn begin(&self, fault: SyncFault) {
        fs::write(self.path(fault.order()), "").unwrap();
    }

    pub fn end(&self, fault: SyncFault) {
        fs::remove_file(self.path(fault.order())).unwrap();
    }

    pub fn fail_reads_of(&self, file: Option<&Path>) {
        let link = self.path("unreadable");
        file.map_or_else(|| fs::remove_file(&link), |file| symlink(file, &link))
            .unwrap();
    }

    pub fn shift_clock(&self, seconds: i64) {
        self.set("clock", seconds);
    }

    /// Servers started from now on die at their `change`th change to the disk; 0 means never.
    pub fn crash_at(&self, change: i64) {
        self.set("crash", change);
    }

    /// What a power cut would leave of a dead server's folder: only the bytes and the folder
    /// entries that were synced.
    pub fn after_power_cut(&self) -> TempDir {
        let left = TempDir::new().unwrap();
        let inode = self.data.metadata().unwrap().ino().to_string();
        self.rebuild(&inode, left.path());
        left
    }

    fn rebuild(&self, inode: &str, folder: &Path) {
        let synced = |inode| fs::read(self.path("synced").join(inode)).unwrap_or_default();
        for entry in String::from_utf8(synced(inode)).unwrap().lines() {
            let (inode, name) = entry[2..].split_once(' ').unwrap();
            let path = folder.join(name);
            if entry.starts_with('d') {
                fs::create_dir(&path).unwrap();
                self.rebuild(inode, &path);
            } else {
                fs::write(path, synced(inode)).unwrap();
            }
        }
    }

    fn set(&self, name: &str, number: i64) {
        symlink(number.to_string(), self.path("next")).unwrap();
        fs::rename(self.path("next"), self.path(name)).unwrap();
    }

    fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }
}
