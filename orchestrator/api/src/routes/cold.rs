//! Booting an image for one sandbox, with no template.

use super::create::{CreateRequest, Generation, created};
use super::wire::{SandboxInfo, mebibytes};
use crate::error::{ApiError, ApiResult};
use crate::extract::{Domain, OpenBody, Shared, parse_json};
use crate::fields::check_fields;
use aenv_sandbox::Timings;
use axum::extract::State;
use axum::response::Response;
use serde::Deserialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

/// It also takes all the fields of `POST /sandboxes` but `templateID`.
#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct ColdRequest {
    /// The OCI image to boot.
    image: String,
    /// By default the disk has 16 GiB to spare.
    #[serde(rename = "diskSizeMB")]
    disk_size_mb: Option<u32>,
    /// Refused unless empty.
    extra_boot_args: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[expect(dead_code, reason = "only its schema is used")]
struct ColdFields {
    #[serde(flatten)]
    own: ColdRequest,
    #[serde(flatten)]
    shared: CreateRequest,
}

/// Boot an image
///
/// It also takes all the fields of `POST /sandboxes` but `templateID`. By default it lives for 15 seconds, and
/// is then paused.
#[utoipa::path(post, path = "/sandboxes-cold", request_body = ColdRequest,
    responses((status = 201, description = "Its guest is ready", body = SandboxInfo)))]
pub async fn create_cold(
    State(context): Shared,
    Domain(domain): Domain,
    OpenBody(mut fields): OpenBody<Map<String, Value>>,
) -> ApiResult<Response> {
    let mut timings = Timings::start();
    if fields.insert("templateID".into(), "".into()).is_some_and(|id| crate::fields::has_content(&id)) {
        return Err(ApiError::invalid("a cold start has an image, and no templateID"));
    }
    let fields = Value::from(fields);
    check_fields::<ColdFields>(&fields)?;
    let json = fields.to_string();
    let (cold, request): (ColdRequest, CreateRequest) =
        (parse_json(json.as_bytes())?, parse_json(json.as_bytes())?);
    if cold.extra_boot_args.is_some_and(|arguments| !arguments.trim().is_empty()) {
        return Err(ApiError::unsupported("extraBootArgs"));
    }
    let (mut new, drives) = request.check(&context, Generation::Legacy)?;
    for (drive, source) in drives {
        let disk = source.disk(&context, &drive, false).await?;
        new.drives.push((drive, disk));
    }
    new.template = context.builder.bootable(&cold.image, mebibytes(cold.disk_size_mb)).await?;
    timings.lap("image");
    let sandbox = context.node.create(new, &mut timings).await?;
    context.recents.note(crate::affinity(&cold.image));
    Ok(created(SandboxInfo::new(&context, &sandbox.record(), &domain), &timings))
}
