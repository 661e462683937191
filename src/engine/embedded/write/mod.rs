//! The only way to change the store: a transaction, and the thread that commits transactions.

pub mod delta;
pub mod txn;
pub mod writer;
