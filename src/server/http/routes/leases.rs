//! Leases, and the keys that are unfinished under them.

use std::num::NonZeroU64;
use std::time::Duration;

use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::{IntoParams, ToSchema};

use crate::Error;
use crate::engine::MAX_WORK_BYTES;
use crate::model::key::{KeyKind, RetryId};
use crate::model::{LeaseId, UnfinishedKey};
use crate::server::http::batch::Batch;
use crate::server::http::budget::Permit;
use crate::server::http::call::Call;
use crate::server::http::json::{self, Key};
use crate::server::http::parse::Shape;
use crate::server::http::problem::{Answer, Problem};
use crate::util::units::Span;

const DEFAULT_TTL: Duration = Duration::from_secs(30);
const DEFAULT_LIMIT: u64 = 100;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewLease {
    /// How long the lease lasts from each renewal; 30 seconds if absent.
    #[schema(value_type = Option<String>, example = "30s")]
    ttl: Option<Span>,
}

#[derive(Serialize, ToSchema)]
pub struct Opened {
    lease: String,
}

/// Open a lease
///
/// Each worker holds one, and renews it.
#[utoipa::path(
    post, path = "/leases", tag = "leases", request_body = NewLease,
    responses((status = 200, description = "The lease's id", body = Opened))
)]
pub async fn open_lease(call: Call) -> Answer<Json<Opened>> {
    let set = call.set().await?;
    let ttl = call.settings::<NewLease>()?.ttl;
    let lease = set.open_lease(ttl.map_or(DEFAULT_TTL, |ttl| ttl.0)).await?;
    let lease = lease.to_string();
    Ok(Json(Opened { lease }))
}

#[derive(Serialize, ToSchema)]
pub struct Renewed {
    lease: String,
    #[schema(value_type = String, example = "30s")]
    ttl: Span,
}

/// Give a lease its whole time again
///
/// The answer is 404 once it has lapsed.
#[utoipa::path(
    post, path = "/leases/{id}/renew", tag = "leases", params(("id" = String, Path)),
    responses((status = 200, description = "The lease and its time", body = Renewed))
)]
pub async fn renew_lease(call: Call) -> Answer<Json<Renewed>> {
    let set = call.set().await?;
    call.no_fields("a lease keeps the `ttl` that it was opened with")?;
    let gone = |error| match error {
        Error::LeaseLapsed => Problem::from(error).with_status(StatusCode::NOT_FOUND),
        _ => error.into(),
    };
    let lease: LeaseId = call.lease_in_path().parse().map_err(gone)?;
    let ttl = Span(set.renew_lease(lease).await.map_err(gone)?);
    let lease = lease.to_string();
    Ok(Json(Renewed { lease, ttl }))
}

/// Give up a lease's unfinished keys now
#[utoipa::path(
    delete, path = "/leases/{id}", tag = "leases", params(("id" = String, Path)),
    responses((status = 204, description = "The lease has lapsed, now or before"))
)]
pub async fn release_lease(call: Call) -> Answer<StatusCode> {
    let set = call.set().await?;
    call.no_fields("it gives up all of the lease's unfinished keys")?;
    if let Ok(lease) = call.lease_in_path().parse() {
        set.release_lease(lease).await?;
    }
    Ok(StatusCode::NO_CONTENT)
}

/// Finish keys, whoever holds them
#[utoipa::path(
    post, path = "/ack", tag = "leases",
    request_body(content = ref("#/components/schemas/Keys"), content_type = "application/json"),
    responses((status = 200, description = "How many keys were unfinished",
        body = ref("#/components/schemas/Acked"), content_type = "application/json"))
)]
pub async fn ack(mut call: Call) -> Answer {
    let batch = Batch::read(&mut call, Shape::Keys).await?;
    let acked = batch.set.ack(batch.keys.clone()).await?;
    Ok(batch.count("acked", acked))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Reclaim {
    /// The lease that takes the keys over.
    lease: String,
    /// The most keys to take; 100 if absent.
    #[schema(value_type = Option<u64>, format = "uint64", minimum = 1)]
    limit: Option<NonZeroU64>,
}

#[derive(Serialize, ToSchema)]
struct WorkList<'a> {
    /// Spelled as first sent.
    #[schema(value_type = Vec<Value>)]
    keys: Vec<Key<'a>>,
    /// `null` for a key that has none.
    #[schema(value_type = Vec<Value>)]
    payloads: Vec<Option<&'a RawValue>>,
    /// Only in the list of keys that were set aside.
    #[serde(skip_serializing_if = "Option::is_none")]
    attempts: Option<Vec<u32>>,
}

/// Take over unfinished keys of lapsed leases
///
/// Each key goes to exactly one caller.
#[utoipa::path(
    post, path = "/reclaim", tag = "leases", params(super::RetryHeader), request_body = Reclaim,
    responses((status = 200, description = "The keys that this lease now holds", body = WorkList))
)]
pub async fn reclaim(call: Call) -> Answer {
    let set = call.set().await?;
    let request: Reclaim = call.settings()?;
    let lease: LeaseId = request.lease.parse()?;
    let asked = request.limit.map_or(DEFAULT_LIMIT, NonZeroU64::get);
    let retry_id = call.idempotency_key()?.map(|header| {
        let (lease, limit) = (lease.0.get().to_le_bytes(), asked.to_le_bytes());
        RetryId::of([header, b"reclaim", &lease, &limit])
    });
    let (limit, permit) = room_for_work(&call, asked).await?;
    let work = set.reclaim(lease, limit, retry_id).await?;
    Ok(list(set.rules().kind, &work, None, permit))
}

#[derive(Default, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct SetAsideQuery {
    /// The most keys to list; 100 if absent.
    #[param(value_type = Option<u64>, format = "uint64", minimum = 1, nullable = false)]
    limit: Option<NonZeroU64>,
}

/// List the keys that had all their attempts
///
/// Needs the admin token. `/ack` finishes such a key, and `/remove` lets it be claimed afresh.
#[utoipa::path(
    get, path = "/set-aside", tag = "leases", params(SetAsideQuery),
    responses((status = 200, description = "The keys that were set aside", body = WorkList))
)]
pub async fn set_aside(call: Call) -> Answer {
    call.require_admin("listing the keys that were set aside")?;
    let set = call.set().await?;
    let asked = call.query::<SetAsideQuery>()?.limit;
    let (limit, permit) =
        room_for_work(&call, asked.map_or(DEFAULT_LIMIT, NonZeroU64::get)).await?;
    let work = set.set_aside(limit).await?;
    let attempts = work.iter().map(|work| work.attempts).collect();
    Ok(list(set.rules().kind, &work, Some(attempts), permit))
}

/// Caps a list at what one request may acknowledge, and reserves room for it.
async fn room_for_work(call: &Call, asked: u64) -> Answer<(usize, Permit)> {
    let settings = &call.app.settings;
    let limit = asked.min(settings.max_keys.0) as usize;
    let each = (settings.max_key_bytes.0 + settings.max_payload_bytes.0) as usize;
    let bytes = limit.saturating_mul(each).min(MAX_WORK_BYTES);
    Ok((limit, call.app.budget.reserve(bytes).await?))
}

fn list(
    kind: KeyKind,
    work: &[UnfinishedKey],
    attempts: Option<Vec<u32>>,
    permit: Permit,
) -> Response {
    let list = WorkList {
        keys: work.iter().map(|work| Key(kind, &work.key)).collect(),
        payloads: work
            .iter()
            .map(|work| json::payload(&work.payload))
            .collect(),
        attempts,
    };
    let mut out = Vec::new();
    json::write(&mut out, &list);
    json::respond(out, permit)
}
