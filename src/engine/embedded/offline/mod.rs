//! Work on a data folder that is not serving: repair, restore and the upgrade of an older format.

mod audit;
mod files;
mod reconcile;
pub mod repair;
pub mod restore;
pub mod upgrade;
