//! How a running engine changes its sets: a transaction, and the thread that commits transactions.

pub mod delta;
pub mod room;
pub mod txn;
pub mod writer;
