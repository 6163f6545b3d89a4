//! The store's dealings with its repository. Every call may wait for the network.

use std::ops::Range;
use std::sync::atomic::Ordering;

use aenv_common::failpoint::reach;
use aenv_common::in_parallel;
use aenv_overlaybd::{PAGE, Place, flatten};
use aenv_repo::{Collected, Repository};

use super::Store;
use crate::LayerNote;
use crate::error::failed;
use crate::manifest::Manifest;
use crate::{Error, Layer, RemoteConfig, Result, Snapshot};

/// A stack of any depth is opened in one round trip.
const LAYERS_AT_ONCE: usize = 256;
/// Of one snapshot's layers. Its own then go up while another upload is at the large ones that all share.
const UPLOADS_AT_ONCE: usize = 4;
/// How much of what a sandbox changed is fetched ahead, beside its working set.
const CHANGES_AHEAD: u64 = 128 << 20;
/// The kernel reads this far around a page, and makes the page wait for all of it.
const READAHEAD: u64 = 128 << 10;

impl Store {
    /// Its repository and bounds, if it has any.
    pub fn remote_config(&self) -> Option<&RemoteConfig> {
        self.0.root.upstream.as_ref().map(|upstream| &upstream.config)
    }

    /// The repository, unless there is none or nothing was ever stored in it.
    pub fn repository(&self) -> Result<Option<&Repository>> {
        let Some(upstream) = &self.0.root.upstream else { return Ok(None) };
        Ok(upstream.confirm_once()?.then_some(&upstream.config.repository))
    }

    /// The repository's identity, which it is given if it has none.
    pub fn repository_identity(&self) -> Result<String> {
        let upstream = self.0.root.upstream()?;
        upstream.config.repository.check_conditional_writes()?;
        if !upstream.confirm()? {
            upstream.config.repository.initialize()?;
            upstream.confirm()?;
        }
        Ok(upstream.identity().unwrap_or_default())
    }

    /// Whether this store has layers in a repository, and so will use no other.
    pub fn is_bound(&self) -> bool {
        self.0.root.upstream.as_ref().is_some_and(|upstream| upstream.is_bound())
    }

    /// Uploads the snapshot's new layers, and then `manifest`, to which it adds the snapshot.
    pub fn publish(
        &self,
        kind: &str,
        id: &str,
        manifest: aenv_repo::Manifest,
        snapshot: &Snapshot,
    ) -> Result<()> {
        let upstream = self.0.root.upstream()?;
        self.repository_identity()?;
        upstream.bind()?;
        let store = |layer: &Layer| Ok::<_, Error>((layer.id().to_string(), layer.store(upstream)?));
        let manifest = aenv_repo::Manifest {
            node: upstream.config.node.clone(),
            layers: in_parallel(snapshot.layers(), UPLOADS_AT_ONCE, store)?.into_iter().collect(),
            snapshot: snapshot.encode().map_err(failed("encode", id.as_ref()))?,
            ..manifest
        };
        upstream.config.repository.publish(kind, id, &manifest)?;
        reach("upload.published");
        Ok(())
    }

    /// A record of the repository, and its snapshot, whose layers this node then holds. No data is fetched.
    pub fn fetch(&self, kind: &str, id: &str) -> Result<Option<(aenv_repo::Manifest, Snapshot)>> {
        let Some(repository) = self.repository()? else { return Ok(None) };
        let (root, upstream) = (&self.0.root, self.0.root.upstream()?);
        let unreadable =
            |problem| aenv_repo::Error::Unreadable { key: format!("records/{kind}/{id}"), problem };
        let mut latest = repository.manifest(kind, id)?;
        while let Some(stored) = latest {
            upstream.bind()?;
            let manifest = Manifest::decode(&stored.snapshot).map_err(unreadable)?;
            let hold = |record: &LayerNote| -> Result<Layer> {
                let remote = stored.layers.get(&record.id.to_string());
                let remote =
                    remote.ok_or_else(|| unreadable(format!("does not say where {} is", record.id)))?;
                let layer = Layer::known_or_new(root, record.id, Some(record.summary()));
                layer.point_to(remote, upstream).map(|()| layer)
            };
            reach("fetch.found");
            let layers = in_parallel(manifest.layers(), LAYERS_AT_ONCE, hold)?;
            // The holds are good only if no collection can have missed both them and the manifest.
            latest = repository.manifest(kind, id)?;
            if latest.as_ref() == Some(&stored) {
                let snapshot = manifest.resolve(&layers);
                let snapshot =
                    snapshot.ok_or_else(|| unreadable("disagrees with this node about a layer".into()))?;
                return Ok(Some((stored, snapshot)));
            }
        }
        Ok(None)
    }

    /// Checks the indexes of a snapshot's layers, and begins to fetch what a start will need.
    pub fn prepare(&self, snapshot: &Snapshot) -> Result<()> {
        let remote = snapshot.layers().filter(|layer| layer.is_remote()).count();
        let indexes = in_parallel(snapshot.layers(), remote.min(LAYERS_AT_ONCE), Layer::index)?;
        if remote == 0 {
            return Ok(());
        }
        let memory = &snapshot.memory;
        let pieces = flatten(&indexes[..memory.len()].iter().map(AsRef::as_ref).collect::<Vec<_>>());
        let mut wanted: Vec<Vec<Range<u64>>> = vec![Vec::new(); memory.len()];
        let set = &snapshot.working_set;
        for &(first, count) in set.read.iter().chain(&set.written) {
            let (start, end) = (u64::from(first) * PAGE, (u64::from(first) + u64::from(count)) * PAGE);
            let touched = pieces[pieces.partition_point(|piece| piece.end() <= start)..].iter();
            for piece in touched.take_while(|piece| piece.offset < end) {
                if let Place::Lower { layer, file_offset } = piece.place {
                    let [from, to] = [start, end]
                        .map(|at| file_offset + at.clamp(piece.offset, piece.end()) - piece.offset);
                    wanted[layer].push(from.saturating_sub(READAHEAD)..to + READAHEAD);
                }
            }
        }
        // The trace was recorded for the template. What the sandbox wrote last, it is likely to use next.
        let mut budget = CHANGES_AHEAD;
        for (layer, wanted) in memory.iter().zip(&mut wanted).skip(1).rev() {
            if let Some(left) = budget.checked_sub(layer.data_bytes()) {
                budget = left;
                wanted.push(0..u64::MAX);
            }
        }
        let prefetch = |(layer, ranges): (&Layer, Vec<_>)| {
            layer.prefetch(ranges);
            Ok(())
        };
        in_parallel(memory.iter().zip(wanted), remote.min(LAYERS_AT_ONCE), prefetch).map(drop)
    }

    /// If the stored layers are over their bound, evicts those that were used least lately. This looks at every
    /// layer, and makes no request.
    pub fn evict(&self) {
        let Some(upstream) = &self.0.root.upstream else { return };
        let (layers, bound) = (self.0.root.known_layers(), upstream.config.layers_bytes);
        let mut evictable: Vec<_> =
            layers.iter().filter_map(|layer| Some((layer.evictable()?, layer))).collect();
        evictable.sort_by_key(|((used, _), _)| *used);
        let mut total: u64 = evictable.iter().map(|((_, bytes), _)| bytes).sum();
        // It leaves some room, or every upload would have to look again.
        let goal = if total > bound { bound - bound / 10 } else { bound };
        for ((_, bytes), layer) in evictable {
            if total > goal {
                layer.evict();
                total -= bytes;
            }
        }
        upstream.spare_bytes.store(bound - total, Ordering::Relaxed);
        layers.iter().for_each(Layer::rest_if_unused);
    }

    /// The same, but only if uploads have used up the room that there was at the last look.
    pub fn evict_if_due(&self) {
        if self
            .0
            .root
            .upstream
            .as_ref()
            .is_some_and(|upstream| upstream.spare_bytes.load(Ordering::Relaxed) == 0)
        {
            self.evict();
        }
    }

    /// The room that chunks of remote layers take; 0 if no storage process says.
    pub fn cache_bytes(&self) -> u64 {
        self.0.root.storage.get().and_then(|storage| storage.cache_bytes().ok()).unwrap_or(0)
    }

    /// Gives up the holds on layers that are no longer used here.
    pub fn release_holds(&self) -> Result<()> {
        match &self.0.root.upstream {
            Some(upstream) if upstream.is_bound() && upstream.confirm_once()? => {
                Ok(upstream.holder.release_surplus()?)
            }
            _ => Ok(()),
        }
    }

    /// Collects the repository's garbage; with `forget`, after dropping all holds of that node.
    pub fn collect(&self, dry_run: bool, forget: Option<&str>) -> Result<Collected> {
        let upstream = self.0.root.upstream()?;
        if forget.is_some_and(|name| name == upstream.holder_name()) {
            return Err(Error::OwnHolds(upstream.holder_name()));
        }
        // A place that is no repository of ours may have other things under the same names.
        if !upstream.confirm()? {
            return Ok(Collected::default());
        }
        self.release_holds()?;
        if let Some(name) = forget.filter(|_| !dry_run) {
            upstream.config.repository.forget_holder(name)?;
        }
        Ok(upstream.config.repository.collect(dry_run)?)
    }
}
