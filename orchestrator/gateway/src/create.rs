//! Placing a new sandbox, and bringing what it needs to its node.

use std::sync::Arc;

use aenv_api::{ApiError, ApiResult, affinity, named_image};
use aenv_cluster::Kind;
use aenv_cluster::wire::{Hint, hash};
use aenv_types::MAX_MOUNTS;
use serde_json::Value;

use crate::Cluster;
use crate::call::{Answer, Call};
use crate::directory::Volume;
use crate::placement::{MOST_ATTEMPTS, Need, full};
use crate::remote::{Remote, Silence};
use crate::sandboxes::hand_over;

/// The volumes that a create names, in E2B's list or in AgentENV's map.
fn mounts(request: &Value) -> Vec<&str> {
    match &request["volumeMounts"] {
        Value::Array(mounts) => mounts.iter().filter_map(|mount| mount["name"].as_str()).collect(),
        Value::Object(mounts) => mounts.values().filter_map(Value::as_str).collect(),
        _ => Vec::new(),
    }
}

/// The snapshots whose disks it mounts.
fn mounted_snapshots(request: &Value) -> Vec<&str> {
    let drives = request["attachedDrives"].as_array().into_iter().flatten().take(MAX_MOUNTS);
    drives.filter_map(|drive| drive["source"]["snapshotID"].as_str()).collect()
}

impl Cluster {
    pub(crate) async fn create(&self, call: &Call) -> ApiResult<Answer> {
        let (image, mounts) = (self.named_image(call), mounts(&call.json));
        let source = image.as_deref().unwrap_or(call.text(&["templateID", "image"]));
        // A node would refuse too, but only after each had been brought to it.
        if mounts.len() > MAX_MOUNTS {
            return Err(ApiError::invalid(format!("a sandbox has at most {MAX_MOUNTS} volumes")));
        }
        let mut volumes: Vec<_> = mounts.iter().filter_map(|name| self.directory.volume(name)).collect();
        let registration = self.home_of(source);
        // Every gateway favours the same node for an image that none has yet, so that a burst pulls it once.
        let is_cached = |node: &Arc<Remote>| node.report().cached.contains(&affinity(source));
        let is_new_image = image.is_some() && !self.directory.nodes_up().iter().any(is_cached);
        let favourite = is_new_image.then(|| self.primary_of(source).ok()).flatten();
        let key = call.headers.get("idempotency-key").filter(|key| !key.is_empty());
        let mut need = Need {
            source: Some(affinity(source)),
            registration: favourite.as_ref().or(registration.as_ref()).map(|node| node.tag),
            key: key.map(|key| hash(&String::from_utf8_lossy(key.as_bytes()))),
            tries_long_shots: true,
            ..Need::default()
        };
        // Moving a volume takes an upload, so its owner is asked first.
        let exclusive = volumes.iter().find(|volume| !volume.about.is_read_only);
        let mut first = exclusive.and_then(|volume| self.directory.node_if_up(volume.node));
        // The same holds for a snapshot, and a checkpoint cannot leave its node at all.
        let snapshots = mounted_snapshots(&call.json);
        first = first.or_else(|| snapshots.iter().find_map(|snapshot| self.home_of(snapshot)));
        for _ in 0..MOST_ATTEMPTS {
            let mut node = first.take().map_or_else(|| self.place(&mut need), Ok)?;
            if !is_cached(&node) && !self.share(source, &node).await {
                // It cannot be stored now, so only its own node can run it.
                node = registration
                    .clone()
                    .filter(|registration| !need.tried.contains(&registration.tag))
                    .ok_or_else(full)?;
            }
            for snapshot in &snapshots {
                if !self.share(snapshot, &node).await {
                    return Err(full());
                }
            }
            let hint = match self.bring(&mut volumes, &node).await {
                Ok(()) => match node.send(call).await {
                    Ok(Answer { hint: Some(hint), .. }) => hint,
                    Err(Silence { is_unsent: true, .. }) => Hint::Full,
                    answer => return Ok(answer?),
                },
                Err(error) if error.hint.as_deref() == Some(&Hint::Moved) => Hint::Moved,
                Err(error) => return Err(error),
            };
            if !need.learn(node.tag, Some(&hint)) {
                volumes.clear();
                for name in &mounts {
                    volumes.extend(self.directory.ask_volume(name).await?);
                }
            }
        }
        Err(full())
    }

    /// The image that a create names in place of a template. The nodes say which key of its metadata may.
    fn named_image(&self, call: &Call) -> Option<String> {
        let metadata = call.json["metadata"].as_object().filter(|metadata| !metadata.is_empty());
        let in_metadata = metadata.and_then(|metadata| {
            let nodes = self.directory.nodes();
            let key = nodes.values().find(|node| node.is_up())?.report().status.image_metadata_key.clone()?;
            metadata.get(&key)?.as_str()
        });
        named_image(call.text(&["templateID"]), in_metadata)
    }

    /// Makes `node` the owner of the exclusive volumes, and has the others stored for it to borrow. It takes
    /// those of a node that is gone by itself.
    async fn bring(&self, volumes: &mut [Arc<Volume>], node: &Remote) -> ApiResult<()> {
        for volume in volumes.iter_mut().filter(|volume| volume.node != node.tag) {
            let Some(owner) = self.directory.node_if_up(volume.node) else { continue };
            if volume.about.is_read_only {
                owner.tell(&Call::get(format!("/volumes/{}?wait=stored", volume.id))).await?;
            } else {
                owner.tell(&hand_over(Kind::Volume, &volume.id, node)).await?;
                Arc::make_mut(volume).node = node.tag;
            }
        }
        Ok(())
    }
}
