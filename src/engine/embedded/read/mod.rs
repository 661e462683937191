//! Reads of a set's rows from one snapshot. They run on any thread, beside the writer.

pub mod reader;
pub mod screen;
