//! The HTTP API over the service.
//!
//! `gate` takes each request through its steps:
//!
//! 1. `routes` finds its row in the one table of paths.
//! 2. `access` checks its token, origin and host.
//! 3. `receive` reads its body.
//! 4. One of the `handlers` gets it as a `call`, asks the service, and builds a response with
//!    `respond`. No handler calls an engine.
//! 5. `deliver` sends the answer if it is long.
//! 6. `record` counts it in `metrics`, and logs it.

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
mod record;
mod respond;
mod routes;
