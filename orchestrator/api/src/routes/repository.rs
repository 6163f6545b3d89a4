//! The repository: how far a capture has got towards it, checking it, and collecting its garbage.

use aenv_catalog::Durability;
use axum::Json;
use axum::extract::State;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::error::{ApiError, ApiResult};
use crate::extract::{Body, Shared};

/// `local` is on this node alone; `stored` survives the loss of the node.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Storage {
    Local,
    Stored,
}

impl From<Durability> for Storage {
    fn from(durability: Durability) -> Storage {
        match durability {
            Durability::Local => Storage::Local,
            Durability::Stored => Storage::Stored,
        }
    }
}

/// What a capture must survive before it is answered: the death of any process, a power cut, or the loss of the node.
#[derive(Clone, Copy, Default, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Until {
    Local,
    #[default]
    Synced,
    Stored,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct Wait {
    /// `synced`, the default, answers once the capture is on the node's disk; `local` before that; `stored` only
    /// once it is in the repository.
    #[param(inline)]
    wait: Option<Until>,
}

impl Wait {
    pub fn until(&self) -> Until {
        self.wait.unwrap_or_default()
    }

    /// Whether the client asked for that in so many words.
    pub fn is_for_synced(&self) -> bool {
        self.wait == Some(Until::Synced)
    }

    pub fn is_for_stored(&self) -> bool {
        self.until() == Until::Stored
    }
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Damage {
    /// The object's path in the repository.
    key: String,
    problem: String,
    /// The records that name it, and the nodes that hold it.
    needed_by: Vec<String>,
}

#[derive(Serialize, ToSchema)]
pub struct CheckReport {
    records: usize,
    layers: usize,
    bytes: u64,
    /// Empty if all is whole.
    damage: Vec<Damage>,
}

/// Verify every manifest and layer of the repository, and the node's own layers
#[utoipa::path(post, path = "/repository/check", responses((status = 200, description = "What was found", body = CheckReport)))]
pub async fn check(State(context): Shared) -> ApiResult<Json<CheckReport>> {
    let found = context.node.catalog().check().await?;
    let damage =
        found.damage.into_iter().map(|d| Damage { key: d.key, problem: d.problem, needed_by: d.needed_by });
    Ok(Json(CheckReport {
        records: found.records,
        layers: found.layers,
        bytes: found.bytes,
        damage: damage.collect(),
    }))
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct CollectRequest {
    /// True deletes no layer, and says what would go.
    dry_run: Option<bool>,
    /// A node, as `held` names it, that will never come back. Its holds are dropped first.
    forget_node: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct Garbage {
    key: String,
    bytes: u64,
}

#[derive(Serialize, ToSchema)]
pub struct Held {
    node: String,
    layers: usize,
    bytes: u64,
}

#[derive(Serialize, ToSchema)]
pub struct CollectReport {
    /// The layers that went, or would go.
    garbage: Vec<Garbage>,
    /// Those that no record names, and that stay because a node uses them.
    held: Vec<Held>,
}

/// Delete the repository's layers that nothing needs
#[utoipa::path(post, path = "/repository/gc", request_body = CollectRequest,
    responses((status = 200, description = "What went", body = CollectReport)))]
pub async fn collect(
    State(context): Shared,
    Body(request): Body<CollectRequest>,
) -> ApiResult<Json<CollectReport>> {
    let dry_run = request.dry_run == Some(true);
    if dry_run && request.forget_node.is_some() {
        return Err(ApiError::invalid("a dry run forgets no node; it shows what each one holds"));
    }
    let done = context.node.catalog().collect(dry_run, request.forget_node).await?;
    let garbage = done.garbage.into_iter().map(|layer| Garbage { key: layer.key, bytes: layer.bytes });
    let held =
        done.held.into_iter().map(|(node, held)| Held { node, layers: held.layers, bytes: held.bytes });
    Ok(Json(CollectReport { garbage: garbage.collect(), held: held.collect() }))
}
