//! Records that cannot be read.

use super::*;

fn layer_count(node: &Path) -> usize {
    let files = fs::read_dir(node.join("store/layers")).unwrap().map(|file| file.unwrap().path());
    files.filter(|file| file.extension().is_some_and(|end| end == "lsmt")).count()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_damaged_record_keeps_every_layer_that_it_might_name_until_it_is_removed() {
    let version: fn(usize) -> usize = |_| 8;
    for (place, problem) in [
        (version, "format version 3"),
        (|_| 13, "record is"),
        (|_| 40, "its checksum"),
        (|end| end - 9, "its manifest"),
    ] {
        let dir = tempfile::tempdir().unwrap();
        let (node, location) = (dir.path().join("node"), dir.path().join("repository").display().to_string());
        let open = || Rig::open(node.clone(), &location);
        let rig = open().await;
        rig.add("damaged", 1).await;
        rig.add("other", 2).await;
        drop(rig);
        let path = node.join("catalog/paused/damaged.record");
        let whole = fs::read(&path).unwrap();
        let mut damaged = whole.clone();
        damaged[place(whole.len())] ^= 2;
        fs::write(&path, &damaged).unwrap();

        let rig = open().await;
        let error = rig.catalog.paused.snapshot("damaged").await.unwrap_err().to_string();
        assert!(error.contains("damaged.record") && error.contains(problem), "{error}");
        assert_eq!(rig.value("other").await, Some(2));
        rig.catalog.paused.remove("other").await.unwrap();
        drop(rig);

        fs::write(&path, whole).unwrap();
        assert_eq!(open().await.value("damaged").await, Some(1));
        fs::write(&path, damaged).unwrap();
        let rig = open().await;
        rig.catalog.paused.remove("damaged").await.unwrap();
        rig.catalog.wait_all_stored().await.unwrap();
        assert_eq!((layer_count(&node), rig.value("damaged").await), (1, None), "only the rig's own is left");
    }
}
