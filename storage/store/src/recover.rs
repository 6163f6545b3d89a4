//! Finding the layers that an earlier process left. All of them stay until the store is swept.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_cache::Stub;
use aenv_common::lock;

use crate::error::failed;
use crate::layer::StoreDir;
use crate::{Layer, LayerId, Pins, Result};

/// Every sealed layer.
pub fn recover(root: &Arc<StoreDir>) -> Result<Pins> {
    // Everything that can fail comes before the first handle, since dropping one deletes its file.
    let on_disk: HashSet<LayerId> = list(root.layers.path())?
        .iter()
        .filter_map(|(name, _)| LayerId::parse(name.strip_suffix(".lsmt").or(name.strip_suffix(".remote"))?))
        .collect();
    let (mut lost, mut pending) = (HashSet::new(), HashSet::new());
    for (name, path) in list(root.pending.path())? {
        match name.split_once('.').and_then(|(id, boot)| Some((LayerId::parse(id)?, boot))) {
            Some((id, boot)) if on_disk.contains(&id) => lost.extend((boot != root.boot).then_some(id)),
            Some((id, boot)) if boot == root.boot => drop(pending.insert(id)),
            _ => root.discard(&path),
        }
    }
    let all = Pins::new(on_disk.iter().map(|&id| Layer::found(root, id, lost.contains(&id))).collect());
    for layer in all.layers() {
        match Stub::read(layer.path()) {
            Ok(stub) => layer.recall(stub),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
            Err(error) => tracing::error!("layer {}: {error}", layer.path().display()),
        }
    }
    *lock(&root.unclaimed) = Some(pending);
    Ok(all)
}

pub fn list(dir: &Path) -> Result<Vec<(String, PathBuf)>> {
    let entries =
        fs::read_dir(dir).and_then(Iterator::collect::<Result<Vec<_>, _>>).map_err(failed("list", dir))?;
    Ok(entries.iter().map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path())).collect())
}
