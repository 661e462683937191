//! The embedded engine and its store.

mod cases;
mod contract;
mod model;
mod races;
mod store;
