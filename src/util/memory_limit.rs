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
    if let Some(limit) = lowest_limit(mount, group, limit_in_version_2) {
        return Some(limit);
    }
    let group = cgroup_path(own_cgroups, "memory");
    lowest_limit(&mount.join("memory"), group, limit_in_version_1)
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

/// The lowest limit of a cgroup and of its ancestors. A container may hide the path of its cgroup,
/// and then shows that cgroup as the root, so a missing folder is skipped.
fn lowest_limit(root: &Path, group: &Path, limit_in: fn(&Path) -> Option<u64>) -> Option<u64> {
    let folders = group.ancestors().map(|group| root.join(group));
    folders.filter_map(|folder| limit_in(&folder)).min()
}

/// Past `memory.max` the process is killed, and past `memory.high` it is slowed to a crawl.
fn limit_in_version_2(folder: &Path) -> Option<u64> {
    let max = parse_limit(&read(folder, "memory.max"));
    let high = parse_limit(&read(folder, "memory.high"));
    [max, high].into_iter().flatten().min()
}

/// `memory.stat` also covers the ancestors that a container cannot see.
fn limit_in_version_1(folder: &Path) -> Option<u64> {
    let own = parse_limit(&read(folder, "memory.limit_in_bytes"));
    let inherited = read(folder, "memory.stat")
        .lines()
        .find_map(|line| line.strip_prefix("hierarchical_memory_limit "))
        .and_then(parse_limit);
    [own, inherited].into_iter().flatten().min()
}

/// A file that cannot be read counts as empty, and so sets no limit.
fn read(folder: &Path, file: &str) -> String {
    fs::read_to_string(folder.join(file)).unwrap_or_default()
}

fn parse_limit(text: &str) -> Option<u64> {
    match text.trim().parse() {
        Ok(bytes) if bytes < NO_LIMIT => Some(bytes),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mount_with(files: &[(&str, &str)]) -> tempfile::TempDir {
        let mount = tempfile::tempdir().unwrap();
        for (file, text) in files {
            let file = mount.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, text).unwrap();
        }
        mount
    }

    #[test]
    fn the_lowest_limit_of_a_cgroup_and_its_ancestors_counts() {
        let mount = mount_with(&[
            ("a/memory.max", "500\n"),
            ("a/b/memory.max", "max\n"),
            ("a/c/memory.max", "300\n"),
            ("memory/memory.limit_in_bytes", "9223372036854771712\n"),
            ("memory/old/memory.limit_in_bytes", "700\n"),
        ]);
        let limit = |own| cgroup_limit(mount.path(), own);
        assert_eq!(limit("0::/a/b/leaf\n"), Some(500));
        assert_eq!(limit("0::/a/c\n"), Some(300));
        assert_eq!(limit("4:cpu,memory:/old/leaf\n0::/\n"), Some(700));
        assert_eq!(limit("4:memory:/other\n0::/\n"), None);
        fs::write(mount.path().join("memory.max"), "200").unwrap();
        assert_eq!((limit("0::/hidden"), limit("")), (Some(200), Some(200)));
    }

    #[test]
    fn memory_high_counts_where_it_is_the_lower_limit() {
        let mount = mount_with(&[
            ("a/memory.max", "max\n"),
            ("a/memory.high", "500\n"),
            ("a/b/memory.max", "600\n"),
            ("a/b/memory.high", "max\n"),
            ("a/c/memory.max", "300\n"),
            ("a/c/memory.high", "400\n"),
        ]);
        let limit = |own| cgroup_limit(mount.path(), own);
        assert_eq!(limit("0::/a\n"), Some(500));
        assert_eq!(limit("0::/a/b\n"), Some(500));
        assert_eq!(limit("0::/a/c\n"), Some(300));
    }

    #[test]
    fn the_limit_of_a_hidden_parent_counts_in_version_1() {
        let unlimited = "9223372036854771712";
        for (inherited, expected) in [("700", Some(700)), (unlimited, None)] {
            let stat = format!(
                "cache 1\nhierarchical_memory_limit {inherited}\nhierarchical_memsw_limit 900\n"
            );
            let mount = mount_with(&[
                ("memory/memory.limit_in_bytes", unlimited),
                ("memory/memory.stat", &stat),
            ]);
            assert_eq!(cgroup_limit(mount.path(), "4:memory:/pod/app\n"), expected);
        }
    }
}
