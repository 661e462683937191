//! The embedded engine and its store.

mod bounds;
mod cases;
mod contract;
mod long_operations;
mod model;
mod races;
pub mod store;
