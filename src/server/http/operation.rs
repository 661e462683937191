//! What a path asks for. Logs and metrics name the operation, never the path, which is users' text.

use crate::model::set::DEFAULT_SET;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    CheckAndAdd,
    Check,
    Add,
    Remove,
    Lookup,
    Ack,
    Reclaim,
    Leases,
    SetAside,
    Params,
    Rebuild,
    Export,
    Sets,
    Backup,
    Metrics,
    Health,
    Page,
    Unknown,
}

impl Operation {
    /// In the order of the variants.
    pub const NAMES: [&str; Self::Unknown as usize + 1] = [
        "check-and-add",
        "check",
        "add",
        "remove",
        "lookup",
        "ack",
        "reclaim",
        "leases",
        "set-aside",
        "params",
        "rebuild",
        "export",
        "sets",
        "backup",
        "metrics",
        "health",
        "page",
        "unknown",
    ];

    pub fn of(path: &str) -> Self {
        match split(path).1 {
            "/check-and-add" => Self::CheckAndAdd,
            "/check" => Self::Check,
            "/add" => Self::Add,
            "/remove" => Self::Remove,
            "/lookup" => Self::Lookup,
            "/ack" => Self::Ack,
            "/reclaim" => Self::Reclaim,
            "/set-aside" => Self::SetAside,
            "/params" => Self::Params,
            "/rebuild" => Self::Rebuild,
            "/export" => Self::Export,
            "" => Self::Sets,
            rest if rest.starts_with("/leases") => Self::Leases,
            _ => match path {
                "/sets" => Self::Sets,
                "/backup" => Self::Backup,
                "/metrics" => Self::Metrics,
                "/healthz" | "/readyz" => Self::Health,
                "/" | "/status.js" | "/status.css" | "/openapi.json" => Self::Page,
                _ => Self::Unknown,
            },
        }
    }

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }

    /// Whether it needs no token.
    pub fn is_open(self) -> bool {
        matches!(self, Self::Health | Self::Page)
    }

    /// Whether probes, scrapers or the status page need it, even when connections run out.
    pub fn is_monitoring(self) -> bool {
        self.is_open() || matches!(self, Self::Metrics | Self::Params | Self::Sets)
    }

    /// Elsewhere a query is refused, so that `?set=news` cannot quietly act on `default`.
    pub fn takes_query(self) -> bool {
        self.is_open()
            || matches!(
                self,
                Self::Check | Self::SetAside | Self::Metrics | Self::Unknown
            )
    }
}

/// The set that a path names, and the rest of the path.
pub fn split(path: &str) -> (&str, &str) {
    match path.strip_prefix("/sets/") {
        Some(named) => named.split_at(named.find('/').unwrap_or(named.len())),
        None => (DEFAULT_SET, path),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_operation_has_its_own_name() {
        for name in &Operation::NAMES[..=Operation::Metrics as usize] {
            assert_eq!(Operation::of(&format!("/{name}")).name(), *name);
        }
    }

    #[test]
    fn a_set_s_name_opens_nothing() {
        for path in [
            "/sets/healthz",
            "/sets/a/healthz",
            "/sets/a/",
            "/healthz/x",
            "//",
        ] {
            assert!(!Operation::of(path).is_open(), "{path}");
        }
    }
}
