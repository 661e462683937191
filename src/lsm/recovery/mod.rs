//! Work on a folder that no store has open: reading, opening, upgrading and repairing it.

pub mod foreign_files;
pub mod format_1;
mod listing;
pub mod open;
pub mod repair;
pub mod scanned_folder;
mod upgrade;
