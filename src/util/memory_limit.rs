//! How much memory this process may use.

use std::fs;
use std::path::Path;

use sysinfo::System;

/// The memory to keep to when nobody says and no limit can be read.
const GUESS: u64 = 1 << 30;

/// Version 1 of cgroups shows "no limit" as a number above this.
const NO_LIMIT: u64 = 1 << 60;

/// What was asked for, unless the machine, the process's cgroup or an ancestor of that has less.
pub fn memory_within(asked: Option<u64>) -> u64 {
    let machine = System::new().ok().map(|mut system| {
        system.refresh_memory();
        system.total_memory()
    });
    let own = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let cgroup = cgroup_limit(Path::new("/sys/fs/cgroup"), &own);
    let known = [asked, machine.filter(|&bytes| bytes > 0), cgroup];
    known.into_iter().flatten().min().unwrap_or(GUESS)
}

/// `own` is the text of `/proc/self/cgroup`.
fn cgroup_limit(mount: &Path, own: &str) -> Option<u64> {
    let lowest = |controller: &str, folder: &str, file: &str| {
        let path = own.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
            let mut controllers = controllers.split(',');
            controllers.any(|name| name == controller).then_some(path)
        });
        // A container may hide the path of its cgroup, and then shows it as the root.
        let limits = Path::new(path.unwrap_or_default())
            .ancestors()
            .filter_map(|group| {
                let text = fs::read_to_string(mount.join(folder).join(group).join(file)).ok()?;
                text.trim().parse().ok().filter(|&bytes| bytes < NO_LIMIT)
            });
        limits.min()
    };
    lowest("", "", "memory.max").or_else(|| lowest("memory", "memory", "memory.limit_in_bytes"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_of_a_cgroup_and_its_ancestors_counts() {
        let mount = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("a/memory.max", "500\n"),
            ("a/b/memory.max", "max\n"),
            ("a/c/memory.max", "300\n"),
            ("memory/memory.limit_in_bytes", "9223372036854771712\n"),
            ("memory/old/memory.limit_in_bytes", "700\n"),
        ] {
            let file = mount.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, text).unwrap();
        }
        let limit = |own| cgroup_limit(mount.path(), own);
        assert_eq!(limit("0::/a/b/leaf\n"), Some(500));
        assert_eq!(limit("0::/a/c\n"), Some(300));
        assert_eq!(limit("4:cpu,memory:/old/leaf\n0::/\n"), Some(700));
        assert_eq!(limit("4:memory:/other\n0::/\n"), None);
        fs::write(mount.path().join("memory.max"), "200").unwrap();
        assert_eq!((limit("0::/hidden"), limit("")), (Some(200), Some(200)));
    }
}
