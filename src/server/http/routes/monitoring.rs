//! Probes and metrics. None of them takes from the budget, so they answer under overload.

use axum::Json;
use axum::http::header;
use axum::response::IntoResponse;
use serde::Serialize;

use crate::server::http::call::Call;
use crate::server::http::problem::Answer;

#[derive(Serialize, utoipa::ToSchema)]
pub struct Health {
    status: &'static str,
}

/// Ask whether the process is alive
#[utoipa::path(
    get, path = "/healthz", tag = "operations",
    responses((status = 200, description = "It is", body = Health))
)]
pub async fn healthz() -> Json<Health> {
    Json(Health { status: "ok" })
}

/// Ask whether claims can be served
///
/// The answer is 503, with the cause, while the store cannot commit.
#[utoipa::path(
    get, path = "/readyz", tag = "operations",
    responses((status = 200, description = "They can", body = Health))
)]
pub async fn readyz(call: Call) -> Answer<Json<Health>> {
    call.app.ready().await?;
    Ok(Json(Health { status: "ready" }))
}

/// Read the Prometheus metrics
#[utoipa::path(
    get, path = "/metrics", tag = "operations",
    responses((status = 200, description = "The metrics", body = String, content_type = "text/plain"))
)]
pub async fn metrics(call: Call) -> impl IntoResponse {
    let kind = [(
        header::CONTENT_TYPE,
        "text/plain; version=0.0.4; charset=utf-8",
    )];
    (kind, crate::server::http::metrics::scrape(&call.app).await)
}
