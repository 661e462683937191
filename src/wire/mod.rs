//! The JSON of the HTTP API.

pub mod key;
