//! Claiming, checking and removing keys.

use serde::Deserialize;

use crate::engine::Claim;
use crate::model::LeaseId;
use crate::model::key::RetryId;
use crate::server::http::batch::Batch;
use crate::server::http::call::Call;
use crate::server::http::parse::Shape;
use crate::server::http::problem::Answer;
use crate::util::clock::millis;

/// Claim each key
///
/// Only the request that owns a key, or its retry, hears `true`. A key that is repeated in one
/// batch is new at its first position only.
#[utoipa::path(
    post, path = "/check-and-add", tag = "keys", params(super::RetryHeader),
    request_body(content = ref("#/components/schemas/Claim"), content_type = "application/json"),
    responses((status = 200, description = "Whether each key is new",
        body = ref("#/components/schemas/New"), content_type = "application/json"))
)]
pub async fn check_and_add(mut call: Call) -> Answer {
    let mut batch = Batch::read(&mut call, Shape::Claim).await?;
    let claim = terms(&call, "check-and-add", &mut batch)?;
    let new = batch.set.claim(batch.keys.clone(), claim).await?;
    Ok(batch.flags("new", |index, first| first && new[index]))
}

/// Claim each key, and count the new ones
#[utoipa::path(
    post, path = "/add", tag = "keys", params(super::RetryHeader),
    request_body(content = ref("#/components/schemas/Claim"), content_type = "application/json"),
    responses((status = 200, description = "How many keys were new",
        body = ref("#/components/schemas/Added"), content_type = "application/json"))
)]
pub async fn add(mut call: Call) -> Answer {
    let mut batch = Batch::read(&mut call, Shape::Claim).await?;
    let claim = terms(&call, "add", &mut batch)?;
    let new = batch.set.claim(batch.keys.clone(), claim).await?;
    Ok(batch.count("added", new.iter().filter(|&&new| new).count() as u64))
}

fn terms(call: &Call, operation: &str, batch: &mut Batch) -> Answer<Claim> {
    let fields = &mut batch.fields;
    let lease: Option<LeaseId> = fields.lease.as_deref().map(str::parse).transpose()?;
    let ttl = fields.ttl.map(|span| span.0);
    let sent = fields.payloads.take().unwrap_or_default();

    let retry_id = call.idempotency_key()?.map(|header| {
        let digest = batch.keys.digest().to_le_bytes();
        let lease = lease.map_or(0, |id| id.0.get()).to_le_bytes();
        let ttl = ttl.map_or(0, millis).to_le_bytes();
        let payloads = sent
            .iter()
            .map(|json| json.as_deref().unwrap_or("null").as_bytes());
        let parts = [header, operation.as_bytes(), &digest, &lease, &ttl];
        RetryId::of(parts.into_iter().chain(payloads))
    });

    // A repeated key keeps the payload of its first position.
    let firsts = (sent.into_iter().zip(batch.keys.places()))
        .filter_map(|(payload, place)| matches!(place, Some((_, true))).then_some(payload));
    Ok(Claim {
        retry_id,
        ttl,
        lease,
        payloads: firsts.collect(),
    })
}

#[derive(Default, Deserialize, utoipa::IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct CheckQuery {
    /// `false` asks the filter alone, whose `false` is certain and whose `true` is not.
    #[param(nullable = false)]
    confirm: Option<bool>,
}

/// Ask whether each key is stored
///
/// Exact, and changes nothing.
#[utoipa::path(
    post, path = "/check", tag = "keys", params(CheckQuery),
    request_body(content = ref("#/components/schemas/Keys"), content_type = "application/json"),
    responses((status = 200, description = "`present`, or `maybe` from the filter alone",
        body = ref("#/components/schemas/Checked"), content_type = "application/json"))
)]
pub async fn check(mut call: Call) -> Answer {
    let query: CheckQuery = call.query()?;
    let batch = Batch::read(&mut call, Shape::Keys).await?;
    let (field, found) = match query.confirm {
        Some(false) => ("maybe", batch.set.maybe(batch.keys.clone()).await?),
        _ => ("present", batch.set.check(batch.keys.clone()).await?),
    };
    Ok(batch.flags(field, |index, _| found[index]))
}

/// Forget keys
///
/// Removing by `prefix` needs the admin token.
#[utoipa::path(
    post, path = "/remove", tag = "keys",
    request_body(content = ref("#/components/schemas/Removal"), content_type = "application/json"),
    responses((status = 200, description = "How many keys were removed",
        body = ref("#/components/schemas/Removed"), content_type = "application/json"))
)]
pub async fn remove(mut call: Call) -> Answer {
    let batch = Batch::read(&mut call, Shape::Removal).await?;
    let removed = match &batch.fields.prefix {
        Some(prefix) => {
            call.require_admin("removing by prefix")?;
            let prefix = batch.set.rules().prefix(prefix)?;
            batch.set.remove_prefix(prefix).await?
        }
        None => batch.set.remove(batch.keys.clone()).await?,
    };
    Ok(batch.count("removed", removed))
}
