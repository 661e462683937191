//! The status page in headless Chromium, and the metrics and alert rules under promtool.

#[path = "../support/mod.rs"]
pub mod support;

mod browser;
mod prometheus;
mod status_page;
