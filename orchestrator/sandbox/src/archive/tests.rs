//! Archives with a repository: replacement nodes, outages, and a process that is killed at every step.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use aenv_overlaybd::{LayerWriter, Source};
use aenv_repo::{Directory, Repository};
use aenv_store::{CacheConfig, Layer, MemoryBacking, RemoteConfig, Snapshot, Store, StoreConfig};
use aenv_test_s3::{Fault, KEY, Server};

use super::{Archive, Durability, Filing};
use crate::blocking;

/// Each record is a byte, and its snapshot is a layer of that byte on one that all share.
struct Rig {
    archive: Archive,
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
            let store = Store::open_with(config, Some(remote)).unwrap();
            let (archive, opened_with) = Archive::open(&dir, "things", store.clone(), None).unwrap();
            Rig { archive, opened_with, base: layer(&store, 0, 255) }
        })
        .await
    }

    async fn add(&self, id: &str, value: u8) {
        let snapshot =
            Snapshot::of_disks(1, 0, vec![vec![self.base.clone(), layer(self.archive.store(), 1, value)]]);
        self.archive.add_as(id, value, snapshot, Filing::Labelled("label".into())).await.unwrap();
    }

    /// The record, once its snapshot has been seen to agree with it.
    async fn value(&self, id: &str) -> Option<u8> {
        let value = self.archive.find(id).await.unwrap()?;
        let stack = self.archive.snapshot(id).await.unwrap().disks.remove(0);
        let read = move || {
            let (layers, mut bytes) =
                (stack.iter().map(|layer| layer.reader().unwrap()).collect(), [0; 8192]);
            aenv_overlaybd::Stack::new(layers).unwrap().read_into(&mut bytes, 0).map(|()| bytes).unwrap()
        };
        assert!(blocking(read).await == [[255; 4096], [value; 4096]].as_flattened());
        Some(value)
    }

    async fn collect(&self) {
        let store = self.archive.store().clone();
        blocking(move || store.collect(false, None)).await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_record_that_never_rests_is_stored_all_the_same() {
    let dir = tempfile::tempdir().unwrap();
    let location = dir.path().join("repository").display().to_string();
    let rig = Rig::open_with(dir.path().join("node"), &location, Duration::from_secs(1)).await;
    let busy = async {
        while repository(&location).manifest("things", "busy").unwrap().is_none() {
            rig.add("busy", 1).await;
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(120), busy).await.expect("each change put its upload off");
    rig.add("busy", 2).await;
    assert!(rig.archive.lag() > Duration::ZERO && rig.archive.durability("busy") == Durability::Local);
    rig.archive.wait_stored("busy").await.unwrap();
    assert_eq!(
        (rig.archive.lag(), rig.archive.stored_copy("busy").await.unwrap()),
        (Duration::ZERO, Some(2))
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn an_outage_delays_uploads_and_deletions_across_a_restart() {
    let (dir, server) = (tempfile::tempdir().unwrap(), blocking(Server::start).await.unwrap());
    let url = server.url("127.0.0.1", "outage");
    let open = |name: &str| Rig::open(dir.path().join(name), &url);
    let rig = open("node").await;
    rig.add("deleted", 1).await;
    assert_eq!(rig.archive.durability("deleted"), Durability::Local);
    rig.archive.wait_stored("deleted").await.unwrap();
    assert_eq!(rig.archive.durability("deleted"), Durability::Stored);
    drop(rig);

    server.set_rule(|_, _| Fault::Absent);
    let rig = open("node").await;
    rig.add("kept", 2).await;
    rig.archive.remove("deleted").await.unwrap();
    let error = rig.archive.wait_stored("kept").await.unwrap_err().to_string();
    assert!(error.contains("not stored") && error.contains("s3://aenv/"), "{error}");
    assert_eq!((rig.value("kept").await, rig.value("deleted").await), (Some(2), None));
    assert!(rig.archive.find::<u8>("unknown").await.is_err(), "it might exist");
    drop(rig);

    let rig = open("node").await;
    assert_eq!(rig.archive.durability("kept"), Durability::Local);
    server.set_rule(|_, _| Fault::None);
    while rig.archive.wait_all_stored().await.is_err() {}
    let (replacement, stranger) = (open("new/node").await, open("stranger").await);
    assert_eq!((&replacement.opened_with[..], &stranger.opened_with[..]), (&[2][..], &[][..]));
    assert_eq!(stranger.archive.find_labelled::<u8>("label").await.unwrap(), [2]);
    assert_eq!(
        (stranger.value("kept").await, stranger.archive.durability("kept")),
        (Some(2), Durability::Stored)
    );
}

/// Says what it is about to do, and what has been acknowledged, until it is killed.
async fn work_until_killed(dir: &Path, location: &str) {
    let rig = Rig::open(dir.join("node"), location).await;
    for value in 1..=250u8 {
        let id = format!("id{}", value % 2);
        println!("\n@ {id} trying {value}");
        rig.add(&id, value).await;
        println!("@ {id} local {value}");
        rig.archive.wait_stored(&id).await.unwrap();
        println!("@ {id} stored {value}");
        if value % 3 == 0 {
            println!("@ {id} trying 0");
            rig.archive.remove(&id).await.unwrap();
            println!("@ {id} local 0");
            rig.archive.wait_all_stored().await.unwrap();
            println!("@ {id} stored 0");
            rig.collect().await;
        }
    }
}

/// Kills a worker at a fail point, or else after so many of its lines.
async fn kill_and_examine(dir: &Path, location: &str, point: Option<&str>, lines: usize) {
    fs::create_dir_all(dir).unwrap();
    point.inspect(|point| fs::write(dir.join(point), "kill").unwrap());
    let mut worker = Command::new(std::env::current_exe().unwrap())
        .args(["--nocapture", "killed_at_any_step"])
        .envs([("AENV_FAILPOINTS", dir.to_str().unwrap()), ("AENV_TEST_WORKER", location)])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    // What each ID may hold on its node, and in the repository; 0 for nothing.
    let mut allowed = BTreeMap::<String, [Vec<u8>; 2]>::new();
    let said = BufReader::new(worker.stdout.take().unwrap()).lines().map(Result::unwrap);
    for (count, line) in said.filter(|line| line.starts_with('@')).enumerate() {
        let [_, id, state, value] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
        let ([local, stored], value) =
            (allowed.entry(id.into()).or_insert([vec![0], vec![0]]), value.parse().unwrap());
        match state {
            "trying" => [local, stored].into_iter().for_each(|values| values.push(value)),
            "local" => *local = vec![value],
            _ => *stored = vec![value],
        }
        if count == lines {
            std::thread::sleep(Duration::from_micros(crate::now().timestamp_subsec_micros() as u64 % 9000));
            worker.kill().unwrap();
        }
    }
    assert_eq!(worker.wait().unwrap().code(), None, "{point:?} was not reached");

    let (whole, stranger) = (repository(location), Rig::open(dir.join("stranger"), location).await);
    assert!(blocking(move || whole.check()).await.unwrap().damage.is_empty(), "{point:?}");
    for (id, [_, stored]) in &allowed {
        assert!(stored.contains(&stranger.value(id).await.unwrap_or(0)), "{id} at {point:?}");
    }
    let (node, later) =
        (Rig::open(dir.join("node"), location).await, Rig::open(dir.join("later"), location).await);
    while node.archive.wait_all_stored().await.inspect_err(|error| eprintln!("{error}")).is_err() {}
    node.collect().await;
    for (id, [local, _]) in &allowed {
        let value = node.value(id).await;
        assert!(local.contains(&value.unwrap_or(0)) && later.value(id).await == value, "{id} at {point:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_acknowledged_is_lost_by_a_process_killed_at_any_step() {
    if let (Ok(dir), Ok(location)) = (std::env::var("AENV_FAILPOINTS"), std::env::var("AENV_TEST_WORKER")) {
        return work_until_killed(Path::new(&dir), &location).await;
    }
    let points = "archive.pinned upload.begun upload.packed upload.held upload.sent upload.noted upload.labelled \
        upload.published withdraw.begun withdraw.deleted collect.chosen collect.announced collect.confirmed \
        collect.deleted";
    let (dir, server) = (tempfile::tempdir().unwrap(), blocking(Server::start).await.unwrap());
    let at_points = points.split(' ').map(|point| (Some(point), usize::MAX));
    for (round, (point, lines)) in at_points.chain((0..20).step_by(2).map(|lines| (None, lines))).enumerate()
    {
        let dir = dir.path().join(round.to_string());
        kill_and_examine(&dir.join("d"), dir.join("repository").to_str().unwrap(), point, lines).await;
        kill_and_examine(&dir.join("s"), &server.url("127.0.0.1", &round.to_string()), point, lines).await;
    }
    let location = dir.path().join("drafted");
    kill_and_examine(dir.path(), location.to_str().unwrap(), Some("directory.drafted"), usize::MAX).await;
}

/// Every later release must open these files.
#[tokio::test(flavor = "multi_thread")]
async fn a_repository_and_a_node_of_version_1_open() {
    let dir = tempfile::tempdir().unwrap();
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/stored-v1/.");
    assert!(Command::new("cp").args(["-r", fixture]).arg(dir.path()).status().unwrap().success());
    let location = dir.path().join("repository").display().to_string();
    for name in ["node", "stranger"] {
        let rig = Rig::open(dir.path().join(name), &location).await;
        rig.collect().await;
        assert_eq!(rig.opened_with.len(), usize::from(name == "node"));
        assert_eq!(rig.archive.find_labelled::<u8>("label").await.unwrap(), [7]);
        assert_eq!((rig.value("id").await, rig.archive.durability("id")), (Some(7), Durability::Stored));
    }
    assert!(repository(&location).check().unwrap().damage.is_empty());
    assert!(repository(&location).backend().list("sweeps/").unwrap().is_empty());
}
