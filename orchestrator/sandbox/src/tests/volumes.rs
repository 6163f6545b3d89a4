//! Who holds which volume, through every change of a sandbox. Their data is tested with Linux guests.

use super::*;

impl Rig {
    pub(super) async fn volume(&self, name: &str, mode: VolumeMode) -> Arc<Volume> {
        let disk = self.store.import_layer(&self.config.base_disk).unwrap();
        self.node.volumes().create(name, mode, vec![disk]).await.unwrap()
    }

    pub(super) async fn mounting(&self, template: &str, mounts: &[(&str, &str)]) -> Result<Sandbox> {
        let volumes = mounts.iter().map(|(path, name)| (path.to_string(), name.to_string())).collect();
        self.create(NewSandbox { template: template.into(), volumes, ..new_sandbox() }).await
    }
}

/// Each drive's path, and its volume's name or `own`.
pub(super) fn drives(sandbox: &Sandbox) -> Vec<String> {
    let name = |drive: &Drive| drive.volume.clone().map_or("own".into(), |volume| volume.name);
    sandbox.record().guest.drives.iter().map(|drive| format!("{} {}", drive.path, name(drive))).collect()
}

#[track_caller]
fn assert_conflict<T>(result: Result<T>, holder: &Sandbox) {
    let error = result.err().unwrap();
    assert!(
        matches!(&error, Error::Catalog(CatalogError::VolumeMounted { sandbox, .. }) if *sandbox == holder.record().id),
        "{error}"
    );
}

#[tokio::test]
async fn an_exclusive_volume_has_one_holder_until_that_ends() {
    let mut rig = Rig::new().await;
    rig.volume("work", VolumeMode::Exclusive).await;
    rig.inject(Fault::Start);
    assert!(rig.mounting("base", &[("/w", "work")]).await.is_err());
    rig.inject(None);

    let holder = rig.mounting("base", &[("/w", "work")]).await.unwrap();
    for _running_then_paused in 0..2 {
        assert_conflict(rig.mounting("base", &[("/w", "work")]).await, &holder);
        assert_conflict(rig.node.volumes().delete("work").await, &holder);
        rig.restart().await;
    }
    let holder = rig.node.sandbox(&holder.record().id).unwrap();
    holder.connect(CONNECT).await.unwrap();
    rig.inject(Fault::Capture);
    assert!(holder.kill().await.is_err(), "what it wrote would be lost");
    rig.inject(None);
    holder.kill().await.unwrap();

    let crashing = rig.mounting("base", &[("/w", "work")]).await.unwrap();
    lock(&rig.guest(&crashing)).death.send_replace(true);
    eventually(|| rig.node.catalog().volumes.get("work").unwrap().holders().is_empty()).await;
    rig.node.volumes().delete("work").await.unwrap();
    assert!(matches!(
        rig.mounting("base", &[("/w", "work")]).await,
        Err(Error::Catalog(CatalogError::NoVolume(_)))
    ));
    rig.assert_only_base_is_left().await;
}

#[tokio::test]
async fn descendants_copy_an_exclusive_volume_and_share_a_read_only_one() {
    let rig = Rig::new().await;
    let (work, data) =
        (rig.volume("work", VolumeMode::Exclusive).await, rig.volume("data", VolumeMode::ReadOnly).await);
    let parent = rig.mounting("base", &[("/w", "work"), ("/d", "data")]).await.unwrap();
    let (snapshot, _) = parent.snapshot(None, Scope::Full).await.unwrap();
    let child = rig.node.fork(&parent, 1, 0, 60).await.unwrap().0.remove(0).unwrap();
    let restored = rig.mounting(&snapshot.record.id, &[]).await.unwrap();
    assert_eq!([drives(&child), drives(&restored)], [["/d data", "/w own"]; 2]);
    assert_eq!((work.holders().len(), data.holders().len()), (1, 3));

    for target in [snapshot.clone(), rig.node.snapshots().resolve("base").unwrap()] {
        parent.rewind(target, Rewind::default()).await.unwrap();
        assert_eq!(drives(&parent), ["/d data", "/w work"]);
        assert_eq!(lock(&rig.guest(&parent)).identity.mounts.len(), 2);
    }
    for sandbox in [parent, child, restored] {
        sandbox.kill().await.unwrap();
    }
    rig.node.volumes().delete("data").await.unwrap();
    let later = rig.mounting(&snapshot.record.id, &[("/w", "work")]).await.unwrap();
    assert_eq!(drives(&later), ["/d own", "/w own", "/w work"]);
}

#[tokio::test]
async fn bad_mounts_are_refused_by_cause() {
    let rig = Rig::new().await;
    let data = rig.volume("data", VolumeMode::ReadOnly).await;
    for path in ["", "/", "relative", "/a/../b", "//proc/1", "/dev", "/a\0"] {
        let refusal = rig.mounting("base", &[(path, "data")]).await;
        assert!(matches!(refusal, Err(Error::Catalog(CatalogError::Invalid(_)))), "{path}");
    }
    let twice = rig.mounting("base", &[("/a/", "data"), ("/./a", "data")]).await;
    assert!(twice.err().unwrap().to_string().contains("two disks are to be mounted on /a"));
    let paths: Vec<_> = (0..14).map(|number| format!("/{number}")).collect();
    let many: Vec<_> = paths.iter().map(|path| (path.as_str(), "data")).collect();
    assert!(rig.mounting("base", &many).await.err().unwrap().to_string().contains("at most 13"));
    assert!(data.holders().is_empty());
    rig.mounting("base", &many[1..]).await.unwrap();
}

#[test]
fn records_of_version_1_open() {
    let fixtures = RecordDir::open(concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures").into()).unwrap();
    let volume: VolumeRecord = fixtures.load("volume-v1").unwrap();
    assert!(volume.mode == VolumeMode::ReadOnly && volume.token.matches(b"token"));
    let paused: Record = fixtures.load("paused-with-drives-v1").unwrap();
    assert_eq!(paused.guest.position_of(&volume.id), Some(0));
    assert_eq!(paused.guest.drives[1], Drive::new("/mnt/own", false, Some("usr/share")).unwrap());
}
