//! This node, in the shape that AgentENV's and E2B's operators know.

use std::sync::Arc;

use aenv_common::{blocking, processors};
use aenv_sandbox::HostMemory;
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::Serialize;
use utoipa::ToSchema;

use super::wire::SandboxState;
use crate::Context;
use crate::error::{ApiError, ApiResult};
use crate::extract::{PathId, Shared};
use crate::host_info::{self, DiskMetrics, MachineInfo};

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeMetrics {
    #[serde(rename = "allocatedCPU")]
    allocated_cpu: u64,
    allocated_memory_bytes: u64,
    #[serde(rename = "pausedAllocatedCPU")]
    paused_allocated_cpu: u64,
    paused_allocated_memory_bytes: u64,
    cpu_count: usize,
    /// Since the previous reading.
    cpu_percent: u64,
    memory_used_bytes: u64,
    memory_total_bytes: u64,
    disks: Vec<DiskMetrics>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeInfo {
    id: String,
    #[serde(rename = "clusterID")]
    cluster_id: String,
    /// New at each start of the server.
    #[serde(rename = "serviceInstanceID")]
    service_instance_id: String,
    version: &'static str,
    /// What `AENV_COMMIT` was when the server was built.
    commit: &'static str,
    /// `ready` or `draining`.
    status: &'static str,
    machine_info: MachineInfo,
    sandbox_count: usize,
    sandbox_starting_count: usize,
    sandbox_paused_count: usize,
    create_successes: u64,
    create_fails: u64,
    metrics: NodeMetrics,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeDetail {
    #[serde(flatten)]
    node: NodeInfo,
    /// The IDs of the templates on this node.
    cached_builds: Vec<String>,
}

/// Blocks.
fn describe(context: &Context) -> NodeInfo {
    let records: Vec<_> = context.node.sandboxes().iter().map(|sandbox| sandbox.record()).collect();
    let totals = |state| {
        let sizes =
            records.iter().filter(|record| SandboxState::of(record) == state).map(|record| record.size);
        sizes.fold((0, 0, 0), |(count, vcpus, bytes), size| {
            (count + 1, vcpus + u64::from(size.vcpus), bytes + size.memory_bytes())
        })
    };
    let (sandbox_count, allocated_cpu, allocated_memory_bytes) = totals(SandboxState::Running);
    let (sandbox_paused_count, paused_allocated_cpu, paused_allocated_memory_bytes) =
        totals(SandboxState::Paused);
    let (counts, memory) = (context.node.counts(), HostMemory::read());
    NodeInfo {
        id: context.config.node_id.clone(),
        cluster_id: context.config.cluster_id.clone(),
        service_instance_id: context.instance_id.clone(),
        version: env!("CARGO_PKG_VERSION"),
        commit: option_env!("AENV_COMMIT").unwrap_or("unknown"),
        status: if context.node.is_draining() { "draining" } else { "ready" },
        machine_info: host_info::machine(),
        sandbox_count,
        sandbox_starting_count: counts.guests.saturating_sub(sandbox_count),
        sandbox_paused_count,
        create_successes: counts.created,
        create_fails: counts.failed,
        metrics: NodeMetrics {
            allocated_cpu,
            allocated_memory_bytes,
            paused_allocated_cpu,
            paused_allocated_memory_bytes,
            cpu_count: processors(),
            cpu_percent: context.cpu_meter.percent(),
            memory_used_bytes: memory.total_bytes.saturating_sub(memory.available_bytes),
            memory_total_bytes: memory.total_bytes,
            disks: host_info::disk(&context.config.data_dir).into_iter().collect(),
        },
    }
}

async fn this_node(context: Arc<Context>) -> NodeInfo {
    blocking(move || describe(&context)).await
}

/// List nodes
#[utoipa::path(get, path = "/nodes", responses((status = 200, description = "The nodes", body = Vec<NodeInfo>)))]
pub async fn list_nodes(State(context): Shared) -> Json<[NodeInfo; 1]> {
    Json([this_node(context).await])
}

/// Describe a node
#[utoipa::path(get, path = "/nodes/{nodeID}", params(("nodeID" = String, Path)),
    responses((status = 200, description = "The node", body = NodeDetail)))]
pub async fn node(State(context): Shared, PathId(id): PathId) -> ApiResult<Json<NodeDetail>> {
    if id != context.config.node_id {
        return Err(ApiError::new(StatusCode::NOT_FOUND, format!("node {id} was not found")));
    }
    let entries = context.node.snapshots().entries();
    let templates = entries.iter().filter(|entry| entry.record.kind.sandbox_id().is_none());
    let cached_builds = templates.map(|entry| entry.record.id.clone()).collect();
    Ok(Json(NodeDetail { node: this_node(context).await, cached_builds }))
}

#[derive(Serialize, ToSchema)]
pub struct Straggler {
    /// A sandbox's or a volume's.
    id: String,
    message: String,
}

#[derive(Serialize, ToSchema)]
pub struct DrainReport {
    /// How many sandboxes and volumes went to other nodes.
    moved: usize,
    /// What could not, and why. The node can be stopped without loss only if this is empty.
    remaining: Vec<Straggler>,
}

fn needs_gateway() -> ApiError {
    ApiError::new(StatusCode::CONFLICT, "only a cluster's gateway can drain a node, and this is a node")
}

/// Move all sandboxes and volumes off a node, which takes no new ones
#[utoipa::path(post, path = "/nodes/{nodeID}/drain", params(("nodeID" = String, Path)),
    responses((status = 200, description = "What came of it", body = DrainReport)))]
pub async fn drain() -> ApiResult<Json<DrainReport>> {
    Err(needs_gateway())
}

/// Let a drained node take sandboxes again
#[utoipa::path(delete, path = "/nodes/{nodeID}/drain", params(("nodeID" = String, Path)),
    responses((status = 204, description = "It does")))]
pub async fn undrain() -> ApiResult<StatusCode> {
    Err(needs_gateway())
}
