//! The tests that need only Rust and a C compiler. They are one program, since each program
//! compiles `support` and links the whole crate again.

pub mod contract;
pub mod support;

pub mod bench;
mod cli;
mod engine;
mod faults;
mod filters;
mod library;
mod server;
