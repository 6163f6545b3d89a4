//! The API's routes, and the OpenAPI document that describes them.
//!
//! A route is listed twice: in [`table`], which serves it, and in [`Document`]. A test keeps the two, and
//! the tables of the manual, the same.

mod builds;
mod cluster;
mod create;
mod extension;
mod images;
mod inspect;
mod keys;
mod lifetime;
mod metrics;
mod network;
mod nodes;
mod observe;
mod repository;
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

pub use self::keys::{KeyInfo, KeyRequest};
pub use self::metrics::OPEN_METRICS;
pub(crate) use self::wire::SandboxInfo;
use crate::Context;
use crate::error::{ApiError, ApiResult};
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

fn table() -> Vec<Route> {
    use Method as M;
    vec![
        route(M::GET, "/health", health),
        route(M::GET, "/livez", alive),
        route(M::GET, "/metrics", metrics::node_metrics),
        route(M::GET, "/openapi.json", openapi),
        route(M::POST, "/sandboxes", create::create_v1),
        route(M::POST, "/v2/sandboxes", create::create),
        route(M::POST, "/sandboxes/{sandboxID}/fork", create::fork),
        route(M::GET, "/sandboxes", inspect::list_running),
        route(M::GET, "/v2/sandboxes", inspect::list),
        route(M::GET, "/sandboxes/{sandboxID}", inspect::detail),
        route(M::DELETE, "/sandboxes/{sandboxID}", lifetime::kill),
        route(M::POST, "/sandboxes/{sandboxID}/pause", lifetime::pause),
        route(M::POST, "/sandboxes/{sandboxID}/resume", lifetime::resume),
        route(M::POST, "/sandboxes/{sandboxID}/connect", lifetime::connect_v1),
        route(M::POST, "/v2/sandboxes/{sandboxID}/connect", lifetime::connect),
        route(M::POST, "/sandboxes/{sandboxID}/timeout", lifetime::set_timeout),
        route(M::POST, "/sandboxes/{sandboxID}/refreshes", lifetime::refresh),
        route(M::PUT, "/sandboxes/{sandboxID}/paused-retention", lifetime::set_retention),
        route(M::PUT, "/sandboxes/{sandboxID}/network", network::update_network),
        route(M::GET, "/sandboxes/metrics", observe::latest_metrics),
        route(M::GET, "/sandboxes/{sandboxID}/metrics", observe::metrics),
        route(M::GET, "/sandboxes/{sandboxID}/logs", observe::logs_v1),
        route(M::GET, "/v2/sandboxes/{sandboxID}/logs", observe::logs),
        route(M::GET, "/sandboxes/{sandboxID}/custom-extension-params", extension::extension_params),
        route(M::PATCH, "/sandboxes/{sandboxID}/custom-extension-params", extension::patch_extension_params),
        route(M::POST, "/sandboxes/{sandboxID}/snapshots", snapshots::create_snapshot),
        route(M::POST, "/sandboxes/{sandboxID}/rewind", snapshots::rewind),
        route(M::GET, "/snapshots", snapshots::list_snapshots),
        route(M::GET, "/snapshots/{snapshotID}", snapshots::snapshot),
        route(M::DELETE, "/templates/{templateID}", snapshots::delete_snapshot),
        route(M::POST, "/sandboxes-cold", images::create_cold),
        route(M::POST, "/snapshots/{snapshotID}/export", images::export),
        route(M::POST, "/v3/templates", builds::register),
        route(M::GET, "/templates/{templateID}/files/{hash}", builds::upload_link),
        route(M::PUT, "/uploads/{hash}", builds::upload),
        route(M::POST, "/v2/templates/{templateID}/builds/{buildID}", builds::start),
        route(M::GET, "/templates/{templateID}/builds/{buildID}/status", builds::build_status),
        route(M::DELETE, "/build-cache", builds::prune),
        route(M::GET, "/templates", templates::list_templates_v1),
        route(M::GET, "/v2/templates", templates::list_templates),
        route(M::GET, "/templates/{templateID}", templates::template_v1),
        route(M::GET, "/v2/templates/{templateID}", templates::template),
        route(M::GET, "/templates/{templateID}/builds", templates::list_builds),
        route(M::GET, "/templates/aliases/{alias}", templates::alias),
        route(M::GET, "/templates/{templateID}/tags", templates::list_tags),
        route(M::POST, "/templates/tags", templates::assign_tags),
        route(M::DELETE, "/templates/tags", templates::remove_tags),
        route(M::GET, "/lineage", snapshots::lineage),
        route(M::GET, "/volumes", volumes::list_volumes),
        route(M::POST, "/volumes", volumes::create_volume),
        route(M::GET, "/volumes/{volumeID}", volumes::volume),
        route(M::DELETE, "/volumes/{volumeID}", volumes::delete_volume),
        route(M::GET, "/volumecontent/{volumeID}/file", volume_content::read_file),
        route(M::PUT, "/volumecontent/{volumeID}/file", volume_content::write_file),
        route(M::GET, "/volumecontent/{volumeID}/dir", volume_content::list_directory),
        route(M::POST, "/volumecontent/{volumeID}/dir", volume_content::make_directory),
        route(M::GET, "/volumecontent/{volumeID}/path", volume_content::describe_path),
        route(M::PATCH, "/volumecontent/{volumeID}/path", volume_content::change_path),
        route(M::DELETE, "/volumecontent/{volumeID}/path", volume_content::remove_path),
        route(M::POST, "/repository/check", repository::check),
        route(M::POST, "/repository/gc", repository::collect),
        route(M::GET, "/nodes", nodes::list_nodes),
        route(M::GET, "/nodes/{nodeID}", nodes::node),
        route(M::POST, "/nodes/{nodeID}/drain", nodes::drain),
        route(M::DELETE, "/nodes/{nodeID}/drain", nodes::undrain),
        route(M::GET, "/api-keys", keys::list_keys),
        route(M::POST, "/api-keys", keys::issue_key),
        route(M::DELETE, "/api-keys/{apiKeyID}", keys::revoke_key),
    ]
}

#[derive(OpenApi)]
#[openapi(
    info(title = "aenv", description = "Linux microVM sandboxes, behind E2B's API"),
    security(("apiKey" = [])),
    components(schemas(ApiError)),
    paths(
        health,
        alive,
        metrics::node_metrics,
        openapi,
        create::create_v1,
        create::create,
        create::fork,
        inspect::list_running,
        inspect::list,
        inspect::detail,
        lifetime::kill,
        lifetime::pause,
        lifetime::resume,
        lifetime::connect_v1,
        lifetime::connect,
        lifetime::set_timeout,
        lifetime::refresh,
        lifetime::set_retention,
        network::update_network,
        observe::latest_metrics,
        observe::metrics,
        observe::logs_v1,
        observe::logs,
        extension::extension_params,
        extension::patch_extension_params,
        snapshots::create_snapshot,
        snapshots::rewind,
        snapshots::list_snapshots,
        snapshots::snapshot,
        snapshots::delete_snapshot,
        images::create_cold,
        images::export,
        builds::register,
        builds::upload_link,
        builds::upload,
        builds::start,
        builds::build_status,
        builds::prune,
        templates::list_templates_v1,
        templates::list_templates,
        templates::template_v1,
        templates::template,
        templates::list_builds,
        templates::alias,
        templates::list_tags,
        templates::assign_tags,
        templates::remove_tags,
        snapshots::lineage,
        volumes::list_volumes,
        volumes::create_volume,
        volumes::volume,
        volumes::delete_volume,
        volume_content::read_file,
        volume_content::write_file,
        volume_content::list_directory,
        volume_content::make_directory,
        volume_content::describe_path,
        volume_content::change_path,
        volume_content::remove_path,
        repository::check,
        repository::collect,
        nodes::list_nodes,
        nodes::node,
        nodes::drain,
        nodes::undrain,
        keys::list_keys,
        keys::issue_key,
        keys::revoke_key,
    )
)]
struct Document;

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
        return next.run(request).await;
    }
    ApiError::new(StatusCode::UNAUTHORIZED, "the header X-API-Key is missing, or is not a key of this node")
        .into_response()
}

pub(crate) fn health_of(context: &Context) -> ApiResult<StatusCode> {
    if context.node.is_draining() {
        Err(aenv_sandbox::Error::Draining.into())
    } else {
        Ok(StatusCode::NO_CONTENT)
    }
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

    #[test]
    fn the_manual_lists_every_route() {
        let manual =
            [include_str!("../../../docs/api.md"), include_str!("../../../docs/templates.md")].concat();
        for route in served() {
            let shortened = route.replace("{sandboxID}", "{id}");
            assert!(manual.contains(&format!("`{shortened}`")), "the manual lacks `{shortened}`");
        }
    }
}
