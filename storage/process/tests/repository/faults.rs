//! An S3 that is slow, absent, or answers with errors and short bodies.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use aenv_repo::Repository;
use aenv_test_s3::{Fault, Server};

use crate::common::{contents, noise};
use crate::s3;
use crate::snapshots::node;

fn persist<T, E: std::fmt::Debug>(attempt: impl Fn() -> Result<T, E>) -> T {
    (0..200).find_map(|_| attempt().ok()).unwrap_or_else(|| attempt().unwrap())
}

#[test]
fn faults_only_delay() {
    let server = Server::start().unwrap();
    for fault in [Fault::Error, Fault::Absent, Fault::Silent, Fault::LostAnswer, Fault::ShortBody] {
        let backend = s3(&server, &format!("{fault:?}")).with_patience(Duration::from_millis(500));
        let repository = Repository::new("the bucket", backend);
        let (writer, reader) = (node(&repository), node(&repository));
        let layers = [writer.layer(1, 600), writer.layer(2, 8)];
        server.set_rule(move |_, _| fault);
        let error = writer.publish("id", 1, &layers).unwrap_err().to_string();
        assert!(error.contains("in the repository the bucket"), "{error}");
        writer.store.evict();
        assert!(layers.iter().all(|layer| layer.path().exists()));

        // Bursts that outlast the SDK's own attempts, at ever different requests; and all of them slow.
        let (count, burst) = (Arc::new(AtomicUsize::new(0)), if fault == Fault::Silent { 1 } else { 3 });
        server.set_rule(move |_, _| {
            std::thread::sleep(Duration::from_millis(2));
            let count = count.fetch_add(1, Ordering::Relaxed);
            if count - count.isqrt().pow(2) < burst && count.isqrt() % 2 == 1 { fault } else { Fault::None }
        });
        persist(|| writer.publish("id", 1, &layers));
        let (_, snapshot) = persist(|| reader.store.take_up("kind", "id")).unwrap();
        assert!(contents(&snapshot.disks[0][0]).unwrap() == noise(1, 600));
        assert!(persist(|| writer.store.collect(false, None)).garbage.is_empty());
        assert!(persist(|| repository.check()).damage.is_empty());
    }
}

#[test]
fn an_upload_in_parts_that_fails_leaves_no_object() {
    let server = Server::start().unwrap();
    let repository = Repository::new("", s3(&server, "parts"));
    let writer = node(&repository);
    let layer = [writer.layer(1, 9 << 10)];
    server.set_rule(|_, target| if target.contains("partNumber=2") { Fault::Error } else { Fault::None });
    assert!(writer.publish("id", 1, &layer).is_err());
    let checked = repository.check().unwrap();
    assert_eq!((checked.records, checked.layers), (0, 0));
    server.set_rule(|_, _| Fault::None);
    writer.publish("id", 1, &layer).unwrap();
    assert!(repository.check().unwrap().damage.is_empty());
}

#[test]
fn locations_read_as_people_write_them() {
    for location in ["s3://bucket", " S3://bucket/a//b/?Region=eu-1&path-style=TRUE\r\n", "relative/dir"] {
        assert!(aenv_storage::repository(location).is_ok(), "{location:?}");
    }
    for (location, problem) in [
        ("s3://", "s3://BUCKET"),
        ("s3://b?endpoint=host", "http"),
        ("s3://b?key=1", "\"key\""),
        ("gs://b", "s3://"),
    ] {
        assert!(
            aenv_storage::repository(location).err().unwrap().to_string().contains(problem),
            "{location}"
        );
    }
}
