//! Images: naming one in a create, and pushing a snapshot as one.

use aenv_build::Credentials;
use axum::Json;
use axum::extract::State;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::error::{ApiError, ApiResult};
use crate::extract::{Body, PathId, Shared};

const IMAGE_SCHEME: &str = "docker://";

/// The image that a create starts from, as `docker://REF`. `in_metadata` is what its metadata names. That
/// counts only if the client chose no template, for which the SDKs send `base`.
pub fn named_image(template_id: &str, in_metadata: Option<&str>) -> Option<String> {
    fn without_scheme(name: &str) -> Option<&str> {
        let (scheme, reference) = name.trim().split_at_checked(IMAGE_SCHEME.len())?;
        scheme.eq_ignore_ascii_case(IMAGE_SCHEME).then_some(reference)
    }
    let reference = match in_metadata {
        Some(name) if template_id.trim().eq_ignore_ascii_case("base") => without_scheme(name).unwrap_or(name),
        _ => without_scheme(template_id)?,
    };
    Some(format!("{IMAGE_SCHEME}{}", reference.trim()))
}

/// An account at a registry, in place of the node's own.
#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct RegistryAccount {
    /// `registry`, with a user name and a password; or `gcp`.
    r#type: String,
    username: Option<String>,
    password: Option<String>,
    service_account_json: Option<String>,
    /// Refused, as the type `aws` is.
    aws_access_key_id: Option<String>,
    aws_secret_access_key: Option<String>,
    aws_region: Option<String>,
}

impl RegistryAccount {
    pub fn credentials(self) -> ApiResult<Credentials> {
        let is_aws = self.aws_access_key_id.or(self.aws_secret_access_key).or(self.aws_region).is_some();
        match (
            if is_aws { "aws" } else { &self.r#type },
            self.username.zip(self.password),
            self.service_account_json,
        ) {
            ("registry", Some((username, password)), _) => Ok(Credentials { username, password }),
            ("gcp", _, Some(password)) => Ok(Credentials { username: "_json_key".into(), password }),
            _ => Err(ApiError::invalid(
                "an account is of type 'registry', with username and password, or 'gcp'; \
                 for ECR, use the name AWS with the output of `aws ecr get-login-password`",
            )),
        }
    }
}

#[derive(Deserialize, ToSchema)]
pub struct ExportRequest {
    /// Where to push it: `HOST/NAME:TAG`.
    image: String,
    /// An account for that registry.
    registry: Option<RegistryAccount>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Exported {
    /// The image's name, with its digest.
    image_ref: String,
}

/// Push the disk of a snapshot or a template as an OverlayBD image
#[utoipa::path(post, path = "/snapshots/{snapshotID}/export", params(("snapshotID" = String, Path, description = "An ID or a name")),
    request_body = ExportRequest, responses((status = 200, description = "It is in the registry", body = Exported)))]
pub async fn export(
    State(context): Shared,
    PathId(reference): PathId,
    Body(request): Body<ExportRequest>,
) -> ApiResult<Json<Exported>> {
    let account = request.registry.map(RegistryAccount::credentials).transpose()?;
    Ok(Json(Exported { image_ref: context.builder.export(&reference, request.image, account).await? }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn metadata_chooses_the_image_only_in_place_of_the_default_template() {
        for (template, in_metadata, expected) in [
            (" Docker://app:V1\r\n", None, Some("docker://app:V1")),
            ("docker://app", Some("other"), Some("docker://app")),
            ("base", Some(" host.test/app:v1 "), Some("docker://host.test/app:v1")),
            ("Base", Some("docker://app"), Some("docker://app")),
            ("base", Some(""), Some("docker://")),
            ("base", None, None),
            ("my-snapshot", Some("app"), None),
            ("docker:/é", None, None),
        ] {
            assert_eq!(named_image(template, in_metadata).as_deref(), expected, "{template}");
        }
    }
}
