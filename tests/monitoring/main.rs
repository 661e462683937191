//! The status page in headless Chromium, and the metrics and alert rules under promtool.

#[path = "../support/server.rs"]
pub mod server;

mod browser;
mod prometheus;
mod status_page;
