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

    pub fn server(&self) -> Builder {
        server_on(&self.data)
            .env("LD_PRELOAD", &*LIBRARY)
            .env("SHIM_HOME", self.home.path())
            .env("SHIM_DATA", &self.data)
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
