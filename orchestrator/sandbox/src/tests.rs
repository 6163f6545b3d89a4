//! A node with a real store and fake machines: failures, abandoned calls, races and restarts.

mod adoption;
mod checkpoints;
mod cluster;
mod images;
mod limits;
mod races;
mod released;
mod rewinds;
mod safety;
mod volumes;

use std::fs;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aenv_catalog::{
    Durability, Entry, Error as CatalogError, Kind, RecordDir, SnapshotRecord, Volume, VolumeMode,
    VolumeRecord, VolumeUser,
};
use aenv_common::lock;
use aenv_store::{MemoryBacking, RemoteConfig, Scope, Store, StoreConfig};
use aenv_types::{Drive, Egress, GuestSetup, Name, Secret, Size, SizeRequest};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::machine::{Fault, Guest, Host};
use crate::*;

const CONNECT: Connect = Connect {
    ttl: 600,
    reboot: false,
    size: SizeRequest { vcpus: None, memory_mib: None },
    auto_pause: None,
};

struct Rig {
    node: Node,
    host: Host,
    store: Store,
    config: Config,
    _dir: tempfile::TempDir,
}

fn new_sandbox() -> NewSandbox {
    NewSandbox {
        template: "base".into(),
        image: None,
        size: SizeRequest::default(),
        ttl: 600,
        on_timeout: OnTimeout::Kill,
        auto_resume: false,
        idle_timeout: None,
        retention: None,
        checkpoints: CheckpointPolicy::default(),
        metadata: Default::default(),
        env: Default::default(),
        ingress: Ingress { access_token: Some(Secret::generate()), ..Ingress::default() },
        is_public: None,
        egress: Egress::default(),
        extension_params: None,
        drives: Vec::new(),
        volumes: Vec::new(),
    }
}

async fn eventually(mut holds: impl FnMut() -> bool) {
    let wait = async {
        while !holds() {
            sleep(Duration::from_millis(2)).await;
        }
    };
    timeout(Duration::from_secs(60), wait).await.expect("it never came about");
}

fn is_paused(sandbox: &Sandbox) -> bool {
    matches!(sandbox.record().lifecycle.state, State::Paused { .. })
}

impl Rig {
    async fn new() -> Rig {
        Rig::with(None, None, Host::default()).await
    }

    async fn with(
        remote: Option<RemoteConfig>,
        member: Option<Arc<aenv_cluster::Member>>,
        host: Host,
    ) -> Rig {
        Rig::in_dir(tempfile::tempdir().unwrap(), remote, member, host).await
    }

    async fn in_dir(
        dir: tempfile::TempDir,
        remote: Option<RemoteConfig>,
        member: Option<Arc<aenv_cluster::Member>>,
        host: Host,
    ) -> Rig {
        let (raw, base_disk) = (dir.path().join("raw"), dir.path().join("disk"));
        fs::write(&raw, [1; 4096]).unwrap();
        let layer = fs::File::options().read(true).write(true).create_new(true).open(&base_disk).unwrap();
        aenv_overlaybd::import_raw(&fs::File::open(&raw).unwrap(), &layer).unwrap();
        let config = Config {
            data_dir: dir.path().into(),
            kernel: raw,
            initramfs: None,
            modules: None,
            base_disk,
            default_size: Size::new(1, 256).unwrap(),
            max_size: Size::new(4, 4096).unwrap(),
            max_running: Some(8),
            open_files: None,
            memory_reserve: Some(0),
            disk_reserve: Some(0),
            guest_timeout: Duration::from_secs(600),
            io_limits: Default::default(),
            warm_pool: 0,
            network: None,
            hooks: None,
            cpu_baseline: None,
            member,
        };
        let store = StoreConfig {
            dir: dir.path().join("store"),
            memory_backing: MemoryBacking::Files,
            storage_binary: "".into(),
        };
        let store = Store::open_unswept(store, remote).unwrap();
        let node = Node::open(config.clone(), store.clone(), host.clone()).await.unwrap();
        Rig { node, host, store, config, _dir: dir }
    }

    async fn restart(&mut self) {
        assert!(self.node.shut_down().await.is_empty());
        self.node = Node::open(self.config.clone(), self.store.clone(), self.host.clone()).await.unwrap();
    }

    async fn create(&self, new: NewSandbox) -> Result<Sandbox> {
        self.node.create(new, &mut Timings::start()).await
    }

    async fn holding(&self, value: u8) -> Sandbox {
        let sandbox = self.create(new_sandbox()).await.unwrap();
        lock(&self.guest(&sandbox)).value = value;
        sandbox
    }

    fn guest(&self, sandbox: &Sandbox) -> Arc<Mutex<Guest>> {
        let mut guests = self.host.guests();
        guests.retain(|guest| lock(guest).identity.sandbox_id == sandbox.record().id);
        assert_eq!(guests.len(), 1);
        guests.remove(0)
    }

    /// The value of a sandbox, which must be running and not frozen.
    fn value(&self, sandbox: &Sandbox) -> u8 {
        let guest = self.guest(sandbox);
        assert!(!is_paused(sandbox) && !lock(&guest).is_frozen);
        lock(&guest).value
    }

    fn inject(&self, fault: impl Into<Option<Fault>>) {
        lock(&self.host.0).fault = fault.into();
    }

    /// Makes every write of a record fail, as a full disk would, while `work` runs.
    async fn without_dir<T>(&self, name: &str, work: impl Future<Output = T>) -> T {
        let (dir, away) = (self.config.data_dir.join(name), self.config.data_dir.join("away"));
        fs::rename(&dir, &away).unwrap();
        let result = work.await;
        fs::rename(away, dir).unwrap();
        result
    }

    /// The kind and ID of each record on the disk.
    fn records(&self) -> Vec<String> {
        let of_kind = |kind: &'static str| {
            let files = fs::read_dir(self.config.data_dir.join("catalog").join(kind)).unwrap();
            files.filter_map(move |file| {
                Some(format!("{kind}/{}", file.ok()?.file_name().to_str()?.strip_suffix(".record")?))
            })
        };
        ["snapshots", "paused", "volumes"].into_iter().flat_map(of_kind).collect()
    }

    async fn assert_only_base_is_left(&self) {
        eventually(|| self.host.guests().is_empty() && self.node.counts().guests == 0).await;
        eventually(|| self.records().len() == 1 && self.node.sandboxes().is_empty()).await;
        assert_eq!(fs::read_dir(self.config.data_dir.join("catalog/paused")).unwrap().count(), 0);
    }
}

#[tokio::test]
async fn a_failed_operation_leaves_a_running_sandbox_as_it_was() {
    let rig = Rig::new().await;
    let sandbox = rig.holding(7).await;
    let (before, base) = (sandbox.record().lifecycle, rig.node.snapshots().resolve("base").unwrap());

    assert!(rig.without_dir("catalog/paused", sandbox.pause(Scope::Full, false)).await.is_err());
    assert!(rig.without_dir("catalog/snapshots", sandbox.snapshot(None, Scope::Full)).await.is_err());
    rig.inject(Fault::Capture);
    assert!(sandbox.pause(Scope::Full, false).await.is_err());
    assert!(rig.node.fork(&sandbox, 2, 0, 60).await.is_err());
    rig.inject(Fault::Refusal);
    assert!(sandbox.pause(Scope::DiskOnly, false).await.is_err());
    assert!(sandbox.rewind(base.clone(), Rewind::default()).await.is_err());
    rig.inject(Fault::Start);
    assert!(sandbox.rewind(base, Rewind { ttl: Some(1), volumes: false }).await.is_err());
    assert!(rig.node.fork(&sandbox, 2, 0, 60).await.unwrap().0.iter().all(Result::is_err));

    assert_eq!((rig.value(&sandbox), sandbox.record().lifecycle), (7, before));
    assert!(sandbox.client(false).await.is_ok());
    sandbox.kill().await.unwrap();
    rig.assert_only_base_is_left().await;
}

#[tokio::test]
async fn a_failed_resume_leaves_the_sandbox_paused_and_whole() {
    let rig = Rig::new().await;
    let sandbox = rig.holding(7).await;
    sandbox.pause(Scope::Full, false).await.unwrap();
    for fault in [Fault::Start, Fault::Refusal] {
        rig.inject(fault);
        assert!(sandbox.connect(Connect { reboot: true, ..CONNECT }).await.is_err());
        assert!(is_paused(&sandbox) && rig.host.guests().is_empty());
        assert!(matches!(sandbox.client(true).await, Err(Error::Paused(_))));
    }
    rig.inject(None);
    assert!(sandbox.connect(CONNECT).await.unwrap().resumed);
    assert!(!sandbox.connect(CONNECT).await.unwrap().resumed);
    assert_eq!(rig.value(&sandbox), 7);
}

#[tokio::test]
async fn a_sandbox_that_cannot_be_paused_at_its_deadline_runs_on() {
    let rig = Rig::new().await;
    let sandbox =
        rig.create(NewSandbox { on_timeout: OnTimeout::Pause(Scope::Full), ..new_sandbox() }).await.unwrap();
    rig.inject(Fault::Capture);
    sandbox.set_timeout(0).await.unwrap();
    eventually(|| sandbox.shared.log.entries().iter().any(|entry| entry.level == Level::Warn)).await;
    assert_eq!(rig.value(&sandbox), 0);
    rig.inject(None);
    sandbox.set_timeout(0).await.unwrap();
    eventually(|| is_paused(&sandbox)).await;
}

#[tokio::test]
async fn an_idle_sandbox_sleeps_until_traffic_comes_and_keeps_its_deadline() {
    let rig = Rig::new().await;
    let sandbox = rig.create(NewSandbox { idle_timeout: Some(1), ..new_sandbox() }).await.unwrap();
    let (client, deadline) = (sandbox.client(true).await.unwrap(), sandbox.record().lifecycle.deadline());
    lock(&rig.guest(&sandbox)).value = 6;
    sleep(Duration::from_millis(1500)).await;
    assert!(!is_paused(&sandbox));
    drop(client);
    eventually(|| is_paused(&sandbox)).await;

    let client = sandbox.client(true).await.unwrap();
    assert_eq!((rig.value(&sandbox), sandbox.record().lifecycle.deadline()), (6, deadline));
    drop(client);
    eventually(|| is_paused(&sandbox)).await;
    sandbox.set_timeout(0).await.unwrap();
    rig.assert_only_base_is_left().await;
}

#[tokio::test]
async fn abandoned_calls_strand_nothing() {
    let rig = Rig::new().await;
    let parent = rig.holding(1).await;
    rig.inject(Fault::Silence);
    tokio::select! {
        _ = rig.create(new_sandbox()) => unreachable!(),
        _ = rig.node.fork(&parent, 3, 0, 60) => unreachable!(),
        () = eventually(|| rig.host.guests().len() == 5) => {}
    }
    eventually(|| rig.host.guests().len() == 1).await;
    rig.inject(None);
    // Each is polled once, which sends it, and is then dropped.
    tokio::select! {
        biased;
        _ = parent.snapshot(None, Scope::Full) => unreachable!(),
        _ = parent.pause(Scope::Full, false) => unreachable!(),
        () = async {} => {}
    }
    eventually(|| is_paused(&parent)).await;
    parent.kill().await.unwrap();
    rig.assert_only_base_is_left().await;
}

#[tokio::test]
async fn a_kill_does_not_wait_for_a_silent_guest() {
    let rig = Rig::new().await;
    let sandbox = rig.holding(1).await;
    sandbox.pause(Scope::Full, false).await.unwrap();
    rig.inject(Fault::Silence);
    let kill = async {
        eventually(|| rig.host.guests().len() == 1).await;
        sandbox.kill().await
    };
    let (resumed, killed) = tokio::join!(sandbox.connect(CONNECT), kill);
    assert!(matches!(resumed, Err(Error::NoSandbox { .. })) && killed.is_ok());
    rig.assert_only_base_is_left().await;
}

#[tokio::test]
async fn a_call_that_gave_way_to_a_kill_is_not_told_gone_if_that_fails() {
    let rig = Rig::new().await;
    let sandbox = rig.holding(1).await;
    sandbox.pause(Scope::Full, false).await.unwrap();
    rig.inject(Fault::Silence);
    let kill = async {
        eventually(|| rig.host.guests().len() == 1).await;
        // A directory cannot be removed as a file.
        let record = rig.config.data_dir.join(format!("catalog/paused/{}.record", sandbox.record().id));
        fs::remove_file(&record).and_then(|()| fs::create_dir(&record)).unwrap();
        sandbox.kill().await
    };
    let (resumed, killed) = tokio::join!(sandbox.connect(CONNECT), kill);
    assert!(matches!(resumed, Err(Error::CutShort)) && killed.is_err() && is_paused(&sandbox));
}

#[tokio::test]
async fn a_fork_captures_once_and_fills_the_room_that_there_is() {
    let rig = Rig::new().await;
    let parent = rig.holding(5).await;
    let captures = lock(&rig.host.0).captures;
    let (results, _) = rig.node.fork(&parent, 10, 0, 60).await.unwrap();
    assert_eq!(lock(&rig.host.0).captures, captures + 1);
    assert_eq!(results.iter().filter(|result| matches!(result, Err(Error::Full(_)))).count(), 3);
    let mut tokens = std::collections::HashSet::new();
    for sandbox in results.iter().flatten().chain([&parent]) {
        assert_eq!(rig.value(sandbox), 5);
        assert!(tokens.insert(lock(&rig.guest(sandbox)).identity.access_token.clone().unwrap()));
    }
    assert_eq!(tokens.len(), 8);
    assert!(matches!(rig.create(new_sandbox()).await, Err(Error::Full(_))));
    // A full node can still rewind.
    parent.rewind(rig.node.snapshots().resolve("base").unwrap(), Rewind::default()).await.unwrap();
    assert_eq!(rig.value(&parent), 0);
}

#[tokio::test]
async fn a_burst_at_a_new_size_boots_once() {
    let rig = Rig::new().await;
    let large =
        || rig.create(NewSandbox { size: SizeRequest { vcpus: Some(2), memory_mib: None }, ..new_sandbox() });
    let (first, second) = tokio::join!(large(), large());
    for sandbox in [first, second, large().await] {
        assert_eq!(sandbox.unwrap().record().size, Size::new(2, 256).unwrap());
    }
    assert_eq!(lock(&rig.host.0).boots, 2);
}

#[tokio::test]
async fn the_cause_of_a_death_is_kept() {
    let rig = Rig::new().await;
    let (crashing, expiring, forgotten) = (rig.holding(1).await, rig.holding(2).await, rig.holding(3).await);
    lock(&rig.guest(&crashing)).death.send_replace(true);
    expiring.set_timeout(0).await.unwrap();
    forgotten.pause(Scope::Full, false).await.unwrap();
    forgotten.set_retention(Some(0)).await.unwrap();
    rig.assert_only_base_is_left().await;
    for (sandbox, cause) in [(crashing, "Kernel panic"), (expiring, "timeout"), (forgotten, "retention")] {
        assert!(rig.node.sandbox(&sandbox.record().id).err().unwrap().to_string().contains(cause));
        assert!(sandbox.extend(1).await.err().unwrap().to_string().contains(cause));
    }
}

#[tokio::test]
async fn a_restart_keeps_sandboxes_and_snapshots_and_leaves_unreadable_records_alone() {
    let mut rig = Rig::new().await;
    let (kept, newer) = (rig.holding(3).await, rig.holding(4).await);
    let name = || Some(Name::parse("step").unwrap());
    newer.snapshot(name(), Scope::Full).await.unwrap();
    kept.snapshot(name(), Scope::Full).await.unwrap();
    newer.pause(Scope::Full, false).await.unwrap();
    let path = rig.config.data_dir.join(format!("catalog/paused/{}.record", newer.record().id));
    let original = fs::read(&path).unwrap();
    fs::write(&path, [b"AENVRECD\x02", &original[9..]].concat()).unwrap();

    rig.restart().await;
    assert_eq!((rig.node.sandboxes().len(), lock(&rig.host.0).boots), (1, 1));
    assert_eq!(
        rig.value(&rig.create(NewSandbox { template: "step".into(), ..new_sandbox() }).await.unwrap()),
        3
    );
    fs::write(&path, original).unwrap();
    rig.restart().await;
    for (old, value) in [(kept, 3), (newer, 4)] {
        let sandbox = rig.node.sandbox(&old.record().id).unwrap();
        sandbox.connect(CONNECT).await.unwrap();
        let token = lock(&rig.guest(&sandbox)).identity.access_token.clone().unwrap();
        assert!(
            rig.value(&sandbox) == value
                && old.record().ingress.access_token.as_ref().unwrap().matches(token.as_bytes())
        );
    }
}

#[tokio::test]
async fn a_sandbox_whose_record_is_unreadable_can_be_killed() {
    let mut rig = Rig::new().await;
    let id = rig.holding(3).await.pause(Scope::Full, false).await.unwrap().record.id.clone();
    let path = rig.config.data_dir.join(format!("catalog/paused/{id}.record"));
    fs::write(&path, "{").unwrap();
    rig.restart().await;
    let is_pinned = || rig.records().iter().any(|key| key.contains(&id));
    assert!(rig.node.find_sandbox(&id).await.is_err() && is_pinned());
    rig.node.kill(&id).await.unwrap();
    assert!(!path.exists() && !is_pinned());
    assert!(matches!(rig.node.kill(&id).await, Err(Error::NoSandbox { .. })));
}

#[test]
fn records_of_version_1_open() {
    let fixtures = RecordDir::open(concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures").into()).unwrap();
    let paused: Record = fixtures.load("paused-v1").unwrap();
    assert!(paused.lifecycle.wakes_on_traffic() && paused.lifecycle.expires_at().is_some());
    assert_eq!((paused.guest.env["A"].as_str(), paused.egress.allow_internet), ("b", Some(false)));
    assert!(paused.ingress.access_token.unwrap().matches(b"token"));
    let snapshot: SnapshotRecord = fixtures.load("snapshot-v1").unwrap();
    assert_eq!(snapshot.name.unwrap().to_string(), "step:one");
    assert_eq!(
        (snapshot.kind, snapshot.lineage.descent(None).own_bytes),
        (Kind::Snapshot { sandbox_id: paused.id }, 4096)
    );
}

#[tokio::test]
async fn the_tree_has_no_cycle_after_a_rewind_and_closes_over_deletions() {
    let rig = Rig::new().await;
    let parent_of = |sandbox: &Sandbox| rig.node.descent_of_sandbox(&sandbox.record()).parent.unwrap();
    let (sandbox, base) = (rig.holding(1).await, rig.node.snapshots().resolve("base").unwrap());
    let child = rig.node.fork(&sandbox, 1, 0, 60).await.unwrap().0.remove(0).unwrap();
    assert_eq!(parent_of(&child), sandbox.record().id);
    let (snapshot, _) = child.snapshot(None, Scope::Full).await.unwrap();
    sandbox.rewind(snapshot.clone(), Rewind::default()).await.unwrap();
    assert_eq!([parent_of(&sandbox), parent_of(&child)], [snapshot.record.id.as_str(); 2]);
    assert_eq!(rig.node.descent_of_snapshot(&snapshot.record).parent.unwrap(), base.record.id);
    rig.node.delete_snapshot(&snapshot.record.id).await.unwrap();
    assert_eq!(parent_of(&sandbox), base.record.id);
}
