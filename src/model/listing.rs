//! The values in an operator's requests to list and count a set's keys, and in their answers.

use serde::{Deserialize, Serialize};

use super::Holder;

/// A state of keys whose work is not done.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "client", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
pub enum KeyState {
    /// Held by a lease, waiting for a retry or reclaimable.
    Unfinished,
    /// Failed for good.
    SetAside,
}

impl KeyState {
    pub(crate) fn of(holder: Holder) -> Self {
        match holder {
            Holder::SetAside => Self::SetAside,
            _ => Self::Unfinished,
        }
    }
}

/// A host, and the number of a set's keys that are URLs on it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "client", derive(utoipa::ToSchema))]
pub struct HostCount {
    /// Without a scheme or a port.
    pub host: String,
    /// Its live keys.
    pub count: u64,
}
