//! Secrets, as E2B has them. No answer and no error holds a value.

use std::collections::BTreeMap;

use aenv_catalog::SecretRecord;
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::Context;
use crate::error::{ApiError, ApiResult};
use crate::extract::{Body, PathId, Query, Shared};
use crate::paging::Paging;

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct SecretInfo {
    #[serde(rename = "secretID")]
    secret_id: String,
    name: String,
    /// How many values it has had.
    current_version: u64,
    metadata: BTreeMap<String, String>,
    created_at: DateTime<Utc>,
    updated_at: DateTime<Utc>,
    randomized_placeholder: bool,
    /// What stands for it in a rule.
    #[serde(skip_serializing_if = "Option::is_none")]
    placeholder: Option<String>,
}

impl SecretInfo {
    fn without_placeholder(record: &SecretRecord) -> SecretInfo {
        SecretInfo {
            secret_id: record.id.clone(),
            name: record.name.clone(),
            current_version: record.current_version,
            metadata: record.metadata.clone(),
            created_at: record.created_at,
            updated_at: record.updated_at,
            randomized_placeholder: record.is_randomized(),
            placeholder: None,
        }
    }

    fn of(context: &Context, record: &SecretRecord) -> SecretInfo {
        SecretInfo {
            placeholder: context.egress.secrets.placeholder(record).ok(),
            ..Self::without_placeholder(record)
        }
    }
}

/// The parser's own message may quote the value.
fn unquoted<T>(body: ApiResult<Body<T>>) -> ApiResult<T> {
    body.map(|Body(body)| body).map_err(|error| match error.message.starts_with("invalid JSON body") {
        true => ApiError::invalid("a secret is JSON with a value, and at creation a name, that are strings; its metadata holds strings"),
        false => error,
    })
}

#[derive(IntoParams)]
#[into_params(parameter_in = Path)]
#[allow(dead_code)]
struct SecretPath {
    /// Its ID, or its name.
    #[param(rename = "secretID")]
    secret_id: String,
}

/// List the secrets
#[utoipa::path(get, path = "/secrets", params(Paging),
    responses((status = 200, description = "A page of them", body = Vec<SecretInfo>)))]
pub async fn list_secrets(State(context): Shared, Query(paging): Query<Paging>) -> ApiResult<Response> {
    let secrets = context.egress.secrets.list().await?;
    paging.respond(
        secrets,
        |record| (record.created_at, &record.id),
        |record| SecretInfo::of(&context, record),
    )
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct NewSecret {
    /// Letters, digits, `-` and `_`. It is kept in lower case.
    name: String,
    /// One line. It is never shown again.
    value: String,
    /// Labels.
    metadata: Option<BTreeMap<String, String>>,
    /// True gives it a random placeholder, and its name then stands for nothing.
    randomized_placeholder: Option<bool>,
}

/// Create a secret
#[utoipa::path(post, path = "/secrets", request_body = NewSecret,
    responses((status = 201, description = "It is stored", body = SecretInfo)))]
pub async fn create_secret(
    State(context): Shared,
    body: ApiResult<Body<NewSecret>>,
) -> ApiResult<(StatusCode, Json<SecretInfo>)> {
    let NewSecret { name, value, metadata, randomized_placeholder } = unquoted(body)?;
    let (metadata, is_randomized) = (metadata.unwrap_or_default(), randomized_placeholder == Some(true));
    let record = context.egress.secrets.create(&name, &value, metadata, is_randomized).await?;
    Ok((StatusCode::CREATED, Json(SecretInfo::of(&context, &record))))
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
pub struct SecretQuery {
    /// False leaves the placeholder out.
    include_placeholder: Option<bool>,
}

/// Describe a secret
#[utoipa::path(get, path = "/secrets/{secretID}", params(SecretPath, SecretQuery),
    responses((status = 200, description = "All but its value", body = SecretInfo)))]
pub async fn secret(
    State(context): Shared,
    PathId(id): PathId,
    Query(query): Query<SecretQuery>,
) -> ApiResult<Json<SecretInfo>> {
    let record = context.egress.secrets.get(id).await?;
    let is_wanted = query.include_placeholder != Some(false);
    Ok(Json(if is_wanted {
        SecretInfo::of(&context, &record)
    } else {
        SecretInfo::without_placeholder(&record)
    }))
}

#[derive(Deserialize, ToSchema)]
pub struct SecretUpdate {
    /// One line. It is never shown again.
    value: String,
    /// Replaces the labels.
    metadata: Option<BTreeMap<String, String>>,
}

/// Give a secret a new value
///
/// Running sandboxes use it from their next request on.
#[utoipa::path(post, path = "/secrets/{secretID}", params(SecretPath), request_body = SecretUpdate,
    responses((status = 200, description = "It is stored", body = SecretInfo)))]
pub async fn update_secret(
    State(context): Shared,
    PathId(id): PathId,
    body: ApiResult<Body<SecretUpdate>>,
) -> ApiResult<Json<SecretInfo>> {
    let SecretUpdate { value, metadata } = unquoted(body)?;
    Ok(Json(SecretInfo::without_placeholder(&context.egress.secrets.update(id, &value, metadata).await?)))
}

/// Delete a secret
#[utoipa::path(delete, path = "/secrets/{secretID}", params(SecretPath),
    responses((status = 204, description = "Requests whose rules name it fail from now on")))]
pub async fn delete_secret(State(context): Shared, PathId(id): PathId) -> ApiResult<StatusCode> {
    context.egress.secrets.delete(id).await?;
    Ok(StatusCode::NO_CONTENT)
}
