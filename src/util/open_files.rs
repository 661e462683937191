//! The limit on the files and sockets that the process may have open.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// What is asked for where the system states no maximum.
const WITHOUT_MAXIMUM: u64 = 24_576;

/// Raises the limit as far as allowed. If the system refuses, the present one stands.
pub fn raise_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = maximum.or(Some(WITHOUT_MAXIMUM.max(limit())));
    let _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
}

pub fn limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// How many tables may keep their file open. The others open it for each read.
pub fn for_tables() -> u64 {
    limit() / 4
}
