//! Secrets and recordings, on two nodes that share a repository.

use std::collections::BTreeMap;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use aenv_common::sha256;
use aenv_repo::{Directory, Repository};
use aenv_store::{CacheConfig, MemoryBacking, RemoteConfig, StoreConfig};

use super::*;
use crate::Error;

const KEY: &[u8] = b"0123456789abcdef0123456789abcdef";

fn node(root: &Path, name: &str, keys: &[&[u8]]) -> Arc<EgressRecords> {
    let (dir, repository) = (root.join(name), Repository::new("shared", Directory::new(root.join("shared"))));
    let origin = repository.clone();
    let remote = RemoteConfig {
        repository,
        origins: Arc::new(move |layer| origin.origin(layer)),
        node: name.into(),
        cache: CacheConfig { dir: dir.join("cache"), bytes: 0, deadline: Duration::from_secs(1) },
        layers_bytes: 0,
        upload_delay: Duration::ZERO,
    };
    let config = StoreConfig {
        dir: dir.join("store"),
        memory_backing: MemoryBacking::Files,
        storage_binary: "".into(),
    };
    let keys = Vec::from_iter(keys.iter().map(|key| key.to_vec()));
    EgressRecords::new(&dir, Store::open_unswept(config, Some(remote)).unwrap(), &keys, !keys.is_empty())
}

#[tokio::test]
async fn a_secret_and_the_authority_are_for_the_nodes_that_have_the_key() {
    let root = tempfile::tempdir().unwrap();
    let first = node(root.path(), "first", &[KEY]);
    let created =
        first.secrets.create(" Model-KEY ", "\u{feff}value\r\n", BTreeMap::new(), false).await.unwrap();
    let (rotated, stranger) =
        (node(root.path(), "rotated", &[b"new", KEY]), node(root.path(), "stranger", &[]));
    assert_eq!(rotated.secrets.value(SecretRef::Name("model-key")).await.unwrap().unwrap(), "value");
    assert!(matches!(stranger.secrets.value(SecretRef::Name("model-key")).await, Err(Error::Unsealable)));

    first.secrets.delete(created.id.clone()).await.unwrap();
    first.secrets.create("model-key", "other", BTreeMap::new(), true).await.unwrap();
    assert!(matches!(first.secrets.get(created.id).await, Err(Error::NoSecret(_))));
    assert_eq!(first.secrets.value(SecretRef::Name("model-key")).await.unwrap(), None);

    let second = node(root.path(), "second", &[KEY]);
    for (records, candidate) in [(&first, "one"), (&second, "two"), (&first, "three"), (&rotated, "four")] {
        assert_eq!(records.authority(candidate.into()).await.unwrap(), "one");
    }
    assert_eq!(node(root.path(), "later", &[b"new"]).authority("five".into()).await.unwrap(), "one");
}

#[test]
fn what_version_1_sealed_still_opens_and_no_change_goes_unnoticed() {
    let keyring = Keyring::new(&[KEY.into()], "/proc/none".into());
    let sealed = include_str!("../../fixtures/sealed-v1").trim();
    assert_eq!(keyring.open(&Sealed(sealed.into())).unwrap(), "a value");
    for at in 0..sealed.len() {
        let other = if &sealed[at..=at] == "A" { "B" } else { "A" };
        let changed = [&sealed[..at], other, &sealed[at + 1..]].concat();
        assert!(keyring.open(&Sealed(changed)).is_err(), "at {at}");
    }
}

async fn record(node: &EgressRecords, key: &str, status: u16, text: &str) {
    let mut body = node.recordings.spool().unwrap();
    body.write_all(text.as_bytes()).unwrap();
    let (method, url, bytes) = ("GET".into(), "https://a.test/".into(), text.len() as u64);
    let exchange = StoredExchange {
        method,
        url,
        status,
        headers: vec![],
        bytes,
        digest: sha256(text),
        recorded_at: aenv_types::now(),
    };
    node.recordings.add("Task.1", key, exchange, body).await.unwrap();
}

#[tokio::test]
async fn of_two_answers_at_once_the_passing_error_never_stays() {
    let root = tempfile::tempdir().unwrap();
    let (one, other) = (node(root.path(), "one", &[]), node(root.path(), "other", &[]));
    for key in (0..20).map(|key| key.to_string()) {
        tokio::join!(record(&one, &key, 503, ""), record(&other, &key, 200, "whole"));
        assert_eq!(one.recordings.find("task.1", &key, 0).await.unwrap().unwrap().0.status, 200);
    }
}

#[tokio::test]
async fn the_latest_answer_is_kept_unless_it_is_a_passing_error_and_damage_is_refused() {
    let root = tempfile::tempdir().unwrap();
    let (writer, reader) = (node(root.path(), "writer", &[]), node(root.path(), "reader", &[]));
    for (status, text, expected) in
        [(503, "busy", "busy"), (200, "old", "old"), (200, "new", "new"), (429, "wait", "new")]
    {
        record(&writer, "k", status, text).await;
        let (mut read, (_, file)) =
            (vec![0; expected.len()], reader.recordings.find("task.1", "k", 0).await.unwrap().unwrap());
        file.read_exact_at(&mut read, 0).unwrap();
        assert_eq!(read, expected.as_bytes());
    }
    let bodies =
        Vec::from_iter(std::fs::read_dir(root.path().join("shared/exchange-bodies/task.1")).unwrap());
    let [Ok(body)] = &bodies[..] else { panic!("{bodies:?}") };
    std::fs::write(body.path(), "NEW").unwrap();
    assert!(writer.recordings.find("task.1", "k", 0).await.unwrap_err().to_string().contains("damaged"));

    let full = writer.recordings.find("task.1", "k", u64::MAX / 2).await.unwrap_err();
    assert!(full.to_string().contains("no room"));

    reader.recordings.delete("task.1").await.unwrap();
    assert!(writer.recordings.list().await.unwrap().is_empty() && !body.path().exists());
    assert!(reader.recordings.find("task.1", "k", 0).await.unwrap().is_none());
}
