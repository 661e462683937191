//! How much memory this process may use.

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

/// The machine's memory, or the lowest limit of the process's cgroup and its ancestors. It is 1 GiB
/// if neither can be read.
pub fn memory_limit() -> u64 {
    let Ok(mut system) = System::new() else {
        return 1 << 30;
    };
    system.refresh_memory();
    let own = sysinfo::get_current_pid().ok().and_then(|pid| {
        let nothing = ProcessRefreshKind::nothing().without_tasks();
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, nothing);
        system.process(pid)?.cgroup_limits()
    });
    // A container may hide the path of its cgroup, and then shows it as the root.
    let cgroups = own.into_iter().chain(system.cgroup_limits());
    let limits = cgroups.map(|limits| limits.total_memory);
    let known = limits.chain([system.total_memory()]).filter(|&n| n > 0);
    known.min().unwrap_or(1 << 30)
}
