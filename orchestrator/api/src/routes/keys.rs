//! Issuing and revoking API keys. All keys are equal, so any of them may.

use aenv_common::blocking;
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::error::{ApiError, ApiResult};
use crate::extract::{Body, PathId, Shared};
use crate::keys::{Key, Keys};

const MAX_NAME_BYTES: usize = 256;

/// A key, as the API shows it.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct KeyInfo {
    /// The first 16 hex digits of the key's SHA-256.
    id: String,
    name: String,
    created_at: DateTime<Utc>,
    /// The key itself, only when it is issued.
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<String>,
}

impl From<Key> for KeyInfo {
    fn from(key: Key) -> KeyInfo {
        KeyInfo { id: key.id().to_owned(), name: key.name, created_at: key.created_at, key: None }
    }
}

/// List the API keys that are in force
#[utoipa::path(get, path = "/api-keys", responses((status = 200, description = "The keys", body = Vec<KeyInfo>)))]
pub async fn list_keys(State(context): Shared) -> Json<Vec<KeyInfo>> {
    Json(context.keys.live().into_iter().map(Into::into).collect())
}

/// What a new key is to be called.
#[derive(Deserialize, ToSchema)]
pub struct KeyRequest {
    /// Whom or what it is for.
    name: String,
}

impl KeyRequest {
    /// Makes the key. Gives its record, and the answer. Blocks.
    pub fn grant(self, keys: &Keys) -> ApiResult<(Key, (StatusCode, Json<KeyInfo>))> {
        if self.name.len() > MAX_NAME_BYTES {
            return Err(ApiError::invalid(format!("name must be at most {MAX_NAME_BYTES} bytes")));
        }
        let (key, secret) = keys.issue(&self.name)?;
        Ok((key.clone(), (StatusCode::CREATED, Json(KeyInfo { key: Some(secret), ..key.into() }))))
    }
}

/// Issue an API key
#[utoipa::path(post, path = "/api-keys", request_body = KeyRequest,
    responses((status = 201, description = "The key, which is never shown again", body = KeyInfo)))]
pub async fn issue_key(
    State(context): Shared,
    Body(request): Body<KeyRequest>,
) -> ApiResult<(StatusCode, Json<KeyInfo>)> {
    Ok(blocking(move || request.grant(&context.keys)).await?.1)
}

/// Revoke an API key, for good
#[utoipa::path(delete, path = "/api-keys/{apiKeyID}", params(("apiKeyID" = String, Path)),
    responses((status = 204, description = "It is refused from now on")))]
pub async fn revoke_key(State(context): Shared, PathId(id): PathId) -> ApiResult<StatusCode> {
    match blocking(move || context.keys.revoke(&id)).await? {
        Some(_) => Ok(StatusCode::NO_CONTENT),
        None => Err(ApiError::new(StatusCode::NOT_FOUND, "no API key has this ID")),
    }
}
