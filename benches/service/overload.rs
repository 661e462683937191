//! The `overload` mode: does memory hold when clients send faster than the disk can take?

use serde_json::Value;

use crate::Result;
use crate::options::{Options, Overload};
use crate::plan::Plan;
use crate::protocol::Keys;
use crate::report::{mebibytes, print_figures, thousands};
use crate::server::Server;
use crate::session::{Phase, Session};
use crate::system::System;
use crate::urls::Urls;

pub fn run(options: &Options, overload: &Overload) -> Result<Value> {
    let urls = Urls::new(options.seed);
    let server = Server::start(System::Firstseen, options)?;
    let mut session = Session::new(server, Keys::Urls(&urls), options);
    let mut phase = Phase::claim("overload", Plan::sequence(0..overload.keys, overload.batch));
    phase.connections = overload.connections;
    let sample = session.measure(&phase)?;
    session.verify_count()?;
    print_figures(
        &format!(
            "{} connections, batches of {}",
            overload.connections, overload.batch
        ),
        [
            ("Keys, each new exactly once", sample.keys.to_string()),
            (
                "Thousand keys per second",
                thousands(sample.keys_per_second),
            ),
            (
                "Retries after a 503 or a closed connection",
                sample.retries.to_string(),
            ),
            (
                "p50 / p99 with retries",
                format!("{:.0} / {:.0} ms", sample.p50_ms, sample.p99_ms),
            ),
            ("Peak RSS", mebibytes(sample.peak_rss_bytes)),
        ],
    );
    Ok(serde_json::to_value(sample)?)
}
