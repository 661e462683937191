//! Creating, listing, changing and deleting sets, and each set's filter.

use axum::Json;
use axum::http::StatusCode;
use serde::Serialize;
use utoipa::ToSchema;

use crate::engine::{Params, Put};
use crate::filter::FilterKind;
use crate::model::key::KeyKind;
use crate::model::set::{SetChange, SetSettings, check_name};
use crate::model::sizing::Sizing;
use crate::server::http::call::{Call, needs_admin};
use crate::server::http::problem::Answer;
use crate::util::units::Span;

/// A set's settings. The sizes are those that its filter starts from; `/params` has today's.
#[derive(PartialEq, Serialize, ToSchema)]
pub struct Set {
    name: String,
    keys: KeyKind,
    filter: FilterKind,
    capacity: Option<u64>,
    fpr: Option<f64>,
    /// The cap on the filter, in bytes.
    memory: Option<u64>,
    #[schema(value_type = Option<String>)]
    ttl: Option<Span>,
    keep_fragment: bool,
    sort_query: bool,
    drop_params: Vec<String>,
}

impl From<SetSettings> for Set {
    /// Leaves out the hash seed, which is a secret.
    fn from(set: SetSettings) -> Self {
        let sizing = Sizing::of(set.filter).ok();
        // A bitmap's rate of 0 is not a value that a `PUT` takes.
        let target_fpr = sizing
            .map(|sizing| sizing.target_fpr)
            .filter(|&fpr| fpr > 0.0);
        Self {
            name: set.name,
            keys: set.rules.kind,
            filter: set.filter.kind,
            capacity: set
                .filter
                .capacity
                .or(sizing.map(|sizing| sizing.layout.capacity)),
            fpr: set.filter.fpr.or(target_fpr),
            memory: set.filter.memory,
            ttl: set.ttl,
            keep_fragment: set.rules.url.keep_fragment,
            sort_query: set.rules.url.sort_query,
            drop_params: set.rules.url.drop_params,
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct Sets {
    sets: Vec<Set>,
}

/// List the sets
#[utoipa::path(
    get, path = "/sets", tag = "sets",
    responses((status = 200, description = "Every set, by name", body = Sets))
)]
pub async fn list_sets(call: Call) -> Answer<Json<Sets>> {
    let sets = call.app.engine.sets().await?;
    let sets = sets.iter().map(|set| set.settings().into()).collect();
    Ok(Json(Sets { sets }))
}

/// Read a set's settings
#[utoipa::path(
    get, path = "/sets/{name}", tag = "sets",
    responses((status = 200, description = "The settings", body = Set))
)]
pub async fn get_set(call: Call) -> Answer<Json<Set>> {
    Ok(Json(call.set().await?.settings().into()))
}

/// Create or change a set
///
/// An omitted field keeps its value. Changing a set needs the admin token; a new filter is built
/// online, and a change to which keys are equal is a 409.
#[utoipa::path(
    put, path = "/sets/{name}", tag = "sets",
    request_body(content = ref("#/components/schemas/SetChange"), content_type = "application/json"),
    responses(
        (status = 200, description = "The set was there, and has these settings now", body = Set),
        (status = 201, description = "The set was created", body = Set),
    )
)]
pub async fn put_set(call: Call) -> Answer<(StatusCode, Json<Set>)> {
    let (name, engine) = (call.set_name(), &call.app.engine);
    check_name(name)?;
    let change: SetChange = call.settings()?;
    let put = engine
        .put_set(name, change.clone(), call.is_admin())
        .await?;
    let settings = call.set().await?.settings();
    // A worker that only spells out a default asks for no change.
    if put == Put::Refused && Set::from(change.apply(&settings)?) != settings.clone().into() {
        return Err(needs_admin(
            "the set exists with other settings, and changing it",
        ));
    }
    let status = match put {
        Put::Created => StatusCode::CREATED,
        _ => StatusCode::OK,
    };
    Ok((status, Json(settings.into())))
}

/// Delete a set with all its keys
///
/// Needs the admin token.
#[utoipa::path(
    delete, path = "/sets/{name}", tag = "sets",
    responses((status = 204, description = "The set is gone"))
)]
pub async fn delete_set(call: Call) -> Answer<StatusCode> {
    call.require_admin("deleting a set")?;
    call.no_fields("it deletes the whole set; to forget some keys, POST them to its /remove")?;
    call.app.engine.delete_set(call.set_name()).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Read the filter's parameters and the set's counts
#[utoipa::path(
    get, path = "/params", tag = "sets",
    responses((status = 200, description = "The parameters", body = Params))
)]
pub async fn params(call: Call) -> Answer<Json<Params>> {
    Ok(Json(call.set().await?.params().await?))
}

#[derive(Serialize, ToSchema)]
pub struct Rebuilding {
    rebuilding: bool,
}

/// Rebuild the filter in the background
///
/// Needs the admin token. `/params` shows the progress.
#[utoipa::path(
    post, path = "/rebuild", tag = "sets",
    responses((status = 202, description = "The rebuild has started", body = Rebuilding))
)]
pub async fn rebuild(call: Call) -> Answer<(StatusCode, Json<Rebuilding>)> {
    call.require_admin("a rebuild")?;
    call.no_fields("to change the filter, PUT the set's settings")?;
    call.set().await?.rebuild().await?;
    Ok((StatusCode::ACCEPTED, Json(Rebuilding { rebuilding: true })))
}
