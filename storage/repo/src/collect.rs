//! Deleting the layers that no manifest names and no node holds.
//!
//! Each side writes before it reads, so at least one of them sees the other. A collection announces its
//! choice in a *sweep*, looks again at what is used, and only then deletes. A writer takes its holds, and
//! then uploads and publishes only if no sweep names its layers. A reader takes its holds, and then sees
//! that the manifest is still there.
//!
//! The second look reads the holds, the manifests, and the holds again. That finds a layer that passes
//! meanwhile from a writer to its manifest, and one that passes from a manifest to a reader.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use aenv_cache::Remote;
use aenv_common::failpoint::reach;
use aenv_common::{in_parallel, random_hex, since_1970};
use serde::{Deserialize, Serialize};

use crate::holds::HOLDS;
use crate::layers::LAYERS;
use crate::records::RECORDS;
use crate::{Error, Listed, PARALLEL, Repository, Result, VERSION};

const SWEEPS: &str = "sweeps/";
/// A collection deletes nothing later than this after its announcement.
const WORKING_SECONDS: u64 = 600;
/// Writers heed a sweep for this long. The difference allows for slow requests, and clocks that disagree.
const HEEDED_SECONDS: u64 = 1200;
/// No upload takes this long.
const ABANDONED: Duration = Duration::from_secs(24 * 3600);

#[derive(Serialize, Deserialize)]
struct Sweep {
    version: u32,
    /// In seconds since 1970.
    began: u64,
    layers: HashSet<String>,
}

/// What a collection did, or would do.
#[derive(Debug, Default)]
pub struct Collected {
    /// The layers that go.
    pub garbage: Vec<Listed>,
    /// For each node, the layers that no manifest names and that it holds.
    pub held: BTreeMap<String, Held>,
}

/// An amount of layers.
#[derive(Debug, Default)]
pub struct Held {
    /// How many.
    pub layers: usize,
    /// Their size.
    pub bytes: u64,
}

impl Repository {
    /// Collects garbage, beside any other node's work. While a manifest is unreadable, nothing goes.
    pub fn collect(&self, dry_run: bool) -> Result<Collected> {
        let mut garbage = self.list(LAYERS)?;
        let named = self.named_layers()?;
        garbage.retain(|layer| !named.contains(&layer.key));
        garbage.sort();
        let mut held = BTreeMap::<String, Held>::new();
        let holds = self.holds()?;
        for (node, key) in &holds {
            if let Ok(place) = garbage.binary_search_by(|layer| layer.key.cmp(key)) {
                let amount = held.entry(node.clone()).or_default();
                (amount.layers, amount.bytes) = (amount.layers + 1, amount.bytes + garbage[place].bytes);
            }
        }
        let holds: HashSet<_> = holds.into_iter().map(|(_, key)| key).collect();
        garbage.retain(|layer| !holds.contains(&layer.key));
        if dry_run {
            return Ok(Collected { garbage, held });
        }
        reach("collect.chosen");
        if !garbage.is_empty() {
            let key = format!("{SWEEPS}{}", random_hex::<8>());
            garbage = self.sweep(&key, garbage)?;
        }
        for (key, _) in self.sweeps()?.iter().filter(|(_, sweep)| !sweep.is_heeded()) {
            self.delete(key)?;
        }
        self.backend.clear_unfinished(ABANDONED).map_err(self.failed("clear", "unfinished uploads"))?;
        Ok(Collected { garbage, held })
    }

    /// If this fails, the sweep stays until it expires: a deletion that timed out may yet happen.
    fn sweep(&self, key: &str, mut garbage: Vec<Listed>) -> Result<Vec<Listed>> {
        let layers = garbage.iter().map(|layer| layer.key.clone()).collect();
        let sweep = Sweep { version: VERSION, began: since_1970().as_secs(), layers };
        self.put(key, &serde_json::to_vec(&sweep).map_err(|error| self.failed("write", key)(error.into()))?)?;
        reach("collect.announced");
        let mut used: HashSet<String> = self.holds()?.into_iter().map(|(_, key)| key).collect();
        used.extend(self.named_layers()?);
        used.extend(self.holds()?.into_iter().map(|(_, key)| key));
        garbage.retain(|layer| !used.contains(&layer.key));
        reach("collect.confirmed");
        let delete = |layer: Listed| {
            if since_1970().as_secs() > sweep.began + WORKING_SECONDS {
                return Ok(None);
            }
            self.delete(&layer.key)?;
            reach("collect.deleted");
            Ok(Some(layer))
        };
        let deleted = in_parallel(garbage, PARALLEL, delete)?;
        self.delete(key)?;
        Ok(deleted.into_iter().flatten().collect())
    }

    /// Fails if a collection might still delete one of `layers`.
    pub(crate) fn ensure_spared<'a>(&self, layers: impl IntoIterator<Item = &'a Remote>) -> Result<()> {
        let sweeps = self.sweeps()?;
        for layer in layers {
            let key = self.layer_key(layer)?;
            if sweeps.iter().any(|(_, sweep)| sweep.is_heeded() && sweep.layers.contains(&key)) {
                return Err(Error::BeingCollected(key));
            }
        }
        Ok(())
    }

    fn sweeps(&self) -> Result<Vec<(String, Sweep)>> {
        let read = |Listed { key, .. }| Ok(self.read_json(&key)?.map(|sweep| (key, sweep)));
        Ok(in_parallel(self.list(SWEEPS)?, PARALLEL, read)?.into_iter().flatten().collect())
    }

    /// Nodes, with the keys of the layers that they hold.
    pub(crate) fn holds(&self) -> Result<HashSet<(String, String)>> {
        let parse = |hold: &Listed| {
            let (node, name) = hold.key.strip_prefix(HOLDS)?.split_once('/')?;
            Some((node.to_owned(), format!("{LAYERS}{}", name.split_once('.')?.0)))
        };
        Ok(self.list(HOLDS)?.iter().filter_map(parse).collect())
    }

    fn named_layers(&self) -> Result<HashSet<String>> {
        let read = |record: Listed| -> Result<Vec<String>> {
            let manifest = self.manifest_at(&record.key)?.unwrap_or_default();
            manifest.own_layers().map(|layer| self.layer_key(layer)).collect()
        };
        Ok(in_parallel(self.list(RECORDS)?, PARALLEL, read)?.into_iter().flatten().collect())
    }
}

impl Sweep {
    fn is_heeded(&self) -> bool {
        since_1970().as_secs() < self.began.saturating_add(HEEDED_SECONDS)
    }
}
