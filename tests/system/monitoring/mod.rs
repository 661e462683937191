//! The status page in headless Chromium, and the metrics and alert rules under promtool.

mod browser;
mod prometheus;
mod status_page;
