//! A data directory and a repository that release 0.1.0 wrote, with these fake machines. Every later release must
//! open both whole.
//!
//! They hold the snapshot `step:one` of a guest with the value 1, the volume `work`, and two paused sandboxes.
//! That with the value 2 has the volume mounted and is stored. That with the value 3 had not been uploaded.

use std::path::Path;

use aenv_repo::{Directory, Repository};
use aenv_store::CacheConfig;

use super::*;

fn copy_of(part: &str) -> tempfile::TempDir {
    let (dir, fixture) =
        (tempfile::tempdir().unwrap(), concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/released"));
    let copied = std::process::Command::new("cp")
        .arg("-r")
        .arg(format!("{fixture}/{part}/."))
        .arg(dir.path())
        .status();
    assert!(copied.unwrap().success());
    dir
}

async fn open(data_dir: tempfile::TempDir, repository: &Path) -> Rig {
    let repository = Repository::new("shared", Directory::new(repository.into()));
    let origin = repository.clone();
    let remote = RemoteConfig {
        repository,
        origins: Arc::new(move |layer| origin.origin(layer)),
        node: "node".into(),
        cache: CacheConfig { dir: data_dir.path().join("cache"), bytes: 0, deadline: Duration::from_secs(1) },
        layers_bytes: u64::MAX,
        upload_delay: Duration::from_secs(3600),
    };
    Rig::in_dir(data_dir, Some(remote), None, Host::default()).await
}

#[tokio::test(flavor = "multi_thread")]
async fn its_node_and_its_repository_alone_open_whole() {
    use Durability::{Local, Stored};
    for (data_dir, expected) in
        [(copy_of("node"), &[(2, Stored), (3, Local)][..]), (tempfile::tempdir().unwrap(), &[(2, Stored)])]
    {
        let repository = copy_of("repository");
        let (rig, mut found) = (open(data_dir, repository.path()).await, Vec::new());
        for sandbox in rig.node.sandboxes() {
            let record = sandbox.record();
            let durability = rig.node.catalog().paused.durability(&record.id);
            sandbox.connect(CONNECT).await.unwrap();
            found.push((rig.value(&sandbox), durability));
            let holders = rig.node.catalog().volumes.get("work").unwrap().holders();
            assert_eq!(holders.contains(&record.id), rig.value(&sandbox) == 2);
        }
        found.sort_by_key(|(value, _)| *value);
        assert_eq!(found, expected);
        let restored = rig.create(NewSandbox { template: "step:one".into(), ..new_sandbox() }).await.unwrap();
        assert_eq!(rig.value(&restored), 1);
        assert!(rig.node.catalog().check().await.unwrap().damage.is_empty());
    }
}
