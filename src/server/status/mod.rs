//! The status page: its static files, and the `overview` that it polls. The files need no token,
//! because the script reads every figure from the API with the visitor's token.

mod overview;

use axum::http::header;
use axum::response::{IntoResponse, Response};

pub use overview::overview;

const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
    img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'";

pub fn file(path: &str) -> Response {
    let (content_type, text) = match path {
        "/status.js" => ("text/javascript; charset=utf-8", include_str!("status.js")),
        "/status.css" => ("text/css; charset=utf-8", include_str!("status.css")),
        _ => ("text/html; charset=utf-8", include_str!("index.html")),
    };
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-cache"),
    ];
    (headers, text).into_response()
}
