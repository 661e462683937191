//! The embedded engine and its store, in process.

#[path = "../support/mod.rs"]
pub mod support;

mod cases;
mod races;
mod store;
