//! Records each finished request in the metrics and the log.

use std::time::{Duration, Instant};

use axum::http::{HeaderMap, HeaderName, HeaderValue};
use axum::response::Response;
use parking_lot::Mutex;
use prometheus_client::metrics::histogram::Histogram;

use super::metrics::Metrics;
use super::routes::{Match, ROUTES};
use crate::wire::problem::Problem;

pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");

const MAX_REQUEST_ID_BYTES: usize = 64;

/// The label of a request for a path that is in no route.
const UNKNOWN: &str = "unknown";

/// The limit on logged errors, so that an overload or an attack cannot fill the disk. The metrics
/// still count every error.
const ERROR_LINES_PER_SECOND: u32 = 50;

pub struct Recorder {
    /// One histogram for each row of `ROUTES`, and a last one for unknown paths. A request thus
    /// needs no lookup by label.
    latency: Vec<Histogram>,
    recent_errors: Mutex<RecentErrors>,
}

/// The errors of the present second.
struct RecentErrors {
    since: Instant,
    count: u32,
}

impl Recorder {
    pub fn new(metrics: &Metrics) -> Self {
        let labels = ROUTES.iter().map(|route| route.label).chain([UNKNOWN]);
        Self {
            latency: labels.map(|label| metrics.latency(label)).collect(),
            recent_errors: Mutex::new(RecentErrors {
                since: Instant::now(),
                count: 0,
            }),
        }
    }

    pub fn record(
        &self,
        metrics: &Metrics,
        found: Option<Match>,
        id: &HeaderValue,
        response: &Response,
        took: Duration,
    ) {
        let (row, label) = match found {
            Some(found) => (found.row, found.route.label),
            None => (ROUTES.len(), UNKNOWN),
        };
        let status = response.status().as_u16();
        self.latency[row].observe(took.as_secs_f64());
        if status >= 400 {
            metrics.errors(label, status).inc();
        }

        macro_rules! log {
            ($level:ident, $($fields:tt)*) => {
                tracing::$level!(
                    request_id = id.to_str().unwrap_or_default(),
                    operation = label,
                    status,
                    micros = took.as_micros() as u64,
                    $($fields)*
                )
            };
        }
        match response.extensions().get::<Problem>() {
            None => log!(debug, "answered"),
            Some(_) if !self.may_log_error() => {}
            Some(problem) if status >= 500 => log!(warn, detail = problem.detail, "failed"),
            // The detail of a client's mistake is left out, as it may quote a key.
            Some(problem) => log!(info, code = ?problem.code, "refused"),
        }
    }

    /// Counts an error, and says whether to log it. At the debug level there is no limit.
    fn may_log_error(&self) -> bool {
        let mut errors = self.recent_errors.lock();
        if errors.since.elapsed() >= Duration::from_secs(1) {
            errors.since = Instant::now();
            errors.count = 0;
        }
        errors.count += 1;
        errors.count <= ERROR_LINES_PER_SECOND || tracing::enabled!(tracing::Level::DEBUG)
    }
}

/// The caller's own id if it is plain enough for a log, or else 16 random hexadecimal digits.
pub fn request_id(headers: &HeaderMap) -> HeaderValue {
    if let Some(id) = headers.get(REQUEST_ID)
        && is_plain(id.as_bytes())
    {
        return id.clone();
    }
    let bits = fastrand::u64(..);
    let digits: [u8; 16] =
        std::array::from_fn(|i| b"0123456789abcdef"[(bits >> (4 * i)) as usize % 16]);
    HeaderValue::from_bytes(&digits).expect("hexadecimal digits are a valid header")
}

fn is_plain(id: &[u8]) -> bool {
    let is_plain_byte = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_.".contains(byte);
    (1..=MAX_REQUEST_ID_BYTES).contains(&id.len()) && id.iter().all(is_plain_byte)
}
