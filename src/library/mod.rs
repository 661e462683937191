//! The API for Rust programs. One [`Set`] type works on a folder or on a server, through a backend.
//!
//! A call on a set gathers its keys in a `KeyList`, which `parts` sends to the `Backend` one request
//! at a time. `local` is the backend for a folder, and `crate::client` is the one for a server.

pub mod backend;
mod keys;
mod lease;
mod local;
mod parts;
pub mod set;
mod store;
mod unanswered;
mod work;
mod worker;

pub use keys::{Claimed, Counted, Key};
pub use lease::Lease;
pub use set::Set;
pub use store::Store;
pub use work::{AsWork, Failure, SetAside, Work};
pub use worker::{WorkOptions, Worked};
