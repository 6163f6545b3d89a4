//! A catalog with a real store and repository, whose paused sandboxes are single bytes.

mod crashes;
mod damage;
mod migration;
mod replication;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use aenv_common::blocking;
use aenv_overlaybd::{LayerWriter, Source};
use aenv_repo::{Directory, Repository};
use aenv_store::{CacheConfig, Layer, MemoryBacking, RemoteConfig, Snapshot, Store, StoreConfig};
use aenv_test_support::s3::{Fault, KEY, Server};

use crate::record_file::Replication;
use crate::{Catalog, Durability};

/// Each record is a byte, and its snapshot is a layer of that byte on one that all share.
struct Rig {
    catalog: Arc<Catalog>,
    opened_with: Vec<u8>,
    base: Layer,
}

fn repository(location: &str) -> Repository {
    match aenv_s3::S3::new(location) {
        Ok(s3) => Repository::new(location, s3.with_key(KEY.0, KEY.1)),
        Err(_) => Repository::new(location, Directory::new(location.into())),
    }
}

fn layer(store: &Store, page: u64, value: u8) -> Layer {
    let pending = store.create_layer().unwrap();
    let file = pending.open_writer(false).unwrap();
    let mut writer = LayerWriter::new(&file, 8192).unwrap();
    writer.write(page * 4096, &[value; 4096]).unwrap();
    writer.seal().unwrap();
    drop(file);
    pending.seal().unwrap().remove(0)
}

impl Rig {
    /// The node is named like its directory.
    async fn open(dir: PathBuf, location: &str) -> Rig {
        Rig::open_with(dir, location, Duration::from_secs(3600)).await
    }

    async fn open_with(dir: PathBuf, location: &str, upload_delay: Duration) -> Rig {
        let (repository, origin) = (repository(location), repository(location));
        let remote = RemoteConfig {
            repository,
            origins: Arc::new(move |layer| origin.origin(layer)),
            node: dir.file_name().unwrap().display().to_string(),
            cache: CacheConfig { dir: dir.join("cache"), bytes: 0, deadline: Duration::from_secs(1) },
            layers_bytes: 0,
            upload_delay,
        };
        let config = StoreConfig {
            dir: dir.join("store"),
            memory_backing: MemoryBacking::Files,
            storage_binary: "".into(),
        };
        blocking(move || {
            let store = Store::open_unswept(config, Some(remote)).unwrap();
            let (catalog, opened_with) = Catalog::open(&dir, store.clone(), None).unwrap();
            store.sweep();
            Rig { catalog, opened_with, base: layer(&store, 0, 255) }
        })
        .await
    }

    async fn add(&self, id: &str, value: u8) {
        let snapshot =
            Snapshot::of_disks(1, 0, vec![vec![self.base.clone(), layer(self.catalog.store(), 1, value)]]);
        self.catalog
            .paused
            .put_as(id, &value, snapshot, Replication::Labelled("label".into()))
            .await
            .unwrap();
    }

    /// The record, once its snapshot has been seen to agree with it.
    async fn value(&self, id: &str) -> Option<u8> {
        let value = self.catalog.paused.find(id).await.unwrap()?;
        let stack = self.catalog.paused.snapshot(id).await.unwrap().disks.remove(0);
        let read = move || {
            let (layers, mut bytes) =
                (stack.iter().map(|layer| layer.reader().unwrap()).collect(), [0; 8192]);
            aenv_overlaybd::Stack::new(layers).unwrap().read_into(&mut bytes, 0).map(|()| bytes).unwrap()
        };
        assert!(blocking(read).await == [[255; 4096], [value; 4096]].as_flattened());
        Some(value)
    }

    async fn collect(&self) {
        self.catalog.collect(false, None).await.unwrap();
    }
}

/// This test program, to run the test `name` in, until it reaches the step `point` and does what `action` says.
fn worker(name: &str, dir: &Path, armed: Option<(&str, &str)>) -> Command {
    fs::create_dir_all(dir).unwrap();
    armed.inspect(|(point, action)| fs::write(dir.join(point), action).unwrap());
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--nocapture", name]).env("AENV_FAILPOINTS", dir).stdout(Stdio::piped());
    command
}

/// In such a program: its directory.
fn worker_dir() -> Option<PathBuf> {
    std::env::var_os("AENV_FAILPOINTS").map(PathBuf::from)
}
