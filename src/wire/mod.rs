//! The JSON of the HTTP API, for the server, its OpenAPI document and the client.

pub mod bodies;
pub mod json;
pub mod key;
pub mod merged;
pub mod parse;
pub mod problem;

pub use json::Text;

/// The header that makes a request's retries one request.
pub const IDEMPOTENCY_KEY: http::HeaderName = http::HeaderName::from_static("idempotency-key");
