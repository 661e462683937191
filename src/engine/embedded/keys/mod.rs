//! The operations on sets and on their keys: claim, remove, list, and create or delete a set.

pub mod catalog;
pub mod claim;
pub mod listing;
pub mod removal;
