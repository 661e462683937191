//! An exact, durable dedup service: a filter in front of an exact store.
//!
//! One request owns each key until it expires or is removed, and only that request, or its retry,
//! hears "new". Each module imports only from the groups above it.

pub mod clock;
pub mod error;
mod memory;
mod threads;
pub mod units;

pub mod key;
pub mod sizing;

pub mod filter;
pub mod store;

pub mod set;

pub mod engine;

pub mod backup;
pub mod input;

pub mod config;

pub mod http;

pub mod cli;

pub use error::{Error, Result};
