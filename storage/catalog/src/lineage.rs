//! Where a sandbox or a snapshot comes from, and what it adds.
//!
//! Snapshots descend from snapshots, like commits. A sandbox sits on the one that it last started from
//! or took, or under the sandbox that it was forked from. Every link points to something older and no
//! snapshot points to a sandbox, so rewinding makes no cycle.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use aenv_store::Snapshot;
use serde::{Deserialize, Serialize};

/// How many ancestors a record names. It is given others when the last of them is deleted.
pub(crate) const ANCESTORS_KEPT: usize = 32;

/// The ancestors and the layers of a sandbox or a snapshot.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Lineage {
    /// Snapshot IDs, nearest first.
    pub ancestors: Vec<String>,
    /// A checkpoint that is nearer than those. Checkpoints go too soon to be among them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<String>,
    /// The sandbox that it was forked from, until it takes or starts from a snapshot.
    pub forked_from: Option<String>,
    /// Those of the latest finished capture.
    layers: Layers,
    /// Those of a later one, once it has finished. A record that is stored has none.
    #[serde(skip)]
    later: Option<Arc<OnceLock<Layers>>>,
}

/// The bytes in each layer, by its ID.
type Layers = BTreeMap<String, u64>;

fn layers_of(snapshot: &Snapshot) -> Layers {
    snapshot.layers().map(|layer| (layer.id().to_string(), layer.data_bytes())).collect()
}

/// A sandbox's or a snapshot's place in the tree.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Descent {
    /// Its nearest ancestor that still exists.
    pub parent: Option<String>,
    /// The captured bytes that it adds to its parent's.
    pub own_bytes: u64,
    /// The captured bytes that it has in common with its parent.
    pub shared_bytes: u64,
}

impl Lineage {
    /// The lineage of what starts from the entry `id`, whose lineage this is.
    pub(crate) fn child_of(&self, id: &str, is_checkpoint: bool) -> Lineage {
        let ancestors =
            (!is_checkpoint).then(|| id.to_owned()).into_iter().chain(self.ancestors.iter().cloned());
        Lineage {
            ancestors: ancestors.take(ANCESTORS_KEPT).collect(),
            checkpoint: is_checkpoint.then(|| id.to_owned()),
            forked_from: None,
            layers: self.layers().clone(),
            later: None,
        }
    }

    /// The lineage of a snapshot taken of the sandbox whose lineage this is.
    pub fn among_snapshots(&self) -> Lineage {
        Lineage { forked_from: None, ..self.clone() }
    }

    /// Takes note of a new capture.
    pub fn captured(&mut self, snapshot: &Snapshot) {
        (self.layers, self.later) = (layers_of(snapshot), None);
    }

    /// Takes note of a capture that is still being written, here and in all clones made from now on.
    pub fn will_capture(&mut self, capture: impl Future<Output = Option<Snapshot>> + Send + 'static) {
        let later = Arc::new(OnceLock::new());
        (self.layers, self.later) = (self.layers().clone(), Some(later.clone()));
        tokio::spawn(async move {
            if let Some(snapshot) = capture.await {
                later.get_or_init(|| layers_of(&snapshot));
            }
        });
    }

    /// The bytes in each of its layers, by their IDs.
    pub fn layers(&self) -> &Layers {
        self.later.as_ref().and_then(|later| later.get()).unwrap_or(&self.layers)
    }

    /// Its place under `parent`.
    pub fn descent(&self, parent: Option<(&str, &Lineage)>) -> Descent {
        let mut descent =
            Descent { parent: parent.map(|(id, _)| id.to_owned()), own_bytes: 0, shared_bytes: 0 };
        for (layer, bytes) in self.layers() {
            match parent {
                Some((_, parent)) if parent.layers().contains_key(layer) => descent.shared_bytes += bytes,
                _ => descent.own_bytes += bytes,
            }
        }
        descent
    }
}
