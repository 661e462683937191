//! One function for each route: it reads the request, calls the service and writes the answer.

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::TryStreamExt;

use super::call::Call;
use super::respond;
use crate::Error;
use crate::engine::Put;
use crate::model::{Ending, KeyKind, LeaseId, check_name};
use crate::server::status;
use crate::util::Span;
use crate::wire::bodies::{
    CheckQuery, CountQuery, ExportQuery, Health, Hosts, HostsQuery, KeyCount, NewLease, Opened,
    Rebuilding, ReclaimBody, ReleaseQuery, Renewed, SetAsideList, SetAsideQuery, Sets, WorkList,
    field,
};
use crate::wire::json::PutSetBody;
use crate::wire::key::JsonKey;
use crate::wire::parse::Shape;
use crate::wire::problem::Problem;
use crate::wire::{json, merged};

pub type Reply = Result<Response, Problem>;

pub async fn check_and_add(mut call: Call<'_>) -> Reply {
    let set = call.set().await?;
    let keys = call.keys(Shape::Claim);
    let new = set.claim(keys, call.idempotency_key()?).await?;
    Ok(respond::verdicts(new))
}

pub async fn check_and_add_merged(call: Call<'_>) -> Reply {
    let set = call.set().await?;
    let (answers, permit) = set.claim_merged(merged::split(&call.body)?).await?;
    Ok(respond::merged(&answers, permit))
}

pub async fn add(mut call: Call<'_>) -> Reply {
    let set = call.set().await?;
    let keys = call.keys(Shape::Claim);
    let added = set.add(keys, call.idempotency_key()?).await?;
    Ok(respond::count(field::ADDED, added))
}

pub async fn check(mut call: Call<'_>) -> Reply {
    let CheckQuery { confirm } = call.query()?;
    let set = call.set().await?;
    let keys = call.keys(Shape::Keys);
    if confirm == Some(false) {
        Ok(respond::per_key(field::MAYBE, set.maybe(keys).await?))
    } else {
        Ok(respond::per_key(field::PRESENT, set.check(keys).await?))
    }
}

pub async fn lookup(mut call: Call<'_>) -> Reply {
    let set = call.set().await?;
    let keys = call.keys(Shape::Keys);
    Ok(respond::per_key(field::ENTRIES, set.lookup(keys).await?))
}

pub async fn remove(mut call: Call<'_>) -> Reply {
    let set = call.set().await?;
    let keys = call.keys(Shape::Removal);
    Ok(respond::count(field::REMOVED, set.remove(keys).await?))
}

pub async fn ack(mut call: Call<'_>) -> Reply {
    let set = call.set().await?;
    let keys = call.keys(Shape::Ack);
    Ok(respond::count(field::ACKED, set.ack(keys).await?))
}

pub async fn fail(mut call: Call<'_>) -> Reply {
    let set = call.set().await?;
    let keys = call.keys(Shape::Failure);
    Ok(respond::count(field::FAILED, set.fail(keys).await?))
}

pub async fn requeue(mut call: Call<'_>) -> Reply {
    let set = call.set().await?;
    let keys = call.keys(Shape::Requeue);
    Ok(respond::count(field::REQUEUED, set.requeue(keys).await?))
}

pub async fn open_lease(call: Call<'_>) -> Reply {
    let set = call.set().await?;
    let NewLease { ttl } = json::settings(&call.body)?;
    let lease = set.open_lease(ttl.map(|Span(ttl)| ttl)).await?.to_string();
    Ok(Json(Opened { lease }).into_response())
}

pub async fn renew_lease(call: Call<'_>) -> Reply {
    let set = call.set().await?;
    call.no_fields("a lease keeps the `ttl` that it was opened with")?;
    // The lease is the resource in this path, so a lapsed one is a 404 and not the usual 409.
    let gone = |error| match error {
        Error::LeaseLapsed => Problem::from(error).with_status(StatusCode::NOT_FOUND),
        _ => error.into(),
    };
    let lease: LeaseId = call.path.lease.parse().map_err(gone)?;
    let ttl = Span(set.renew_lease(lease).await.map_err(gone)?);
    let lease = lease.to_string();
    Ok(Json(Renewed { lease, ttl }).into_response())
}

pub async fn release_lease(call: Call<'_>) -> Reply {
    let set = call.set().await?;
    call.no_fields("it gives up all of the lease's unfinished keys")?;
    let ending = match call.query()? {
        ReleaseQuery { lapse: Some(true) } => Ending::Lapsed,
        _ => Ending::Released,
    };
    // An id that cannot be parsed names no lease, which is as good as one that has ended.
    if let Ok(lease) = call.path.lease.parse() {
        set.end_lease(lease, ending).await?;
    }
    Ok(StatusCode::NO_CONTENT.into_response())
}

pub async fn reclaim(call: Call<'_>) -> Reply {
    let set = call.set().await?;
    let ReclaimBody { lease, limit } = json::settings(&call.body)?;
    let (work, permit) = set
        .reclaim(lease.parse()?, limit, call.idempotency_key()?)
        .await?;
    let list = WorkList::new(set.key_kind(), &work);
    Ok(respond::json(&list, permit))
}

pub async fn set_aside(call: Call<'_>) -> Reply {
    let set = call.set().await?;
    let SetAsideQuery { limit, cursor } = call.query()?;
    let from = cursor.map(|cursor| cursor.0).unwrap_or_default();
    let (page, permit) = set.set_aside(from, limit).await?;
    let list = SetAsideList::new(set.key_kind(), &page);
    Ok(respond::json(&list, permit))
}

pub async fn count(call: Call<'_>) -> Reply {
    call.no_fields("`prefix` goes in the query")?;
    let CountQuery { prefix } = call.query()?;
    let count = call.set().await?.count(prefix.as_deref()).await?;
    Ok(Json(KeyCount { count }).into_response())
}

pub async fn hosts(call: Call<'_>) -> Reply {
    call.no_fields("`limit` goes in the query")?;
    let HostsQuery { limit } = call.query()?;
    let (hosts, permit) = call.set().await?.hosts(limit).await?;
    Ok(respond::json(&Hosts { hosts }, permit))
}

pub async fn export(call: Call<'_>) -> Reply {
    call.no_fields("`prefix` and `state` go in the query")?;
    let ExportQuery { prefix, state } = call.query()?;
    let set = call.set().await?;
    call.check_can_stream()?;
    let kind = set.key_kind();
    let chunks = set.export(prefix.as_deref(), state).await?;
    let lines = chunks.map_ok(move |keys| json_lines(kind, &keys));
    Ok(respond::stream("application/x-ndjson", lines))
}

fn json_lines(kind: KeyKind, keys: &[Vec<u8>]) -> Bytes {
    let line_bytes = |key: &Vec<u8>| key.len() + "\"\"\n".len();
    let mut out = Vec::with_capacity(keys.iter().map(line_bytes).sum());
    for key in keys {
        json::write(&mut out, &JsonKey(kind, key.into()));
        out.push(b'\n');
    }
    out.into()
}

pub async fn backup(call: Call<'_>) -> Reply {
    call.no_fields("it streams every set")?;
    call.check_can_stream()?;
    let backup = call.app.service.backup(call.role).await?;
    Ok(respond::stream("application/octet-stream", backup))
}

pub async fn params(call: Call<'_>) -> Reply {
    Ok(Json(call.set().await?.params().await?).into_response())
}

pub async fn rebuild(call: Call<'_>) -> Reply {
    call.no_fields("to change the filter, PUT the set's settings")?;
    call.set().await?.rebuild().await?;
    Ok((StatusCode::ACCEPTED, Json(Rebuilding { rebuilding: true })).into_response())
}

pub async fn list_sets(call: Call<'_>) -> Reply {
    let permit = call.app.service.admit_listing().await?;
    let sets = call.app.service.sets(call.role).await?;
    Ok(respond::json(&Sets { sets }, permit))
}

pub async fn get_set(call: Call<'_>) -> Reply {
    Ok(Json(call.set().await?.info()).into_response())
}

pub async fn put_set(call: Call<'_>) -> Reply {
    check_name(call.path.set)?;
    let service = &call.app.service;
    let PutSetBody {
        mut change,
        is_sent_back,
    } = json::put_set_body(&call.body, call.path.set)?;
    // An answer also shows the sizes that were derived from the others. Sending it back must not
    // turn those into fixed settings, so keep only what differs from the set.
    if is_sent_back && let Ok(set) = call.set().await {
        change = change.beyond(&set.info());
    }

    let (put, info) = service.put_set(call.role, call.path.set, change).await?;
    let status = match put {
        Put::Created => StatusCode::CREATED,
        _ => StatusCode::OK,
    };
    Ok((status, Json(info)).into_response())
}

pub async fn delete_set(call: Call<'_>) -> Reply {
    call.no_fields("it deletes the whole set; to forget some keys, POST them to its /remove")?;
    let service = &call.app.service;
    service.delete_set(call.role, call.path.set).await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}

pub async fn healthz(_: Call<'_>) -> Reply {
    Ok(Json(Health { status: "ok" }).into_response())
}

pub async fn readyz(call: Call<'_>) -> Reply {
    call.app.service.ready().await?;
    Ok(Json(Health { status: "ready" }).into_response())
}

pub async fn metrics(call: Call<'_>) -> Reply {
    let app = call.app;
    let permit = app.service.admit_listing().await?;
    let text = app.metrics.scrape(&app.service, call.role).await?;
    let content_type = "text/plain; version=0.0.4; charset=utf-8";
    Ok(respond::whole(content_type, text.into(), permit))
}

pub async fn openapi(call: Call<'_>) -> Reply {
    let document = call.app.openapi.clone();
    Ok(([(header::CONTENT_TYPE, "application/json")], document).into_response())
}

pub async fn overview(call: Call<'_>) -> Reply {
    let service = &call.app.service;
    let permit = service.admit_listing().await?;
    let overview = status::overview(service, call.role, call.query()?).await?;
    Ok(respond::json(&overview, permit))
}

pub async fn status_page(call: Call<'_>) -> Reply {
    Ok(status::file(call.head.uri.path()))
}
