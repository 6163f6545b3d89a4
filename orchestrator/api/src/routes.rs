//! The API's routes, and the OpenAPI document that describes them.
//!
//! Tests keep the table of routes and the handlers' descriptions the same, and generate the reference from them.

mod build_start;
mod builds;
mod checkpoints;
mod cluster;
mod cold;
mod compose;
mod create;
mod drives;
mod extension;
mod images;
mod inspect;
mod keys;
mod lifetime;
mod metrics;
mod network;
mod network_log;
mod network_rules;
mod nodes;
mod observe;
mod recordings;
#[cfg(test)]
mod reference;
mod repository;
mod secrets;
mod snapshot_files;
mod snapshots;
mod templates;
mod volume_content;
mod volumes;
mod wire;

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::handler::Handler;
use axum::http::{Method, StatusCode};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, MethodRouter, on};
use axum::{Json, Router};
use utoipa::OpenApi;
use utoipa::openapi::security::{ApiKey, ApiKeyValue, Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, Ref, ResponseBuilder};

pub use self::images::named_image;
pub use self::keys::{KeyInfo, KeyRequest};
pub use self::metrics::OPEN_METRICS;
pub use self::volume_content::{content_refusal, volume_token, wrong_volume_token};
pub(crate) use self::wire::SandboxInfo;
use crate::Context;
use crate::error::{ApiError, ApiResult, MissingSandbox};
use crate::extract::Shared;

/// Whether a path needs no API key: it is open, or checks a signature or a volume's token itself.
fn is_unguarded(path: &str) -> bool {
    matches!(path, "/health" | "/livez" | "/openapi.json" | "/uploads/{hash}")
        || path.starts_with("/volumecontent/")
}

type Route = (Method, &'static str, MethodRouter<Arc<Context>>);

fn route<T: 'static>(method: Method, path: &'static str, handler: impl Handler<T, Arc<Context>>) -> Route {
    let filter = MethodFilter::try_from(method.clone()).expect("the table has only standard methods");
    (method, path, on(filter, handler))
}

/// Makes the routes that are served, and the document that describes them.
macro_rules! routes {
    ($($method:ident $path:literal => $($handler:ident)::+,)*) => {
        fn table() -> Vec<Route> {
            vec![$(route(Method::$method, $path, $($handler)::+)),*]
        }

        #[derive(OpenApi)]
        #[openapi(
            info(title = "aenv", description = "Linux microVM sandboxes, behind E2B's API"),
            security(("apiKey" = [])),
            components(schemas(ApiError)),
            paths($($($handler)::+),*)
        )]
        struct Document;
    };
}

routes! {
    GET "/health" => health,
    GET "/livez" => alive,
    GET "/metrics" => metrics::node_metrics,
    GET "/metrics/history" => metrics::metrics_history,
    GET "/openapi.json" => openapi,
    POST "/sandboxes" => create::create_v1,
    POST "/v2/sandboxes" => create::create,
    POST "/sandboxes/{sandboxID}/fork" => create::fork,
    GET "/sandboxes" => inspect::list_running,
    GET "/v2/sandboxes" => inspect::list,
    GET "/sandboxes/{sandboxID}" => inspect::detail,
    DELETE "/sandboxes/{sandboxID}" => lifetime::kill,
    POST "/sandboxes/{sandboxID}/pause" => lifetime::pause,
    POST "/sandboxes/{sandboxID}/resume" => lifetime::resume,
    POST "/sandboxes/{sandboxID}/connect" => lifetime::connect_v1,
    POST "/v2/sandboxes/{sandboxID}/connect" => lifetime::connect,
    POST "/sandboxes/{sandboxID}/timeout" => lifetime::set_timeout,
    POST "/sandboxes/{sandboxID}/refreshes" => lifetime::refresh,
    PUT "/sandboxes/{sandboxID}/paused-retention" => lifetime::set_retention,
    PUT "/sandboxes/{sandboxID}/network" => network::update_network,
    GET "/sandboxes/{sandboxID}/network/log" => network_log::network_log,
    GET "/sandboxes/metrics" => observe::latest_metrics,
    GET "/sandboxes/{sandboxID}/metrics" => observe::metrics,
    GET "/sandboxes/{sandboxID}/logs" => observe::logs_v1,
    GET "/v2/sandboxes/{sandboxID}/logs" => observe::logs,
    GET "/sandboxes/{sandboxID}/custom-extension-params" => extension::extension_params,
    PATCH "/sandboxes/{sandboxID}/custom-extension-params" => extension::patch_extension_params,
    POST "/sandboxes/{sandboxID}/snapshots" => snapshots::create_snapshot,
    POST "/sandboxes/{sandboxID}/rewind" => snapshots::rewind,
    GET "/sandboxes/{sandboxID}/checkpoints" => checkpoints::list_checkpoints,
    POST "/sandboxes/{sandboxID}/checkpoints" => checkpoints::create_checkpoint,
    PATCH "/sandboxes/{sandboxID}/checkpoints" => checkpoints::configure_checkpoints,
    POST "/snapshots/{snapshotID}/promote" => checkpoints::promote,
    GET "/snapshots" => snapshots::list_snapshots,
    GET "/snapshots/{snapshotID}" => snapshots::snapshot,
    GET "/snapshots/{snapshotID}/files" => snapshot_files::read_snapshot_file,
    GET "/snapshots/{snapshotID}/path" => snapshot_files::describe_snapshot_path,
    GET "/snapshots/{snapshotID}/dir" => snapshot_files::list_snapshot_directory,
    GET "/snapshots/{snapshotID}/archive" => snapshot_files::read_snapshot_archive,
    GET "/snapshots/{snapshotID}/diff" => snapshot_files::diff_snapshots,
    DELETE "/templates/{templateID}" => snapshots::delete_snapshot,
    POST "/sandboxes-cold" => cold::create_cold,
    POST "/snapshots/{snapshotID}/export" => images::export,
    POST "/v3/templates" => builds::register,
    GET "/templates/{templateID}/files/{hash}" => builds::upload_link,
    PUT "/uploads/{hash}" => builds::upload,
    POST "/v2/templates/{templateID}/builds/{buildID}" => builds::start,
    GET "/templates/{templateID}/builds/{buildID}/status" => builds::build_status,
    GET "/templates/{templateID}/builds/{buildID}/logs" => builds::build_logs,
    POST "/templates/{templateID}/builds/{buildID}/cancel" => builds::cancel,
    DELETE "/build-cache" => builds::prune,
    GET "/templates" => templates::list_templates_v1,
    GET "/v2/templates" => templates::list_templates,
    GET "/templates/{templateID}" => templates::template_v1,
    GET "/v2/templates/{templateID}" => templates::template,
    GET "/templates/{templateID}/builds" => templates::list_builds,
    GET "/templates/aliases/{alias}" => templates::alias,
    GET "/templates/{templateID}/tags" => templates::list_tags,
    POST "/templates/tags" => templates::assign_tags,
    DELETE "/templates/tags" => templates::remove_tags,
    GET "/lineage" => snapshots::lineage,
    GET "/volumes" => volumes::list_volumes,
    POST "/volumes" => volumes::create_volume,
    GET "/volumes/{volumeID}" => volumes::volume,
    DELETE "/volumes/{volumeID}" => volumes::delete_volume,
    GET "/volumecontent/{volumeID}/file" => volume_content::read_file,
    PUT "/volumecontent/{volumeID}/file" => volume_content::write_file,
    GET "/volumecontent/{volumeID}/dir" => volume_content::list_directory,
    POST "/volumecontent/{volumeID}/dir" => volume_content::make_directory,
    GET "/volumecontent/{volumeID}/path" => volume_content::describe_path,
    PATCH "/volumecontent/{volumeID}/path" => volume_content::change_path,
    DELETE "/volumecontent/{volumeID}/path" => volume_content::remove_path,
    GET "/secrets" => secrets::list_secrets,
    POST "/secrets" => secrets::create_secret,
    GET "/secrets/{secretID}" => secrets::secret,
    POST "/secrets/{secretID}" => secrets::update_secret,
    DELETE "/secrets/{secretID}" => secrets::delete_secret,
    GET "/recordings" => recordings::list_recordings,
    GET "/recordings/{name}" => recordings::recording,
    DELETE "/recordings/{name}" => recordings::delete_recording,
    GET "/network/authority" => network::authority,
    POST "/repository/check" => repository::check,
    POST "/repository/gc" => repository::collect,
    GET "/nodes" => nodes::list_nodes,
    GET "/nodes/{nodeID}" => nodes::node,
    POST "/nodes/{nodeID}/drain" => nodes::drain,
    DELETE "/nodes/{nodeID}/drain" => nodes::undrain,
    GET "/api-keys" => keys::list_keys,
    POST "/api-keys" => keys::issue_key,
    DELETE "/api-keys/{apiKeyID}" => keys::revoke_key,
}

/// The document, with what all its operations have in common.
fn document() -> utoipa::openapi::OpenApi {
    let mut document = Document::openapi();
    let api_key = SecurityScheme::ApiKey(ApiKey::Header(ApiKeyValue::new("X-API-Key")));
    document.components.get_or_insert_default().add_security_scheme("apiKey", api_key);
    let token = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("volumeToken", token);
    let content = Content::new(Some(Ref::from_schema_name("Error")));
    let error =
        ResponseBuilder::new().description("The request failed").content("application/json", content).build();
    for item in document.paths.paths.values_mut() {
        let operations = [&mut item.get, &mut item.post, &mut item.put, &mut item.patch, &mut item.delete];
        for operation in operations.into_iter().flatten() {
            operation.responses.responses.entry("default".into()).or_insert(error.clone().into());
        }
    }
    document
}

pub(crate) fn router(context: Arc<Context>) -> Router {
    let guard = middleware::from_fn_with_state(context.clone(), require_key);
    let mut router = cluster::router();
    for (_, path, handler) in table() {
        router =
            router.route(path, if is_unguarded(path) { handler } else { handler.route_layer(guard.clone()) });
    }
    let refuse = |status| {
        move |request: Request| async move {
            ApiError::new(status, format!("the API has no {} {}", request.method(), request.uri().path()))
        }
    };
    router
        .fallback(refuse(StatusCode::NOT_FOUND))
        .method_not_allowed_fallback(refuse(StatusCode::METHOD_NOT_ALLOWED))
        .layer(middleware::from_fn(|request, next: Next| crate::traced(request, |request| next.run(request))))
        .with_state(context)
}

async fn require_key(State(context): Shared, request: Request, next: Next) -> Response {
    if context.admits(request.headers(), request.extensions()) {
        return name_recovery_snapshot(&context, next.run(request).await).await;
    }
    ApiError::new(StatusCode::UNAUTHORIZED, "the header X-API-Key is missing, or is not a key of this node")
        .into_response()
}

/// Adds to a sandbox's 404 the snapshot that it has left, if any. It may have died while the request waited its turn.
async fn name_recovery_snapshot(context: &Context, mut response: Response) -> Response {
    let Some(MissingSandbox { id, message }) = response.extensions_mut().remove() else { return response };
    let Some(entry) = context.node.catalog().paused.recovery_snapshot(&id).await else { return response };
    let since = entry.record.created_at;
    let message = format!("{message}; its state as paused at {since} is kept as the snapshot {id}");
    ApiError {
        error_code: Some("sandbox_lost_snapshot_kept"),
        ..ApiError::new(StatusCode::NOT_FOUND, message)
    }
    .into_response()
}

pub(crate) fn health_of(context: &Context) -> ApiResult<StatusCode> {
    if context.node.is_draining() {
        return Err(aenv_sandbox::Error::Draining.into());
    }
    context.node.check_disk()?;
    Ok(StatusCode::NO_CONTENT)
}

/// Whether the node takes work
#[utoipa::path(get, path = "/health", security(()), responses((status = 204, description = "It does")))]
async fn health(State(context): Shared) -> ApiResult<StatusCode> {
    health_of(&context)
}

/// Whether the server answers
#[utoipa::path(get, path = "/livez", security(()), responses((status = 204, description = "It does")))]
async fn alive() -> StatusCode {
    StatusCode::NO_CONTENT
}

/// This document
#[utoipa::path(get, path = "/openapi.json", security(()), responses((status = 200, description = "The document", body = Object)))]
async fn openapi() -> Json<utoipa::openapi::OpenApi> {
    Json(document())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn served() -> BTreeSet<String> {
        table().into_iter().map(|(method, path, _)| format!("{method} {path}")).collect()
    }

    #[test]
    fn the_document_describes_exactly_the_routes() {
        let document = serde_json::to_value(document()).unwrap();
        let mut described = BTreeSet::new();
        for (path, item) in document["paths"].as_object().unwrap() {
            for (method, operation) in item.as_object().unwrap() {
                described.insert(format!("{} {path}", method.to_uppercase()));
                assert_eq!(operation.get("security").is_some(), is_unguarded(path), "{path}");
                let parameters = operation["parameters"].as_array().into_iter().flatten();
                let in_path: Vec<_> =
                    parameters.filter(|p| p["in"] == "path").map(|p| p["name"].as_str().unwrap()).collect();
                let expected: Vec<_> =
                    path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}')).collect();
                assert_eq!(in_path, expected, "{path}");
            }
        }
        assert_eq!(described, served());
    }

    #[test]
    fn every_schema_that_the_document_names_is_in_it() {
        let document = serde_json::to_value(document()).unwrap();
        for reference in document.to_string().split("#/components/schemas/").skip(1) {
            let name = reference.split('"').next().unwrap();
            assert!(document["components"]["schemas"].get(name).is_some(), "{name}");
        }
    }
}
