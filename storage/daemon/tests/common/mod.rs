//! A store with a repository, and layers whose contents follow from a seed.

use std::time::Duration;

use aenv_overlaybd::{LayerWriter, Source};
use aenv_repo::{Manifest, Repository};
use aenv_store::{CacheConfig, Layer, MemoryBacking, RemoteConfig, Snapshot, Store, StoreConfig};

pub struct Node {
    pub store: Store,
    pub dir: tempfile::TempDir,
}

/// Bytes that do not compress.
pub fn noise(seed: u64, kib: usize) -> Vec<u8> {
    let next = |x: &u64| Some(x.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
    let words = std::iter::successors(Some(seed), next).skip(2).take(kib << 8);
    words.flat_map(|word| ((word >> 32) as u32).to_le_bytes()).collect()
}

pub fn contents(layer: &Layer) -> Result<Vec<u8>, Box<dyn std::error::Error>> {
    let mut bytes = vec![0; layer.data_bytes() as usize];
    aenv_overlaybd::Stack::new(vec![layer.reader()?])?.read_into(&mut bytes, 0)?;
    Ok(bytes)
}

impl Node {
    /// One that evicts all that it can.
    pub fn with(repository: &Repository, memory_backing: MemoryBacking, deadline: Duration) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let store = StoreConfig {
            dir: dir.path().join("store"),
            memory_backing,
            storage_binary: "aenv-storage".into(),
        };
        let remote = RemoteConfig {
            repository: repository.clone(),
            origins: aenv_storage::origins(repository.clone(), Default::default()),
            node: "node".into(),
            cache: CacheConfig { dir: dir.path().join("cache"), bytes: 64 << 20, deadline },
            layers_bytes: 0,
            upload_delay: Duration::ZERO,
        };
        Self { store: Store::open_with(store, Some(remote)).unwrap(), dir }
    }

    pub fn layer(&self, seed: u64, kib: usize) -> Layer {
        let pending = self.store.create_layer().unwrap();
        let file = pending.open_writer(false).unwrap();
        let mut writer = LayerWriter::new(&file, 1 << 30).unwrap();
        writer.write(0, &noise(seed, kib)).unwrap();
        writer.seal().unwrap();
        drop(file);
        pending.seal().unwrap().remove(0)
    }

    pub fn publish(&self, id: &str, revision: u64, layers: &[Layer]) -> aenv_store::Result<()> {
        let manifest = Manifest { revision, label: Some("name".into()), ..Manifest::default() };
        self.store.publish("kind", id, manifest, &Snapshot::of_disks(1, 0, vec![layers.to_vec()]))
    }

    pub fn take_up(&self, id: &str) -> Option<Vec<Layer>> {
        Some(self.store.fetch("kind", id).unwrap()?.1.disks.remove(0))
    }
}
