//! The state that all requests share.

use std::time::Duration;

use bytes::Bytes;

use super::access::Access;
use super::metrics::Metrics;
use crate::service::Service;

/// The limits on connections and bodies; docs/configuration.md describes each.
pub struct ServerOptions {
    pub max_connections: u64,
    pub max_body_bytes: u64,
    pub idle_timeout: Duration,
    pub header_timeout: Duration,
    pub body_timeout: Duration,
    pub write_timeout: Duration,
    pub shutdown_timeout: Duration,
}

pub struct App {
    pub service: Service,
    pub options: ServerOptions,
    pub access: Access,
    pub metrics: Metrics,
    /// The OpenAPI document, rendered once at the start.
    pub openapi: Bytes,
}
