//! The server: connections, HTTP and the status page.

pub mod http;
mod listener;
mod socket;
mod status;
pub mod tls;

pub use listener::{Listener, connections_that_fit};
