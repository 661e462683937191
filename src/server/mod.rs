//! The server: connections, HTTP and the status page.

mod head_timer;
mod http;
mod listener;
mod socket;
mod status;
mod tls;

pub use http::access::{Access, Credentials};
pub use http::app::ServerOptions;
pub use http::gate::Gate;
pub use listener::{Listener, connections_that_fit};
pub use tls::Tls;
