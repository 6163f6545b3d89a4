//! The parameters that a sandbox carries for the operator's extension.

use aenv_types::ExtensionParams;
use axum::Json;

use super::wire::SandboxPath;
use crate::error::ApiResult;
use crate::extract::{Found, OpenBody};

/// A sandbox's extension parameters
#[utoipa::path(get, path = "/sandboxes/{sandboxID}/custom-extension-params", params(SandboxPath),
    responses((status = 200, description = "The parameters", body = Object)))]
pub async fn extension_params(Found(sandbox): Found) -> Json<ExtensionParams> {
    Json(sandbox.record().extension_params.clone())
}

/// Have the extension patch a running sandbox's parameters
#[utoipa::path(patch, path = "/sandboxes/{sandboxID}/custom-extension-params", params(SandboxPath),
    request_body = Object, responses((status = 200, description = "The new parameters", body = Object)))]
pub async fn patch_extension_params(
    Found(sandbox): Found,
    OpenBody(patch): OpenBody<ExtensionParams>,
) -> ApiResult<Json<ExtensionParams>> {
    Ok(Json(sandbox.patch_extension_params(patch).await?.record.extension_params.clone()))
}
