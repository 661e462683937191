//! The write-ahead log, which makes a commit durable, and how it is read back.

pub mod mark;
pub mod replay;
pub mod wal;
