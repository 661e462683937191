//! The server: connections, HTTP and the status page.

mod http;
mod listener;
mod socket;
mod status;
pub mod tls;

pub use http::access::{Access, Credentials};
pub use http::app::ServerOptions;
pub use http::gate::Gate;
pub use listener::{Listener, connections_that_fit};
