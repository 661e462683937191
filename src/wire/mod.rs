//! The JSON of the HTTP API, shared by the server, its OpenAPI document and the client. Nothing
//! here does I/O.
//!
//! - `bodies`: the queries, bodies and answers that serde reads and writes as ordinary types.
//! - `parse`, `merged`: the bodies that carry keys, which the server reads straight into a batch.
//! - `key`: one key as a JSON value.
//! - `problem`: errors, and the HTTP status of each.
//! - `json`: the reading and writing that these share.

pub mod bodies;
pub mod json;
pub mod key;
pub mod merged;
pub mod parse;
pub mod problem;

pub use json::Text;

/// The header by which the server recognises a request's retries.
pub const IDEMPOTENCY_KEY: http::HeaderName = http::HeaderName::from_static("idempotency-key");
