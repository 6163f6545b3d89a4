//! Every later release must open the files that release 0.1.0 wrote here.

use super::*;

/// The fixture calls its records `things`. It has one, which is stored, and whose layers have been evicted.
fn copy_fixture(to: &Path) {
    let script = "cp -r \"$0\"/. . && for old in $(find . -depth -name 'things*'); do mv $old ${old%things*}paused${old##*things}; done";
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/stored-v1");
    assert!(Command::new("sh").args(["-ec", script, fixture]).current_dir(to).status().unwrap().success());
}

async fn open(dir: &Path, node: &str) -> Rig {
    Rig::open(dir.join(node), dir.join("repository").to_str().unwrap()).await
}

async fn assert_whole(dir: &Path) {
    for name in ["node", "stranger"] {
        let rig = open(dir, name).await;
        rig.collect().await;
        assert_eq!((rig.opened_with.len(), rig.catalog.backlog().0), (usize::from(name == "node"), 0));
        assert_eq!(rig.catalog.paused.find_labelled::<u8>("label").await.unwrap(), [7]);
        assert_eq!(
            (rig.value("id").await, rig.catalog.paused.durability("id")),
            (Some(7), Durability::Stored)
        );
    }
    let repository = repository(dir.join("repository").to_str().unwrap());
    assert!(
        repository.check().unwrap().damage.is_empty()
            && repository.backend().list("sweeps/").unwrap().is_empty()
    );
    assert!(
        ["paused", "stored", "store/snapshots.old"].iter().all(|old| !dir.join("node").join(old).exists())
    );
    assert!(dir.join("node/store/snapshots").is_file());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_of_version_1_opens_whole_wherever_its_migration_is_killed() {
    if let Some(dir) = worker_dir() {
        return drop(open(&dir, "node").await);
    }
    for writes in 0.. {
        let (dir, action) = (tempfile::tempdir().unwrap(), format!("kill {writes}"));
        copy_fixture(dir.path());
        let mut worker = worker("wherever_its_migration", dir.path(), Some(("catalog.write", &action)));
        let code = worker.output().unwrap().status.code();
        assert_whole(dir.path()).await;
        if code.is_some() {
            assert!(code == Some(0) && writes > 5, "{code:?} after {writes} writes");
            break;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_removal_that_version_1_left_undone_is_finished() {
    let dir = tempfile::tempdir().unwrap();
    copy_fixture(dir.path());
    fs::remove_file(dir.path().join("node/paused/id.json")).unwrap();
    let rig = open(dir.path(), "node").await;
    assert_eq!(rig.value("id").await, None);
    rig.catalog.wait_all_stored().await.unwrap();
    assert_eq!(open(dir.path(), "stranger").await.value("id").await, None);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_record_that_version_1_could_not_read_keeps_its_layers_and_its_stored_copy() {
    let dir = tempfile::tempdir().unwrap();
    copy_fixture(dir.path());
    fs::write(dir.path().join("node/paused/id.json"), "{").unwrap();
    let rig = open(dir.path(), "node").await;
    rig.catalog.wait_all_stored().await.unwrap();
    assert!(rig.catalog.paused.is_unreadable("id"));
    assert_eq!(rig.catalog.paused.snapshot("id").await.unwrap().disks[0].len(), 2);
    assert_eq!(open(dir.path(), "stranger").await.value("id").await, Some(7));
}
