//! Busy records, outages, replacement nodes, and a repository that hangs.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_record_that_never_rests_is_stored_all_the_same() {
    let dir = tempfile::tempdir().unwrap();
    let location = dir.path().join("repository").display().to_string();
    let rig = Rig::open_with(dir.path().join("node"), &location, Duration::from_secs(1)).await;
    let busy = async {
        while repository(&location).manifest("paused", "busy").unwrap().is_none() {
            rig.add("busy", 1).await;
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(120), busy).await.expect("each change put its upload off");
    rig.add("busy", 2).await;
    assert!(
        rig.catalog.backlog().1 > Duration::ZERO
            && rig.catalog.paused.durability("busy") == Durability::Local
    );
    rig.catalog.paused.wait_stored("busy").await.unwrap();
    assert_eq!(
        (rig.catalog.backlog().1, rig.catalog.paused.stored_copy("busy", 0).await.unwrap()),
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
    assert_eq!(rig.catalog.paused.durability("deleted"), Durability::Local);
    rig.catalog.paused.wait_stored("deleted").await.unwrap();
    assert_eq!(rig.catalog.paused.durability("deleted"), Durability::Stored);
    drop(rig);

    server.set_rule(|_, _| Fault::Absent);
    let rig = open("node").await;
    rig.add("kept", 2).await;
    rig.catalog.paused.remove("deleted").await.unwrap();
    let error = rig.catalog.paused.wait_stored("kept").await.unwrap_err().to_string();
    assert!(error.contains("not stored") && error.contains("s3://aenv/"), "{error}");
    assert_eq!((rig.value("kept").await, rig.value("deleted").await), (Some(2), None));
    assert!(rig.catalog.paused.find::<u8>("unknown").await.is_err(), "it might exist");
    drop(rig);

    let rig = open("node").await;
    assert_eq!(rig.catalog.paused.durability("kept"), Durability::Local);
    server.set_rule(|_, _| Fault::None);
    while rig.catalog.wait_all_stored().await.is_err() {}
    let (replacement, stranger) = (open("new/node").await, open("stranger").await);
    assert_eq!((&replacement.opened_with[..], &stranger.opened_with[..]), (&[2][..], &[][..]));
    assert_eq!(stranger.catalog.paused.find_labelled::<u8>("label").await.unwrap(), [2]);
    assert_eq!(
        (stranger.value("kept").await, stranger.catalog.paused.durability("kept")),
        (Some(2), Durability::Stored)
    );
}

#[test]
fn a_repository_that_hangs_delays_nothing_local() {
    let (dir, server) = (tempfile::tempdir().unwrap(), Server::start().unwrap());
    let runtime =
        tokio::runtime::Builder::new_multi_thread().max_blocking_threads(2).enable_all().build().unwrap();
    runtime.block_on(async {
        let rig = Rig::open(dir.path().join("node"), &server.url("127.0.0.1", "hangs")).await;
        rig.add("first", 1).await;
        rig.catalog.paused.wait_stored("first").await.unwrap();
        let asked = Arc::new(AtomicUsize::new(0));
        let counter = asked.clone();
        server.set_rule(move |_, _| (counter.fetch_add(1, Ordering::SeqCst), Fault::Silent).1);
        let look_up = |number| {
            let table = rig.catalog.paused.clone();
            tokio::spawn(async move { table.find::<u8>(&format!("unknown{number}")).await })
        };
        let lookups = Vec::from_iter((0..100).map(look_up));
        while asked.load(Ordering::SeqCst) < 2 {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        rig.add("second", 2).await;
        rig.catalog.paused.sync("second").await.unwrap();
        rig.catalog.paused.remove("first").await.unwrap();
        assert_eq!(rig.catalog.paused.find("second").await.unwrap(), Some(2));
        assert!(!lookups.iter().any(|lookup| lookup.is_finished()));
    });
}
