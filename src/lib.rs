//! Exact, durable deduplication for crawlers. Claim URLs, or any keys, and learn which are new.
//!
//! ```
//! use firstseen::{Claimed, KeyKind, SetChange, Store};
//!
//! # #[tokio::main]
//! # async fn main() -> firstseen::Result<()> {
//! # let dir = tempfile::tempdir().unwrap();
//! # let folder = dir.path();
//! let store = Store::open(folder).await?;
//! let as_urls = SetChange { keys: Some(KeyKind::Url), ..SetChange::default() };
//! let pages = store.put_set("pages", as_urls).await?;
//!
//! let links = ["https://shop.example/a", "https://shop.example/a#reviews"];
//! let claimed = pages.claim(links).await?;
//! assert_eq!(claimed, [Claimed::New, Claimed::Duplicate]);
//!
//! for (link, claimed) in links.iter().zip(claimed) {
//!     if claimed.is_new() {
//!         println!("fetch {link}");
//!     }
//! }
//! store.close().await
//! # }
//! ```
//!
//! One call owns each key until the key expires, changes or is removed. Only that call, or its
//! retry, hears "new": across tasks, processes and crashes.
//!
//! - A [`Store`] keeps sets in a folder, inside your process. A `Client` reaches the sets of a
//!   server, which many processes share.
//! - Both give a [`Set`], which claims, checks and removes keys.
//! - [`Set::work`] runs a worker that loses no key to a failure or a crash. It is built on
//!   [`Set::queue`] and a [`Lease`].
//!
//! Calls need a Tokio runtime, with its timer and, for a `Client`, its I/O enabled.
//!
//! | Feature | Adds |
//! |---|---|
//! | none | `Store` |
//! | `client` | `Client` |
//! | `cli` (default) | `client`, and the `firstseen` program with its server and Redis engine |

// Each module imports only from those before it.
mod error;
mod util;

mod model;

mod filter;
mod lsm;

mod engine;

mod backup;

mod service;

#[cfg(feature = "client")]
mod wire;

mod library;

#[cfg(feature = "client")]
mod client;

#[cfg(feature = "cli")]
mod server;

#[cfg(feature = "cli")]
mod cli;

#[cfg(feature = "client")]
pub use client::{Client, ClientBuilder};
/// A set's leases and its unfinished keys, in [`Params`].
pub use engine::LeaseStats;
pub use engine::{EngineOptions, Params, Traffic};
pub use error::{Error, Result};
pub use filter::FilterStats;
pub use library::{
    AsWork, Claimed, Counted, Failure, Key, Lease, Set, SetAside, Store, Work, WorkOptions, Worked,
};
/// What makes two keys of a set equal.
pub use model::KeyKind;
pub use model::Rejected;
/// The kind of filter in front of a set. It affects speed and memory, and never an answer.
pub use model::sizing::FilterKind;
pub use model::{HostCount, KeyState, SetChange};
pub use util::{Count, Rate, Size, Span};

#[cfg(all(doctest, feature = "client"))]
#[doc = include_str!("../docs/rust.md")]
mod manual {}

/// For this package's own program, tests, benchmarks and fuzz targets. It may change at any time.
#[doc(hidden)]
pub mod internals {
    macro_rules! expose {
        ($($module:ident),*) => {$(pub mod $module { pub use crate::$module::*; })*};
    }
    expose!(util, model, filter, lsm, engine, backup, service);
    #[cfg(feature = "client")]
    expose!(wire);
    #[cfg(feature = "cli")]
    expose!(server, cli);
}
