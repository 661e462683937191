//! Work on a data folder that is not serving: repair, restore and the upgrade of an older format.

pub mod reconcile;
pub mod repair;
pub mod restore;
pub mod upgrade;
