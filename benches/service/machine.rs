//! What Linux tells about the machine, a process and a folder.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use walkdir::{DirEntry, WalkDir};

use crate::Result;

/// The unit of CPU time in /proc, which is the same on every Linux.
pub const TICK: Duration = Duration::from_millis(10);

/// One line on the hardware. Fails if `data` is not on a disk, where a sync would cost nothing.
pub fn describe(data: &Path) -> Result<String> {
    let data = data.to_string_lossy();
    let filesystem = output_of("findmnt", &["-nfo", "FSTYPE", "-T", &data])?;
    if matches!(filesystem.as_str(), "tmpfs" | "ramfs") {
        return Err(format!("{data} is in memory: give --data a folder on a disk").into());
    }
    Ok(format!(
        "{} cores of {}, {:.0} GiB of RAM, {filesystem}, Linux {}",
        std::thread::available_parallelism()?,
        field("/proc/cpuinfo", "model name").unwrap_or_else(|_| std::env::consts::ARCH.into()),
        size_field("/proc/meminfo", "MemTotal")? as f64 / f64::from(1 << 30),
        output_of("uname", &["-r"])?,
    ))
}

pub fn output_of(program: &str, arguments: &[&str]) -> Result<String> {
    let output = Command::new(program)
        .args(arguments)
        .output()
        .map_err(|error| format!("cannot run {program}: {error}"))?;
    if !output.status.success() {
        let complaint = String::from_utf8_lossy(&output.stderr);
        return Err(format!("{program} failed: {complaint}").into());
    }
    Ok(String::from_utf8(output.stdout)?.trim().to_owned())
}

/// The value on the line `name: value`.
pub fn value_in<'a>(text: &'a str, name: &str) -> Result<&'a str> {
    let mut pairs = text.lines().filter_map(|line| line.split_once(':'));
    let pair = pairs.find(|(key, _)| key.trim() == name);
    Ok(pair.ok_or_else(|| format!("no field {name}"))?.1.trim())
}

fn field(path: &str, name: &str) -> Result<String> {
    Ok(value_in(&std::fs::read_to_string(path)?, name)?.to_owned())
}

fn size_field(path: &str, name: &str) -> Result<u64> {
    Ok(field(path, name)?.trim_end_matches(" kB").parse::<u64>()? * 1024)
}

pub fn peak_rss(pid: u32) -> Result<u64> {
    size_field(&format!("/proc/{pid}/status"), "VmHWM")
}

pub fn private_bytes(pid: u32) -> Result<u64> {
    size_field(&format!("/proc/{pid}/status"), "RssAnon")
}

/// The CPU time of the calling thread.
pub fn own_cpu() -> Result<Duration> {
    Ok(clock_gettime(ClockId::ThreadCPUTime).try_into()?)
}

pub struct Activity {
    /// Of the process and of the children that it has waited for.
    pub cpu: Duration,
    /// Redis rewrites its log in a child.
    pub has_child: bool,
}

pub fn activity(pid: u32) -> Result<Activity> {
    // Places after the program's name, in proc_pid_stat(5).
    const PARENT: usize = 1;
    const TIMES: std::ops::Range<usize> = 11..15;
    let stat = |folder: &Path| -> Option<Vec<u32>> {
        let text = std::fs::read_to_string(folder.join("stat")).ok()?;
        let fields = text.rsplit_once(')')?.1.split_whitespace();
        Some(fields.map(|field| field.parse().unwrap_or(0)).collect())
    };
    let own = stat(Path::new(&format!("/proc/{pid}"))).ok_or("the server is gone")?;
    let mut all = std::fs::read_dir("/proc")?.filter_map(|entry| stat(&entry.ok()?.path()));
    Ok(Activity {
        cpu: TICK * own[TIMES].iter().sum(),
        has_child: all.any(|other| other[PARENT] == pid),
    })
}

/// Skips files that vanish meanwhile, as a running store's do.
pub fn files_under(folder: &Path) -> impl Iterator<Item = DirEntry> + use<> {
    WalkDir::new(folder)
        .into_iter()
        .flatten()
        .filter(|entry| entry.file_type().is_file())
}

/// Bytes allocated on the disk, so a sparse file counts for what it holds.
pub fn allocated(files: impl Iterator<Item = DirEntry>) -> u64 {
    files
        .filter_map(|file| file.metadata().ok())
        .map(|file| file.blocks() * 512)
        .sum()
}

pub fn free_disk(folder: &Path) -> Result<u64> {
    let disk = rustix::fs::statvfs(folder)?;
    Ok(disk.f_bavail * disk.f_frsize)
}
