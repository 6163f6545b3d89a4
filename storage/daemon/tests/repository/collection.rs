//! Garbage collection beside other nodes.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aenv_repo::{Backend, Listed, Object, Repository};

use crate::common::{contents, noise};
use crate::snapshots::node;
use crate::{Place, keys};

pub fn what_is_named_or_held_stays(place: &Place) {
    let repository = place.fresh();
    let (writer, reader, dead) = (node(&repository), node(&repository), node(&repository));
    for (id, seed) in [("named", 1), ("read", 2), ("garbage", 3), ("stranded", 4)] {
        writer.publish(id, 1, &[writer.layer(seed, 8)]).unwrap();
    }
    let (in_use, _stranded) = (reader.take_up("read").unwrap(), dead.take_up("stranded").unwrap());
    ["read", "garbage", "stranded"].iter().for_each(|id| repository.withdraw("kind", id, (0, 1)).unwrap());
    let count = || keys(repository.backend(), "layers/").len();

    let planned = writer.store.collect(true, None).unwrap();
    assert_eq!((planned.garbage.len(), planned.held.len(), count()), (1, 2, 4));
    assert_eq!((writer.store.collect(false, None).unwrap().garbage, count()), (planned.garbage, 3));
    assert!(contents(&in_use[0]).unwrap() == noise(2, 8));
    drop(in_use);
    let gone = reader.store.collect(false, None).unwrap().held.pop_first().unwrap().0;
    assert!(dead.store.collect(false, Some(&gone)).is_err());
    assert_eq!((count(), writer.store.collect(false, Some(&gone)).unwrap().garbage.len()), (2, 1));
    assert!(
        repository.check().unwrap().damage.is_empty() && keys(repository.backend(), "sweeps/").is_empty()
    );
}

type Work = Box<dyn FnOnce() + Send>;

/// A repository in which something else happens before the request of a given number.
struct Interrupted(Repository, Arc<Mutex<(usize, Option<Work>)>>);

impl Interrupted {
    fn next(&self) -> &dyn Backend {
        let (left, work) = &mut *self.1.lock().unwrap();
        work.take_if(|_| *left == 0).into_iter().for_each(|work| work());
        *left = left.saturating_sub(1);
        self.0.backend()
    }
}

macro_rules! forward {
    ($($method:ident($($name:ident: $type:ty),*) -> $result:ty;)*) => {
        $(fn $method(&self, $($name: $type),*) -> io::Result<$result> { self.next().$method($($name),*) })*
    };
}

impl Backend for Interrupted {
    forward! {
        get(key: &str) -> Object;
        get_range(key: &str, range: Range<u64>) -> Vec<u8>;
        size(key: &str) -> u64;
        put(key: &str, bytes: &[u8]) -> ();
        put_if(key: &str, bytes: &[u8], tag: Option<&str>) -> bool;
        put_file(key: &str, file: &File) -> ();
        delete(key: &str) -> ();
        delete_if(key: &str, tag: &str) -> ();
        list(folder: &str) -> Vec<Listed>;
        clear_unfinished(age: Duration) -> ();
    }
}

/// What must hold once both sides have finished.
type Check = Box<dyn FnOnce(&Repository) + Send>;
type Actor = fn(&Repository) -> Check;

/// Stores again what has become garbage, and then lets go of it.
fn writer(repository: &Repository) -> Check {
    let node = node(repository);
    let outcome = node.publish("new", 1, &[node.layer(1, 8)]);
    node.store.release_holds().unwrap();
    Box::new(move |repository| {
        if let Err(error) = outcome {
            assert!(error.to_string().contains("until the collection"), "{error}");
            node.publish("new", 1, &[node.layer(1, 8)]).unwrap();
        }
        assert!(repository.manifest("kind", "new").unwrap().is_some());
    })
}

/// Resumes a sandbox: it takes the record up, deletes it, and reads later.
fn reader(repository: &Repository) -> Check {
    let node = node(repository);
    let layers = node.take_up("live");
    repository.withdraw("kind", "live", (0, 1)).unwrap();
    Box::new(move |_| {
        assert!(layers.iter().flatten().all(|layer| contents(layer).unwrap() == noise(2, 8)));
        drop(node);
    })
}

fn collector(repository: &Repository) -> Check {
    repository.collect(false).unwrap();
    Box::new(|_| ())
}

fn deleter(repository: &Repository) -> Check {
    repository.withdraw("kind", "live", (0, 1)).unwrap();
    collector(repository)
}

pub fn it_may_interleave_anywhere_with_a_writer_or_a_reader(place: &Place) {
    let pairs: [(Actor, Actor); 4] =
        [(writer, collector), (collector, writer), (reader, deleter), (collector, reader)];
    for (outer, inner) in pairs {
        for step in 0.. {
            let repository = place.fresh();
            let earlier = node(&repository);
            for (id, seed) in [("dead", 1), ("live", 2)] {
                earlier.publish(id, 1, &[earlier.layer(seed, 8)]).unwrap();
            }
            repository.withdraw("kind", "dead", (0, 1)).unwrap();
            earlier.store.release_holds().unwrap();

            let ((report, reported), plain) = (std::sync::mpsc::channel(), repository.clone());
            let work: Work = Box::new(move || report.send(inner(&plain)).unwrap());
            let plan = Arc::new(Mutex::new((step, Some(work))));
            let outer_check = outer(&Repository::new("", Interrupted(repository.clone(), plan.clone())));
            if plan.lock().unwrap().1.take().is_some() {
                assert!(step > 4);
                break;
            }
            assert!(repository.check().unwrap().damage.is_empty(), "at step {step}");
            outer_check(&repository);
            reported.recv().unwrap()(&repository);
        }
    }
}
