//! Reads a store as the records of a backup, and fills an empty store from them.

pub mod dump;
pub mod restore;
