//! Nodes with fake machines, on a real etcd and one repository.
//!
//! A node that is *cut off* here has lost its membership and hears no news, but can still reach both. That
//! is the worst case: its own requests are all that can tell it that it has been replaced.

use std::ops::Deref;

use aenv_cluster::wire::HandOver;
use aenv_cluster::{Etcd, EtcdConfig, Key, Member, Membership, Registration};
use aenv_repo::{Directory, Repository};
use aenv_store::CacheConfig;
use aenv_test_support::etcd::Server;

use super::volumes::drives;
use super::*;

struct Site {
    etcd: Server,
    dir: tempfile::TempDir,
}

struct Peer {
    rig: Rig,
    member: Arc<Member>,
    membership: Option<Membership>,
}

impl Deref for Peer {
    type Target = Rig;

    fn deref(&self) -> &Rig {
        &self.rig
    }
}

async fn until(mut holds: impl AsyncFnMut() -> bool) {
    let wait = async {
        while !holds().await {
            sleep(Duration::from_millis(10)).await;
        }
    };
    timeout(Duration::from_secs(60), wait).await.expect("it never came about");
}

impl Site {
    fn new() -> Site {
        Site { etcd: Server::start().unwrap(), dir: tempfile::tempdir().unwrap() }
    }

    fn repository(&self) -> Repository {
        Repository::new("shared", Directory::new(self.dir.path().join("repository")))
    }

    async fn peer(&self, name: &str, lease: u64) -> Peer {
        let config = EtcdConfig { endpoints: vec![self.etcd.url.clone()], ..EtcdConfig::default() };
        let registration = Registration {
            name: name.into(),
            address: ([127, 0, 0, 1], 1).into(),
            is_peer: false,
            is_inherited: false,
        };
        let (etcd, lease) = (Etcd::new(config).unwrap(), Duration::from_secs(lease));
        let member = Arc::new(Member { etcd, tag: name.parse().unwrap(), registration, lease });
        let (repository, deadline) = (self.repository(), Duration::from_secs(1));
        let remote = RemoteConfig {
            repository: self.repository(),
            origins: Arc::new(move |layer| repository.origin(layer)),
            node: name.into(),
            cache: CacheConfig { dir: self.dir.path().join(name), bytes: 0, deadline },
            layers_bytes: u64::MAX,
            upload_delay: Duration::from_secs(3600),
        };
        let rig = Rig::with(Some(remote), Some(member.clone()), Host::default()).await;
        let mut peer = Peer { rig, member, membership: None };
        peer.join().await;
        peer
    }

    /// Their leases are so long that neither takes anything up unasked.
    async fn pair(&self) -> (Peer, Peer) {
        (self.peer("aaaa", 600).await, self.peer("bbbb", 600).await)
    }
}

impl Peer {
    async fn join(&mut self) {
        self.membership = self.node.join();
        until(async || matches!(self.member.is_present(self.member.tag).await, Ok(Some(true)))).await;
    }

    async fn cut_off(&mut self) {
        self.membership.take().unwrap().leave().await.unwrap();
    }

    fn recipient(&self) -> HandOver {
        HandOver { node: self.member.tag, cpu: self.node.capacity().1.clone() }
    }

    async fn store(&self, sandbox: &Sandbox) -> String {
        sandbox.pause(Scope::Full, false).await.unwrap();
        self.node.wait_paused_stored(&sandbox.record()).await.unwrap();
        sandbox.record().id.clone()
    }

    async fn resume(&self, id: &str) -> Result<Sandbox> {
        let sandbox = self.node.find_sandbox(id).await?;
        sandbox.connect(CONNECT).await.map(|_| sandbox)
    }

    /// Gives a volume new contents, as its holder's capture would.
    async fn write(&self, volume: &str) -> Result<aenv_store::Stack> {
        let attachment =
            self.node.volumes().find(volume).await?.attach(VolumeUser::Sandbox("writer".into()))?;
        let mut disk = attachment.disk().await?;
        let pending = self.store.create_layer().unwrap();
        aenv_overlaybd::import_raw(
            &fs::File::open(&self.config.kernel).unwrap(),
            &pending.open_writer(false).unwrap(),
        )
        .unwrap();
        disk.extend(pending.seal().unwrap());
        attachment.commit(&disk, None).await?;
        Ok(disk)
    }

    async fn top_of(&self, volume: &str) -> aenv_store::LayerId {
        let volume = self.node.volumes().find(volume).await.unwrap();
        self.node.volumes().disk_of(&volume).await.unwrap().last().unwrap().id()
    }
}

fn cause<T>(result: Result<T>) -> Option<Cause> {
    match result.err().unwrap() {
        Error::NoSandbox { cause, .. } => cause,
        other => panic!("{other}"),
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sandbox_moves_back_and_forth_with_its_memory_its_deadline_and_its_volume() {
    let site = Site::new();
    let (a, b) = site.pair().await;
    a.volume("work", VolumeMode::Exclusive).await;
    let mut sandbox = a.mounting("base", &[("/w", "work")]).await.unwrap();
    let (id, deadline) = (sandbox.record().id.clone(), sandbox.record().lifecycle.deadline());
    assert_eq!(cause(b.node.find_sandbox(&id).await), Some(Cause::Moved));
    for (value, (from, to)) in (1..).zip([(&a, &b), (&b, &a), (&a, &b)]) {
        lock(&from.guest(&sandbox)).value = value;
        sandbox.hand_over(to.recipient()).await.unwrap();
        assert!(from.host.guests().is_empty() && from.node.catalog().volumes.all().is_empty());
        // Nobody asks for it: its new node hears of it.
        eventually(|| to.node.sandbox(&id).is_ok_and(|sandbox| !is_paused(&sandbox))).await;
        sandbox = to.node.sandbox(&id).unwrap();
        assert_eq!((to.value(&sandbox), sandbox.record().lifecycle.deadline()), (value, deadline));
        assert_eq!(to.node.catalog().volumes.get("work").unwrap().holders(), std::slice::from_ref(&id));
    }
    sandbox.kill().await.unwrap();
    b.node.volumes().delete("work").await.unwrap();
    until(async || a.member.etcd.list("held/").await.unwrap().0.is_empty()).await;
    for kind in ["paused", "volumes"] {
        eventually(|| site.repository().ids(kind, None).unwrap().is_empty()).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn only_what_is_stored_is_taken_from_a_node_that_is_cut_off() {
    let site = Site::new();
    let (mut a, b) = site.pair().await;
    let [stored, killed, running, local, resumed] =
        [a.holding(1).await, a.holding(2).await, a.holding(3).await, a.holding(4).await, a.holding(5).await];
    let (stored_id, killed_id) = (a.store(&stored).await, a.store(&killed).await);
    local.pause(Scope::Full, false).await.unwrap();
    // Its manifest stays, as if its deletion had been cut off too.
    let resumed_id = a.store(&resumed).await;
    let manifest = site.repository().manifest("paused", &resumed_id).unwrap().unwrap();
    resumed.connect(CONNECT).await.unwrap();
    a.node.catalog().wait_all_stored().await.unwrap();
    site.repository().publish("paused", &resumed_id, &manifest).unwrap();
    local.connect(CONNECT).await.unwrap();
    local.pause(Scope::Full, false).await.unwrap();

    a.cut_off().await;
    for lost in [&running, &local, &resumed] {
        assert_eq!(cause(b.resume(&lost.record().id).await), Some(Cause::Lost));
    }
    let taken = b.resume(&stored_id).await.unwrap();
    b.node.find_sandbox(&killed_id).await.unwrap().kill().await.unwrap();
    until(async || b.member.read(aenv_cluster::Kind::Sandbox, &killed_id).await.unwrap().ownership.is_none())
        .await;
    for stale in [&stored, &killed] {
        assert_eq!(cause(stale.connect(CONNECT).await), Some(Cause::Moved));
    }
    assert_eq!((b.value(&taken), a.host.guests().len()), (1, 2));

    // What was called lost comes back with its node.
    a.join().await;
    local.connect(CONNECT).await.unwrap();
    assert_eq!([&running, &local, &resumed].map(|sandbox| a.value(sandbox)), [3, 4, 5]);
}

#[tokio::test(flavor = "multi_thread")]
async fn killing_a_lost_sandbox_removes_its_ownership_record() {
    let site = Site::new();
    let (mut a, b) = site.pair().await;
    let sandbox = a.holding(1).await;
    let id = a.store(&sandbox).await;
    sandbox.connect(CONNECT).await.unwrap();
    assert_eq!(cause(b.node.kill(&id).await), Some(Cause::Moved));
    a.cut_off().await;
    assert_eq!(b.member.etcd.list("held/").await.unwrap().0.len(), 1);
    assert_eq!(cause(b.node.kill(&id).await), Some(Cause::Lost));
    for folder in ["held/", "routes/sandboxes/"] {
        assert!(b.member.etcd.list(folder).await.unwrap().0.is_empty());
    }
    // A node that returns with it can still store it, and end it.
    a.join().await;
    a.store(&sandbox).await;
    a.node.kill(&id).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn of_an_owner_and_a_successor_that_race_exactly_one_runs_it() {
    let site = Site::new();
    let (mut a, b) = site.pair().await;
    a.cut_off().await;
    for round in 0..30 {
        let id = a.store(&a.holding(round).await).await;
        let late = async {
            sleep(Duration::from_micros(500 * u64::from(round))).await;
            a.resume(&id).await
        };
        let (winner, sandbox) = match tokio::join!(late, b.resume(&id)) {
            (Ok(sandbox), Err(_)) => (&a, sandbox),
            (Err(_), Ok(sandbox)) => (&b, sandbox),
            (first, second) => panic!("{:?} and {:?}", first.err(), second.err()),
        };
        assert_eq!((winner.value(&sandbox), a.host.guests().len() + b.host.guests().len()), (round, 1));
        sandbox.kill().await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_resume_that_fails_leaves_it_released() {
    let site = Site::new();
    let (mut a, b) = site.pair().await;
    let id = a.store(&a.holding(7).await).await;
    let epoch = a.node.catalog().paused.epoch(&id);
    a.inject(Fault::Start);
    assert!(a.resume(&id).await.is_err());
    eventually(|| a.node.catalog().paused.epoch(&id) != epoch).await;
    a.node.catalog().wait_all_stored().await.unwrap();
    a.cut_off().await;
    assert_eq!(b.value(&b.resume(&id).await.unwrap()), 7);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_volumes_former_owner_cannot_write_it() {
    let site = Site::new();
    let (mut a, b) = site.pair().await;
    let work = a.volume("work", VolumeMode::Exclusive).await;
    let held = a.volume("held", VolumeMode::Exclusive).await;
    a.volume("unstored", VolumeMode::Exclusive).await;
    let holder = a.mounting("base", &[("/h", "held")]).await.unwrap();
    let stored = a.write("work").await.unwrap();
    for volume in [&work, &held] {
        a.node.volumes().wait_stored(volume).await.unwrap();
    }
    assert!(b.write("work").await.unwrap_err().is_moved());
    assert!(matches!(
        b.node.volumes().create("work", VolumeMode::Exclusive, stored.clone()).await,
        Err(Error::Catalog(CatalogError::VolumeExists(_)))
    ));

    a.cut_off().await;
    assert_eq!(b.top_of("work").await, stored.last().unwrap().id());
    let manifest = site.repository().manifest("volumes", &work.record.id).unwrap();
    a.write("work").await.unwrap();
    assert!(a.node.volumes().wait_stored(&work).await.unwrap_err().to_string().contains("another node"));
    assert_eq!(site.repository().manifest("volumes", &work.record.id).unwrap(), manifest);
    b.write("held").await.unwrap();
    assert!(matches!(b.write("unstored").await, Err(Error::Cluster(aenv_cluster::Error::VolumeLost(_)))));
    b.node.volumes().delete("unstored").await.unwrap();

    a.join().await;
    eventually(|| a.node.catalog().volumes.all().is_empty() && drives(&holder) == ["/h own"]).await;
    a.store(&holder).await;
    a.node.catalog().wait_all_stored().await.unwrap();
    assert_eq!(site.repository().manifest("volumes", &work.record.id).unwrap(), manifest);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stored_sandbox_keeps_its_volume_when_its_node_is_gone() {
    let site = Site::new();
    let (mut a, b) = site.pair().await;
    let volume = a.volume("work", VolumeMode::Exclusive).await;
    let holder = a.mounting("base", &[("/w", "work")]).await.unwrap();
    // A fake guest's disk never changes, so its pause would not name it as the writer.
    let record = VolumeRecord { writer: Some(holder.record().id.clone()), ..volume.record.clone() };
    a.node.catalog().volumes.table().update(&volume.record.id, &record).await.unwrap();
    let id = a.store(&holder).await;
    a.cut_off().await;
    let refusal = b.mounting("base", &[("/w", "work")]).await.err().unwrap().to_string();
    assert!(refusal.contains(&format!("mounted by sandbox {id}")), "{refusal}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_read_only_volume_is_borrowed_and_a_wide_fork_is_parked() {
    let site = Site::new();
    let (a, b) = site.pair().await;
    a.node.volumes().wait_stored(&a.volume("data", VolumeMode::ReadOnly).await).await.unwrap();
    let parent = b.mounting("base", &[("/d", "data")]).await.unwrap();
    lock(&b.guest(&parent)).value = 9;
    let (children, _) = b.node.fork(&parent, 10, 2, 600).await.unwrap();
    let parked: Vec<_> = children.iter().flatten().filter(|child| is_paused(child)).collect();
    assert_eq!((children.iter().flatten().count(), parked.len()), (9, 2));
    for child in parked {
        child.hand_over(a.recipient()).await.unwrap();
        let child = a.node.find_sandbox(&child.record().id).await.unwrap();
        child.arrive().await.unwrap();
        assert_eq!((a.value(&child), drives(&child)), (9, vec!["/d data".into()]));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_host_that_cannot_run_it_is_refused_before_anything_is_paused() {
    let site = Site::new();
    let (a, b) = site.pair().await;
    let sandbox = a.holding(1).await;
    let pvm = HandOver { cpu: aenv_cluster::Cpu { is_pvm: true, ..Default::default() }, ..b.recipient() };
    let captures = lock(&a.host.0).captures;
    assert!(matches!(sandbox.hand_over(pvm).await, Err(Error::Unfit { .. })));
    assert_eq!((a.value(&sandbox), lock(&a.host.0).captures), (1, captures));
}

#[tokio::test(flavor = "multi_thread")]
async fn names_and_deletions_reach_every_node_even_one_that_was_away() {
    let site = Site::new();
    let (a, mut b) = site.pair().await;
    let sandbox = a.holding(1).await;
    let take = async || {
        a.node.snapshot(&sandbox, Name::parse("task").ok(), Scope::Full).await.unwrap().0.record.id.clone()
    };
    let meant = async |peer: &Peer| {
        peer.node.snapshots().find("task").await.ok().map(|entry| entry.record.id.clone())
    };
    let first = take().await;
    assert_eq!(meant(&b).await, Some(first.clone()));
    let second = take().await;
    until(async || meant(&b).await == Some(second.clone())).await;
    b.node.delete_snapshot(&second).await.unwrap();
    eventually(|| a.node.snapshots().get(&second).is_none()).await;
    until(async || meant(&a).await.is_none()).await;
    assert!(b.node.snapshots().get(&first).is_some());

    b.cut_off().await;
    a.node.delete_snapshot("task").await.unwrap();
    b.join().await;
    eventually(|| b.node.snapshots().get(&first).is_none()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn what_a_dead_node_had_stored_is_soon_listed_by_another() {
    let site = Site::new();
    let (mut a, b) = (site.peer("aaaa", 600).await, site.peer("bbbb", 1).await);
    let sandbox = a.holding(1).await;
    let (snapshot, _) = a.node.snapshot(&sandbox, Name::parse("kept").ok(), Scope::Full).await.unwrap();
    let id = a.store(&sandbox).await;
    a.cut_off().await;
    eventually(|| b.node.sandbox(&id).is_ok() && b.node.snapshots().get(&snapshot.record.id).is_some()).await;
    a.join().await;
    eventually(|| a.node.sandboxes().is_empty()).await;
    a.node.catalog().wait_all_stored().await.unwrap();
    assert!(site.repository().manifest("paused", &id).unwrap().is_some());
}

#[tokio::test(flavor = "multi_thread")]
async fn without_etcd_only_what_is_released_waits_and_an_empty_etcd_loses_nothing() {
    let mut site = Site::new();
    let (a, b) = (site.peer("aaaa", 2).await, site.peer("bbbb", 600).await);
    a.volume("work", VolumeMode::Exclusive).await;
    let (stored, running) = (a.holding(1).await, a.holding(2).await);
    a.store(&stored).await;

    site.etcd.wipe().unwrap();
    assert!(matches!(stored.connect(CONNECT).await, Err(Error::Catalog(CatalogError::Coordinator(_)))));
    a.node.cordon(true);
    assert!(running.hand_over(b.recipient()).await.is_err());
    a.node.cordon(false);
    assert_eq!(a.value(&running), 2);
    running.pause(Scope::Full, false).await.unwrap();
    running.connect(CONNECT).await.unwrap();
    a.holding(3).await.kill().await.unwrap();

    site.etcd.revive().unwrap();
    until(async || a.member.is_enrolled().await.unwrap_or(false)).await;
    assert_eq!(a.member.etcd.list(&Key::held_by(a.member.tag)).await.unwrap().0.len(), 3);
    stored.connect(CONNECT).await.unwrap();
    assert_eq!((a.value(&stored), a.node.catalog().volumes.all().len()), (1, 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stored_sandbox_that_is_resumed_and_lost_with_its_node_is_offered_as_a_snapshot() {
    let site = Site::new();
    let (mut a, b) = site.pair().await;
    let id = a.store(&a.holding(7).await).await;
    a.resume(&id).await.unwrap();
    until(async || site.repository().manifest("paused", &id).unwrap().is_none()).await;
    a.cut_off().await;
    assert!(matches!(b.resume(&id).await, Err(Error::NoSandbox { .. })));
    let template = b.node.catalog().paused.recovery_snapshot(&id).await.unwrap().record.id.clone();
    assert_eq!(b.value(&b.create(NewSandbox { template, ..new_sandbox() }).await.unwrap()), 7);

    a.node.kill(&id).await.unwrap();
    until(async || site.repository().manifest("snapshots", &id).unwrap().is_none()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn no_node_lets_a_name_go_back_to_an_older_snapshot() {
    let site = Site::new();
    let (a, b) = site.pair().await;
    let mut newest = String::new();
    for peer in [&a, &b] {
        let (sandbox, name) = (peer.holding(1).await, Name::parse("step").ok());
        newest = peer.node.snapshot(&sandbox, name, Scope::Full).await.unwrap().0.record.id.clone();
    }
    b.node.delete_snapshot(&newest).await.unwrap();
    for peer in [&b, &a] {
        until(async || {
            matches!(peer.node.snapshots().find("step").await, Err(CatalogError::NameLost { .. }))
        })
        .await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn edits_of_one_snapshot_on_two_nodes_neither_block_each_other_nor_undo_its_deletion() {
    for deletes in [false, true] {
        let site = Site::new();
        let (mut a, b) = site.pair().await;
        let (sandbox, name) = (a.holding(1).await, || Name::parse("step").ok());
        let first = a.node.snapshot(&sandbox, name(), Scope::Full).await.unwrap().0.record.id.clone();
        let copy = b.node.snapshots().find(&first).await.unwrap();
        a.cut_off().await;
        // This marks the first as superseded, which waits out the upload delay.
        a.node.snapshot(&sandbox, name(), Scope::Full).await.unwrap();
        if deletes { b.node.delete_snapshot(&first).await } else { b.node.unname(vec![copy]).await }.unwrap();
        a.node.catalog().wait_all_stored().await.unwrap();
        assert_eq!(site.repository().manifest("snapshots", &first).unwrap().is_none(), deletes);
        a.join().await;
        eventually(|| a.node.snapshots().get(&first).is_none() == deletes).await;
    }
}
