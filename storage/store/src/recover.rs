//! Finding what an earlier process left.
//!
//! A manifest that cannot be read might name any layer. So it keeps every layer that was there when the
//! store opened, until it is deleted or replaced.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_cache::Stub;
use aenv_common::lock;

use crate::error::failed;
use crate::home::{Home, key_of};
use crate::layer::{Pins, Summary};
use crate::manifest::Manifest;
use crate::store::Leftovers;
use crate::{Layer, LayerId, Result};

/// The saved snapshots' keys, with the layers that each keeps; and all the rest.
pub fn recover(home: &Arc<Home>) -> Result<(HashMap<String, Pins>, Leftovers)> {
    // Everything that can fail comes before the first handle, since dropping one deletes its file.
    let on_disk: HashSet<LayerId> = list(&home.layers)?
        .iter()
        .filter_map(|(name, _)| LayerId::parse(name.strip_suffix(".lsmt").or(name.strip_suffix(".remote"))?))
        .collect();
    let manifests = list(&home.snapshots)?;
    let (mut lost, mut pending) = (HashSet::new(), HashSet::new());
    for (name, path) in list(&home.pending)? {
        match name.split_once('.').and_then(|(id, boot)| Some((LayerId::parse(id)?, boot))) {
            Some((id, boot)) if on_disk.contains(&id) => lost.extend((boot != home.boot).then_some(id)),
            Some((id, boot)) if boot == home.boot => drop(pending.insert(id)),
            _ => home.discard(&path),
        }
    }

    let mut layers = HashMap::new();
    let mut handle = |id: LayerId, summary: Option<Summary>| {
        layers.entry(id).or_insert_with(|| Layer::found(home, id, summary, lost.contains(&id))).clone()
    };
    let mut saved = HashMap::new();
    let mut unreadable = Vec::new();
    for (name, path) in manifests {
        let Some(key) = key_of(&name) else { continue };
        match Manifest::read(&path) {
            Ok(manifest) => {
                let named =
                    manifest.layers().map(|record| handle(record.id, Some(record.summary()))).collect();
                saved.insert(key, Pins::new(named));
            }
            Err(error) => {
                tracing::warn!("{error}; no layer from before this start is deleted while it is there");
                unreadable.push(key);
            }
        }
    }
    for layer in saved.values().flat_map(Pins::layers).filter(|layer| home.pending_path(layer.id()).exists())
    {
        layer.request_sync();
    }
    let all: Vec<Layer> = on_disk.iter().map(|&id| handle(id, None)).collect();
    for layer in &all {
        match Stub::read(layer.path()) {
            Ok(stub) => layer.recall(stub),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
            Err(error) => tracing::error!("layer {}: {error}", layer.path().display()),
        }
    }
    saved.extend(unreadable.into_iter().map(|key| (key, Pins::new(all.clone()))));
    *lock(&home.unclaimed) = Some(pending);
    Ok((saved, Leftovers { layers: Some(Pins::new(all)), devices: Vec::new() }))
}

pub fn list(dir: &Path) -> Result<Vec<(String, PathBuf)>> {
    let entries =
        fs::read_dir(dir).and_then(Iterator::collect::<Result<Vec<_>, _>>).map_err(failed("list", dir))?;
    Ok(entries.iter().map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path())).collect())
}
