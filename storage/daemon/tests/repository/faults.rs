//! An S3 that is slow, absent, or answers with errors and short bodies.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use aenv_repo::Repository;
use aenv_test_support::s3::{Fault, Server};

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
        let backend = s3(&server, &format!("{fault:?}")).with_time_limit(Duration::from_millis(500));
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
        let (_, snapshot) = persist(|| reader.store.fetch("kind", "id")).unwrap();
        assert!(contents(&snapshot.disks[0][0]).unwrap() == noise(1, 600));
        assert!(persist(|| writer.store.collect(false, None)).garbage.is_empty());
        assert!(persist(|| repository.check()).damage.is_empty());
    }
}

#[test]
fn an_upload_in_parts_that_fails_leaves_no_object_and_is_not_packed_again() {
    let server = Server::start().unwrap();
    let repository = Repository::new("", s3(&server, "parts"));
    let writer = node(&repository);
    let layer = [writer.layer(1, 9 << 10)];
    server.set_rule(|_, target| if target.contains("partNumber=2") { Fault::Error } else { Fault::None });
    assert!(writer.publish("id", 1, &layer).is_err());
    let checked = repository.check().unwrap();
    assert_eq!((checked.records, checked.layers), (0, 0));
    let packed = || {
        let files = std::fs::read_dir(writer.store.dir().join("pending")).unwrap().map(Result::unwrap);
        // The layer itself has a second name there.
        let files =
            files.filter(|file| std::os::unix::fs::MetadataExt::nlink(&file.metadata().unwrap()) == 1);
        Vec::from_iter(files.map(|file| (file.file_name(), file.metadata().unwrap().modified().unwrap())))
    };
    let first = packed();
    assert!(writer.publish("id", 1, &layer).is_err());
    assert_eq!((first.len(), &packed()), (1, &first));
    server.set_rule(|_, _| Fault::None);
    writer.publish("id", 1, &layer).unwrap();
    assert_eq!(packed(), []);
    assert!(repository.check().unwrap().damage.is_empty());
}

#[test]
fn errors_and_pages_mean_what_s3_says() {
    let server = Server::start().unwrap();
    let repository = Repository::new("", s3(&server, "errors"));
    let writer = node(&repository);
    writer.publish("id", 1, &[writer.layer(1, 8)]).unwrap();
    // A 404 that is not S3's own must not make a manifest's layers garbage.
    server.set_rule(
        |_, target| if target.contains("/records/kind/id") { Fault::Answer(404, "") } else { Fault::None },
    );
    assert!(repository.collect(true).is_err());

    // A conflict does not say that the object is there.
    let count = AtomicUsize::new(0);
    server.set_rule(move |_, _| match count.fetch_add(1, Ordering::Relaxed) {
        0 => Fault::Answer(409, "<Error><Code>ConditionalRequestConflict</Code></Error>"),
        _ => Fault::None,
    });
    assert!(repository.backend().put_if("new", b"one", None).unwrap());

    // The abandoned upload is on the second page, and another node aborts it first.
    let aborts = Arc::new(AtomicUsize::new(0));
    let counted = aborts.clone();
    server.set_rule(move |method, target| match method {
        "DELETE" => {
            counted.fetch_add(1, Ordering::Relaxed);
            Fault::Answer(404, "<Error><Code>NoSuchUpload</Code></Error>")
        }
        _ if target.contains("key-marker=k") => Fault::Answer(
            200,
            "<ListMultipartUploadsResult><Upload><Key>l</Key><UploadId>u</UploadId>\
             <Initiated>2020-01-01T00:00:00Z</Initiated></Upload></ListMultipartUploadsResult>",
        ),
        _ => Fault::Answer(
            200,
            "<ListMultipartUploadsResult><IsTruncated>true</IsTruncated>\
             <NextKeyMarker>k</NextKeyMarker></ListMultipartUploadsResult>",
        ),
    });
    repository.backend().clear_unfinished(Duration::from_secs(60)).unwrap();
    assert_eq!(aborts.load(Ordering::Relaxed), 1);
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
