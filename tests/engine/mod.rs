//! The embedded engine and its store.

mod cases;
mod contract;
mod long_operations;
mod model;
mod races;
mod store;
