//! The OverlayBD layers of images in registries.
//!
//! What is read on demand cannot be checked against its digest, so it serves only the images of the
//! repository that it comes from. Images from elsewhere share a copy that was downloaded whole, and checked.

use std::fs::File;
use std::path::Path;

use aenv_cache::Remote;
use aenv_common::{lock, sha256};

use super::{Store, import_into};
use crate::error::failed;
use crate::{Layer, LayerId, PendingLayer, Result};

fn id_of_checked(digest: &str) -> LayerId {
    LayerId::of_digest(&sha256(format!("checked {digest}")))
}

impl Store {
    /// A layer that stays at its origin, and is read on demand.
    pub fn remote_layer(&self, remote: Remote) -> Result<Layer> {
        let identity = remote.identity().map_err(failed("name a layer in", self.0.root.layers.path()))?;
        let layer = Layer::known_or_new(&self.0.root, LayerId::of_digest(&identity), None);
        layer.point_to(&remote, self.0.root.upstream()?)?;
        layer.index().map(|_| layer)
    }

    /// Whether this digest is read on demand already, but only from other places than `remote`'s.
    pub fn has_from_elsewhere(&self, remote: &Remote) -> bool {
        let known = self.0.root.known_layers();
        let twins = Vec::from_iter(
            known.iter().filter_map(Layer::remote).filter(|other| other.digest == remote.digest),
        );
        !twins.is_empty() && !twins.contains(remote)
    }

    /// The layer that [`Self::import_checked`] made of this digest, while it is in use.
    pub fn checked_layer(&self, digest: &str) -> Option<Layer> {
        self.known(id_of_checked(digest))
    }

    /// Takes in a file that the caller has found to have this digest.
    pub fn import_checked(&self, path: &Path, digest: &str) -> Result<Layer> {
        let _turn = lock(&self.0.imported);
        if let Some(layer) = self.checked_layer(digest) {
            return Ok(layer);
        }
        let file = File::open(path).map_err(failed("open layer", path))?;
        import_into(PendingLayer::create_as(&self.0.root, id_of_checked(digest))?, file, path)
    }
}
