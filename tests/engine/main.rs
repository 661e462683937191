//! The embedded engine and its store, in process, against plain models.

mod cases;
mod fake_store;
mod model;
mod oracle;
mod races;
mod rig;
mod store;
