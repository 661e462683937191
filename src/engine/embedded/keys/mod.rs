//! The operations on sets and on their keys: claim, check, remove, list, and create or delete a
//! set.

pub mod catalog;
pub mod check;
pub mod claim;
pub mod listing;
pub mod removal;
