//! The fields that each kind of body may have.

/// Which fields a body may have beside its keys.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    Keys,
    Claim,
    Removal,
    Ack,
    Failure,
    Requeue,
}

impl Shape {
    /// Its fields, how many of the first ones say what to act on, and what those are called.
    pub(super) fn fields(self) -> (&'static [&'static str], usize, &'static str) {
        macro_rules! keys_and {
            ($($field:literal),*) => { &["keys", "key", "urls", "url", $($field),*] };
        }
        let keys = "`keys` or `key`";
        match self {
            Self::Keys => (keys_and![], 4, keys),
            Self::Claim => (
                keys_and!["ttl", "lease", "queue", "payloads", "versions", "version"],
                4,
                keys,
            ),
            Self::Removal => (keys_and!["prefix"], 5, "`keys`, `key` or `prefix`"),
            Self::Ack => (keys_and!["versions", "version"], 4, keys),
            Self::Failure => (
                keys_and![
                    "lease",
                    "reason",
                    "retry_after",
                    "retry",
                    "versions",
                    "version"
                ],
                4,
                keys,
            ),
            Self::Requeue => (
                keys_and!["reasons", "all"],
                6,
                "`keys`, `key`, `reasons` or `all`",
            ),
        }
    }
}
