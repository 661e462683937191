//! How much memory this process may use.

use std::fs;
use std::path::Path;

use sysinfo::System;

/// The memory to keep to when nobody says and no limit can be read.
const GUESS: u64 = 1 << 30;

/// Version 1 of cgroups shows "no limit" as a number above this.
const NO_LIMIT: u64 = 1 << 60;

/// The memory that was asked for, unless the machine, the process's cgroup or an ancestor of that
/// cgroup has less.
pub fn memory_within(asked: Option<u64>) -> u64 {
    let machine = machine_memory();
    let own_cgroups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let cgroup = cgroup_limit(Path::new("/sys/fs/cgroup"), &own_cgroups);
    let limits = [asked, machine, cgroup];
    limits.into_iter().flatten().min().unwrap_or(GUESS)
}

fn machine_memory() -> Option<u64> {
    let mut system = System::new().ok()?;
    system.refresh_memory();
    match system.total_memory() {
        0 => None,
        bytes => Some(bytes),
    }
}

/// The limit under version 2 of cgroups, or else under version 1. `own_cgroups` is the text of
/// `/proc/self/cgroup`.
fn cgroup_limit(mount: &Path, own_cgroups: &str) -> Option<u64> {
    // Version 2 has one hierarchy, whose line names no controller.
    let group = cgroup_path(own_cgroups, "");
    if let Some(limit) = lowest_limit(mount, group, "memory.max") {
        return Some(limit);
    }
    let group = cgroup_path(own_cgroups, "memory");
    lowest_limit(&mount.join("memory"), group, "memory.limit_in_bytes")
}

/// The process's cgroup under a controller, relative to the root. Each line of `own_cgroups` has
/// the form `id:controllers:/path`.
fn cgroup_path<'a>(own_cgroups: &'a str, controller: &str) -> &'a Path {
    for line in own_cgroups.lines() {
        if let Some((_id, rest)) = line.split_once(':')
            && let Some((controllers, path)) = rest.split_once(":/")
            && controllers.split(',').any(|name| name == controller)
        {
            return Path::new(path);
        }
    }
    Path::new("")
}

/// The lowest limit in the `file` of a cgroup and of its ancestors. A container may hide the path
/// of its cgroup, and then shows that cgroup as the root, so a missing file is skipped.
fn lowest_limit(root: &Path, group: &Path, file: &str) -> Option<u64> {
    let limit_of = |group: &Path| {
        let text = fs::read_to_string(root.join(group).join(file)).ok()?;
        text.trim().parse().ok().filter(|&bytes| bytes < NO_LIMIT)
    };
    group.ancestors().filter_map(limit_of).min()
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
