//! An exact, durable dedup service: a filter in front of an exact store.

mod error;
mod util;

mod model;

mod filter;
mod lsm;

mod engine;

mod backup;

mod wire;

mod server;

mod cli;

pub use error::{Error, Result};

/// For this package's own binary, tests, benchmarks and fuzz targets. It may change at any time.
#[doc(hidden)]
pub mod internals {
    macro_rules! expose {
        ($($module:ident),*) => {$(pub mod $module { pub use crate::$module::*; })*};
    }
    expose!(util, model, filter, lsm, engine, backup, server, cli);
}
