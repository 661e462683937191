//! The status page. It is static: its script reads the API with the visitor's token.

use std::sync::Arc;

use axum::Router;
use axum::http::header;
use axum::routing::{MethodRouter, get};

use super::http::App;

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
    img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'";

pub fn routes() -> Router<Arc<App>> {
    Router::new()
        .route(
            "/",
            file("text/html; charset=utf-8", include_str!("index.html")),
        )
        .route(
            "/status.js",
            file("text/javascript; charset=utf-8", include_str!("status.js")),
        )
        .route(
            "/status.css",
            file("text/css; charset=utf-8", include_str!("status.css")),
        )
}

fn file(kind: &'static str, text: &'static str) -> MethodRouter<Arc<App>> {
    let headers = [
        (header::CONTENT_TYPE, kind),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-cache"),
    ];
    get((headers, text))
}
