//! Finding templates, their builds and their tags.

use aenv_build::{BuildInfo, Status, Template};
use aenv_catalog::Kind;
use aenv_guest_protocol::ENVD_VERSION;
use aenv_types::Name;
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::builds::status_name;
use crate::Context;
use crate::error::ApiResult;
use crate::extract::{Body, PathId, Query, Shared};
use crate::paging::Paging;

#[derive(Clone, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct BuildSize {
    #[serde(rename = "buildID")]
    build_id: String,
    cpu_count: u8,
    #[serde(rename = "memoryMB")]
    memory_mb: u32,
    #[serde(rename = "diskSizeMB")]
    disk_size_mb: u64,
    envd_version: &'static str,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct TemplateBuild {
    #[serde(flatten)]
    size: BuildSize,
    status: &'static str,
    created_at: DateTime<Utc>,
    updated_at: DateTime<Utc>,
    #[serde(skip_serializing_if = "Option::is_none")]
    finished_at: Option<DateTime<Utc>>,
    /// Those that point at it.
    tags: Vec<String>,
}

impl TemplateBuild {
    fn new(build: &BuildInfo) -> TemplateBuild {
        let BuildInfo { id, status, created_at, updated_at, size, disk_bytes, tags } = build.clone();
        let (cpu_count, memory_mb, disk_size_mb) = (size.vcpus, size.memory_mib, disk_bytes >> 20);
        TemplateBuild {
            size: BuildSize { build_id: id, cpu_count, memory_mb, disk_size_mb, envd_version: ENVD_VERSION },
            status: status_name(status),
            created_at,
            updated_at,
            finished_at: matches!(status, Status::Ready | Status::Error).then_some(updated_at),
            tags: tags.into_iter().filter(|_| status == Status::Ready).map(|(tag, _)| tag).collect(),
        }
    }
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct TemplateInfo {
    /// Its name.
    #[serde(rename = "templateID")]
    template_id: String,
    names: Vec<String>,
    aliases: Vec<String>,
    public: bool,
    /// Whether it is the node's own.
    is_default: bool,
    created_at: DateTime<Utc>,
    updated_at: DateTime<Utc>,
    /// Always null.
    created_by: Option<String>,
    last_spawned_at: Option<DateTime<Utc>>,
    /// Since the server started.
    spawn_count: u64,
    build_count: usize,
    /// That of the latest build for the tag `default`, or else of the latest.
    build_status: &'static str,
    /// Of the default build, or else of the latest.
    #[serde(flatten)]
    size: Option<BuildSize>,
    /// What a sandbox starts from if it names no tag.
    #[serde(skip_serializing_if = "Option::is_none")]
    default_build: Option<TemplateBuild>,
    /// Oldest first; only from `GET /templates/{templateID}`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    builds: Vec<TemplateBuild>,
    /// The `config` of an OCI image, for the build that the name means; not in lists.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Object>)]
    image_config: Option<serde_json::Value>,
}

fn image_config(context: &Context, name: &str) -> Option<serde_json::Value> {
    match &context.node.snapshots().resolve(name).ok()?.record.kind {
        Kind::Template { config: Some(config), .. } => Some(serde_json::json!(config)),
        _ => None,
    }
}

fn created_at(template: &Template) -> DateTime<Utc> {
    template.builds.first().map(|build| build.created_at).unwrap_or_default()
}

impl TemplateInfo {
    fn new(template: &Template) -> TemplateInfo {
        let Template { name, builds, spawns } = template;
        let mut defaults = builds.iter().filter(|build| build.has_tag("default"));
        let latest = defaults.clone().next_back().or(builds.last());
        let default = defaults.find(|build| build.status == Status::Ready);
        TemplateInfo {
            template_id: name.clone(),
            names: vec![name.clone()],
            aliases: vec![name.clone()],
            public: false,
            is_default: name == "base",
            created_at: created_at(template),
            updated_at: builds.iter().map(|build| build.updated_at).max().unwrap_or_default(),
            created_by: None,
            last_spawned_at: spawns.map(|(_, time)| time),
            spawn_count: spawns.map_or(0, |(count, _)| count),
            build_count: builds.len(),
            build_status: status_name(latest.map_or(Status::Waiting, |build| build.status)),
            size: default.or(latest).map(|build| TemplateBuild::new(build).size),
            default_build: default.map(TemplateBuild::new),
            builds: Vec::new(),
            image_config: None,
        }
    }
}

async fn existing(context: &Context, name: &str) -> ApiResult<Template> {
    let template = Some(context.builder.template(name).await?).filter(Template::exists);
    Ok(template.ok_or_else(|| aenv_catalog::Error::NoSnapshot(name.to_owned()))?)
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
pub struct TemplateFilter {
    /// True also lists those of which no build has succeeded or is under way.
    include_failed: Option<bool>,
}

impl TemplateFilter {
    fn select(&self, context: &Context) -> Vec<Template> {
        let mut templates = context.builder.templates();
        templates.retain(|template| self.include_failed == Some(true) || template.exists());
        templates
    }
}

/// List templates
#[utoipa::path(get, path = "/v2/templates", params(TemplateFilter, Paging),
    responses((status = 200, description = "A page", body = Vec<TemplateInfo>,
        headers(("X-Next-Token" = String, description = "Absent on the last page")))))]
pub async fn list_templates(
    State(context): Shared,
    Query(filter): Query<TemplateFilter>,
    Query(paging): Query<Paging>,
) -> ApiResult<Response> {
    paging.respond(
        filter.select(&context),
        |template| (created_at(template), &template.name),
        TemplateInfo::new,
    )
}

/// List templates, without pages
#[utoipa::path(get, path = "/templates", params(TemplateFilter),
    responses((status = 200, description = "All", body = Vec<TemplateInfo>)))]
pub async fn list_templates_v1(
    State(context): Shared,
    Query(filter): Query<TemplateFilter>,
) -> Json<Vec<TemplateInfo>> {
    Json(filter.select(&context).iter().map(TemplateInfo::new).collect())
}

/// Describe a template
#[utoipa::path(get, path = "/v2/templates/{templateID}", params(("templateID" = String, Path)),
    responses((status = 200, description = "The template", body = TemplateInfo)))]
pub async fn template(State(context): Shared, PathId(name): PathId) -> ApiResult<Json<TemplateInfo>> {
    let template = existing(&context, &name).await?;
    Ok(Json(TemplateInfo { image_config: image_config(&context, &name), ..TemplateInfo::new(&template) }))
}

/// Describe a template and all its builds
#[utoipa::path(get, path = "/templates/{templateID}", params(("templateID" = String, Path)),
    responses((status = 200, description = "The template", body = TemplateInfo)))]
pub async fn template_v1(State(context): Shared, PathId(name): PathId) -> ApiResult<Json<TemplateInfo>> {
    let template = existing(&context, &name).await?;
    Ok(Json(TemplateInfo {
        builds: template.builds.iter().map(TemplateBuild::new).collect(),
        image_config: image_config(&context, &name),
        ..TemplateInfo::new(&template)
    }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct BuildFilter {
    /// Only those with one of these statuses, separated by commas.
    statuses: Option<String>,
    /// Only those with one of these tags.
    tags: Option<String>,
}

/// List a template's builds, with those that have failed lately
#[utoipa::path(get, path = "/templates/{templateID}/builds", params(("templateID" = String, Path), BuildFilter, Paging),
    responses((status = 200, description = "A page", body = Vec<TemplateBuild>,
        headers(("X-Next-Token" = String, description = "Absent on the last page")))))]
pub async fn list_builds(
    State(context): Shared,
    PathId(name): PathId,
    Query(filter): Query<BuildFilter>,
    Query(paging): Query<Paging>,
) -> ApiResult<Response> {
    let mut builds = context.builder.template(&name).await?.builds;
    let admits = |list: &Option<String>, has: &dyn Fn(&str) -> bool| {
        list.as_ref().is_none_or(|list| list.to_lowercase().split(',').any(|item| has(item.trim())))
    };
    builds.retain(|build| {
        admits(&filter.statuses, &|name| name == status_name(build.status))
            && admits(&filter.tags, &|tag| build.has_tag(tag))
    });
    paging.respond(builds, |build| (build.created_at, &build.id), TemplateBuild::new)
}

#[derive(Serialize, ToSchema)]
pub struct TemplateAlias {
    #[serde(rename = "templateID")]
    template_id: String,
    public: bool,
}

/// The ID that a name stands for
#[utoipa::path(get, path = "/templates/aliases/{alias}", params(("alias" = String, Path)),
    responses((status = 200, description = "The ID", body = TemplateAlias)))]
pub async fn alias(State(context): Shared, PathId(name): PathId) -> ApiResult<Json<TemplateAlias>> {
    let (catalog, missing) = (context.node.snapshots(), || aenv_catalog::Error::NoSnapshot(name.clone()));
    let pattern = Name::parse(&name).map_err(|_| missing())?;
    // A template exists under any tag.
    let entry = catalog.find_matching(&pattern).await?.pop().ok_or_else(missing)?;
    let entry = catalog.resolve(&name).unwrap_or(entry);
    Ok(Json(TemplateAlias { template_id: entry.record.template_id().into(), public: false }))
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct TemplateTag {
    tag: String,
    #[serde(rename = "buildID")]
    build_id: String,
    created_at: DateTime<Utc>,
}

/// List a template's tags
///
/// One that no finished build has yet is shown with the build that is under way for it.
#[utoipa::path(get, path = "/templates/{templateID}/tags", params(("templateID" = String, Path)),
    responses((status = 200, description = "The tags", body = Vec<TemplateTag>)))]
pub async fn list_tags(State(context): Shared, PathId(name): PathId) -> ApiResult<Json<Vec<TemplateTag>>> {
    let (builds, mut tags) = (existing(&context, &name).await?.builds, std::collections::BTreeMap::new());
    for status in [Status::Building, Status::Ready] {
        for build in builds.iter().filter(|build| build.status == status) {
            for (tag, created_at) in build.tags.iter().cloned() {
                tags.insert(tag.clone(), TemplateTag { tag, build_id: build.id.clone(), created_at });
            }
        }
    }
    Ok(Json(tags.into_values().collect()))
}

#[derive(Deserialize, ToSchema)]
pub struct TagRequest {
    /// `name:tag` or `name:<buildID>`.
    target: String,
    /// The tags to point at it.
    tags: Vec<String>,
}

#[derive(Serialize, ToSchema)]
pub struct AssignedTags {
    #[serde(rename = "buildID")]
    build_id: String,
    tags: Vec<String>,
}

/// Point tags at a build
#[utoipa::path(post, path = "/templates/tags", request_body = TagRequest,
    responses((status = 201, description = "They point at it", body = AssignedTags)))]
pub async fn assign_tags(
    State(context): Shared,
    Body(request): Body<TagRequest>,
) -> ApiResult<(StatusCode, Json<AssignedTags>)> {
    let (build_id, tags) = context.builder.tag(&request.target, &request.tags).await?;
    Ok((StatusCode::CREATED, Json(AssignedTags { build_id, tags })))
}

#[derive(Deserialize, ToSchema)]
pub struct UntagRequest {
    /// The template.
    name: String,
    /// The tags to remove.
    tags: Vec<String>,
}

/// Remove tags
#[utoipa::path(delete, path = "/templates/tags", request_body = UntagRequest, responses((status = 204, description = "They are gone")))]
pub async fn remove_tags(State(context): Shared, Body(request): Body<UntagRequest>) -> ApiResult<StatusCode> {
    context.builder.untag(&request.name, &request.tags).await?;
    Ok(StatusCode::NO_CONTENT)
}
