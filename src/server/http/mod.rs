//! The HTTP API over the service.
//!
//! `gate` takes each request through its steps, `routes` has the one table of paths, and `handlers`
//! has one function for each. None of them calls an engine.

pub mod access;
pub mod app;
pub mod buffers;
mod call;
mod deliver;
pub mod gate;
mod handlers;
mod metrics;
mod openapi;
mod receive;
mod respond;
mod routes;
