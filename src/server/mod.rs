//! The server. It calls the service, never an engine.
//!
//! The files here handle connections: `listener` accepts them and runs a task for each, over
//! `socket`, `tls` and `head_timer`, and `silence` lists those that have not begun a request.
//! `http` answers their requests, and `status` is the status page.

mod head_timer;
mod http;
mod listener;
mod silence;
mod socket;
mod status;
mod tls;

pub use http::access::{Access, Credentials};
pub use http::app::ServerOptions;
pub use http::gate::Gate;
pub use listener::{Listener, connections_that_fit};
pub use tls::Tls;
