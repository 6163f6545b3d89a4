//! Guest memory as private mappings of a stack of layers.

mod patch;
mod plan;
mod sources;
mod view_file;

use std::any::Any;
use std::collections::BTreeSet;
use std::fs::File;
use std::sync::{Arc, Mutex, Weak};

use aenv_common::{in_parallel, lock};
use aenv_overlaybd::{LayerIndex, PAGE, flatten};

pub use self::patch::MemoryPatch;
use self::plan::{BUDGET, Plan};
use self::sources::{Devices, Sources};
use crate::MemoryBacking;
use crate::error::in_layer;
use crate::layer::StoreDir;
use crate::layer::ids;
use crate::{Layer, LayerId, Result, Stack, StoreConfig};

/// One range of guest memory. Everything is page-aligned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mapping {
    /// Where it begins in guest memory.
    pub offset: u64,
    /// Its length.
    pub len: u64,
    /// An index into [`MemoryMap::sources`] and the offset there; `None` for zeros.
    pub source: Option<(usize, u64)>,
}

/// How to map a stack. Keep it for as long as the mappings exist.
#[derive(Debug, Default)]
pub struct MemoryMap {
    /// Read-only files or devices.
    pub sources: Vec<File>,
    /// To be applied over anonymous memory, with `MAP_PRIVATE | MAP_FIXED`.
    pub mappings: Vec<Mapping>,
    watchers: Mutex<Vec<Box<dyn Any + Send>>>,
    devices: Vec<Arc<aenv_ublk::Device>>,
    /// A device is recovered from its layers' files.
    _stack: Stack,
}

impl MemoryMap {
    /// Keeps `watcher` until the map is dropped, which tells someone who must not keep the map when that is.
    pub fn drop_along(&self, watcher: impl Any + Send) {
        lock(&self.watchers).push(Box::new(watcher));
    }
}

/// A stack's plan, which lasts as long as its top layer, and its map, which lasts while it is used.
pub struct Cached {
    of: Vec<LayerId>,
    plan: Plan,
    map: Weak<MemoryMap>,
}

pub struct Mapper {
    sources: Sources,
}

impl Mapper {
    /// Also gives the devices that an earlier process left.
    pub fn start(root: &Arc<StoreDir>, config: &StoreConfig) -> Result<(Self, Devices)> {
        Sources::start(root, config).map(|(sources, devices)| (Self { sources }, devices))
    }

    /// Whether a map of `stack` is in use, so that [`Self::map`] has next to nothing to do. It never waits.
    pub fn is_mapped(&self, stack: &[Layer]) -> bool {
        let slot = stack.last().and_then(|top| top.derived().memory.try_lock().ok());
        let cached = slot.as_deref().and_then(|slot| slot.as_ref()?.downcast_ref::<Cached>());
        cached.is_some_and(|cached| cached.map.strong_count() > 0 && cached.of == ids(stack))
    }

    pub fn map(&self, stack: &[Layer]) -> Result<Arc<MemoryMap>> {
        let Some(top) = stack.last() else { return Ok(Arc::default()) };
        let indexes = stack.iter().map(Layer::index).collect::<Result<Vec<_>>>()?;
        let mut slot = lock(&top.derived().memory);
        let earlier = slot.take().and_then(|cached| cached.downcast::<Cached>().ok());
        let mut cached = match earlier.filter(|cached| cached.of == ids(stack)) {
            Some(cached) => cached,
            None => Box::new(Cached { of: ids(stack), plan: plan(stack, &indexes)?, map: Weak::new() }),
        };
        let map = cached.map.upgrade().map_or_else(|| self.open(stack, &cached.plan).map(Arc::new), Ok)?;
        cached.map = Arc::downgrade(&map);
        *slot = Some(cached);
        Ok(map)
    }

    /// Opens the sources that the plan uses, and no others.
    fn open(&self, stack: &[Layer], plan: &Plan) -> Result<MemoryMap> {
        let mut map =
            MemoryMap { mappings: plan.mappings.clone(), _stack: stack.to_vec(), ..MemoryMap::default() };
        let used = BTreeSet::from_iter(plan.mappings.iter().filter_map(|mapping| Some(mapping.source?.0)));
        let is_slow =
            |source: &&usize| stack.get(**source).is_none_or(|layer| self.sources.lacks_device(layer));
        let open = |&source: &usize| match stack.get(source) {
            Some(layer) => self.sources.layer(layer),
            None => self.sources.view(stack, &plan.in_view),
        };
        let threads = used.iter().filter(is_slow).count().min(aenv_ublk::AT_ONCE);
        let mut places = vec![(0, 0); stack.len() + 1];
        for (&source, opened) in used.iter().zip(in_parallel(&used, threads, open)?) {
            places[source] = (map.sources.len(), opened.start);
            map.sources.push(opened.file);
            map.devices.extend(opened.device);
        }
        for (source, offset) in map.mappings.iter_mut().filter_map(|mapping| mapping.source.as_mut()) {
            (*source, *offset) = (places[*source].0, places[*source].1 + *offset);
        }
        Ok(map)
    }
}

fn plan(stack: &[Layer], indexes: &[Arc<LayerIndex>]) -> Result<Plan> {
    for (layer, index) in stack.iter().zip(indexes) {
        if index
            .extents()
            .iter()
            .any(|extent| (extent.offset | extent.len | extent.data.unwrap_or(0)) % PAGE != 0)
        {
            let problem = "it holds memory that is not in whole, aligned pages".into();
            return Err(in_layer(layer.path())(aenv_overlaybd::Error::Corrupt(problem)));
        }
    }
    Ok(Plan::new(flatten(&indexes.iter().map(Arc::as_ref).collect::<Vec<_>>()), stack.len(), BUDGET))
}
