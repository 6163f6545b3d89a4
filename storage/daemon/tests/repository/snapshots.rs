//! Storing snapshots, and getting them back.

use std::time::Duration;

use aenv_repo::Repository;
use aenv_store::{Error, MemoryBacking};

use crate::common::{Node, contents, noise};
use crate::{Place, keys};

pub fn node(repository: &Repository) -> Node {
    Node::with(repository, MemoryBacking::Files, Duration::from_secs(600))
}

pub fn only_new_layers_go_up_and_another_node_reads_them(place: &Place) {
    let repository = place.fresh();
    let (first, second) = (node(&repository), node(&repository));
    assert!(second.take_up("parent").is_none());
    let stack = [first.layer(1, 900), first.layer(2, 8)];
    first.publish("parent", 1, &stack[..1]).unwrap();
    first.store.evict();
    assert!(stack[0].is_remote() && stack[1].path().exists(), "only what is stored is evicted");
    first.publish("child", 5, &stack).unwrap();
    assert!(stack[0].is_remote(), "it was not read again");
    second.publish("twin", 1, &[second.layer(1, 900)]).unwrap();
    assert_eq!(keys(repository.backend(), "layers/").len(), 2);

    // Whoever comes late loses.
    let late = second.publish("child", 4, &[]).unwrap_err().to_string();
    assert!(late.contains("a later records/kind/child"), "{late}");
    repository.withdraw("kind", "child", (0, 4)).unwrap();
    for id in ["parent", "twin"] {
        repository.withdraw("kind", id, (0, 1)).unwrap();
    }
    second.store.collect(false, None).unwrap();
    assert_eq!(repository.ids("kind", Some("name")).unwrap(), ["child"]);
    let taken = second.take_up("child").unwrap();
    for layers in [&taken[..], &stack] {
        assert!(
            contents(&layers[0]).unwrap() == noise(1, 900) && contents(&layers[1]).unwrap() == noise(2, 8)
        );
    }

    assert!(second.dir.path().join("store/link.json").exists());
    // As when a mount is missing.
    repository.backend().delete("repository.json").unwrap();
    for error in
        [first.publish("more", 1, &stack).unwrap_err(), first.store.collect(false, None).err().unwrap()]
    {
        let is_unmounted = error.to_string().contains("is its file system mounted?");
        assert!(is_unmounted || matches!(error, Error::OtherRepository(_)), "{error}");
    }
}

pub fn damage_is_named_and_never_served(place: &Place) {
    let repository = place.fresh();
    let (writer, backend) = (node(&repository), repository.backend());
    let layer = [writer.layer(1, 900)];
    writer.publish("hit", 1, &layer).unwrap();
    let [key] = &keys(backend, "layers/")[..] else { panic!() };
    writer.publish("spared", 1, &[writer.layer(2, 8)]).unwrap();
    let checked = repository.check().unwrap();
    assert_eq!((checked.records, checked.layers, checked.damage.len()), (2, 2, 0));

    let size = backend.size(key).unwrap() as usize;
    // The hash list is the last 16 + 4 * 32 bytes.
    for (object, at, problem) in [
        (key.as_str(), 600_000, "chunk 2"),
        (key, size - 1, "hash list"),
        (key, size - 136, "format version 3"),
        ("records/kind/hit", 40, "does not match its hash"),
        ("records/kind/hit", 8, "format version 3"),
    ] {
        let whole = backend.get(object).unwrap().bytes;
        let mut flipped = whole.clone();
        flipped[at] ^= 2;
        backend.put(object, &flipped).unwrap();
        let [damage] = &repository.check().unwrap().damage[..] else { panic!("{problem}") };
        assert!(damage.key == object && damage.problem.contains(problem), "{damage:?}");
        let reader = node(&repository);
        let error = match reader.store.fetch("kind", "hit") {
            Ok(taken) => {
                assert_eq!(damage.needed_by[0], "records/kind/hit");
                contents(&taken.unwrap().1.disks[0][0]).unwrap_err().to_string()
            }
            Err(_) => repository.collect(false).unwrap_err().to_string(),
        };
        assert!(error.contains(object) && error.contains(problem), "{error}");
        assert!(contents(&reader.take_up("spared").unwrap()[0]).unwrap() == noise(2, 8));
        backend.put(object, &whole).unwrap();
    }

    backend.delete(key).unwrap();
    assert_eq!(repository.check().unwrap().damage[0].problem, format!("{key} is missing"));
    writer.publish("repairing", 1, &layer).unwrap();
    assert!(repository.check().unwrap().damage.is_empty());
    // The stored copy stands in for a damaged local one.
    std::fs::write(layer[0].path(), "damaged").unwrap();
    assert!(contents(&layer[0]).unwrap() == noise(1, 900));

    backend.put("repository.json", br#"{"version":2}"#).unwrap();
    assert!(node(&repository).store.repository().err().unwrap().to_string().contains("format version 2"));
}
