//! What each image name meant when it was last looked up, and which of those images are kept.
//!
//! This is bookkeeping alone: `image_cache` does the work. An [`Image`] keeps its catalog entries for as long
//! as it exists, whether the index holds it or a create that is under way.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};

use aenv_types::{Time, now};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

/// Each new image costs a pass over all of them.
const MAX_NAMES: usize = 10_000;

/// What is saved of a name. Fields are never removed or renamed, and a new one has a default.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    /// In full, with its registry.
    pub name: String,
    /// The catalog entries of its layers, lowest first.
    pub layers: Vec<String>,
    /// That of the finished disk.
    pub disk: String,
    pub checked_at: Time,
    pub used_at: Time,
}

/// The catalog entries of one image. None is evicted while this exists.
pub struct Image {
    pub(crate) layers: Vec<String>,
    pub(crate) disk: String,
    /// Whether this server has opened its disk. A power cut may have taken what an earlier one made.
    pub(crate) is_verified: AtomicBool,
    released: Arc<Notify>,
}

impl Drop for Image {
    fn drop(&mut self) {
        self.released.notify_one();
    }
}

/// What a name means.
#[derive(Clone)]
pub(crate) struct Known {
    name: String,
    pub image: Arc<Image>,
    /// When its registry was last asked.
    pub checked_at: Time,
    used_at: Time,
}

/// Its keys stand for a name together with a size of disk.
#[derive(Default)]
pub(crate) struct Index {
    names: HashMap<String, Known>,
    /// The keys whose saved records are out of date.
    unsaved: HashSet<String>,
    images: Vec<Weak<Image>>,
    /// Is notified when some entries may no longer be needed.
    pub released: Arc<Notify>,
}

impl Index {
    pub fn restore(&mut self, key: String, Record { name, layers, disk, checked_at, used_at }: Record) {
        let image = self.pin(layers, disk);
        self.names.insert(key, Known { name, image, checked_at, used_at });
    }

    /// Keeps entries from eviction. They need not exist yet.
    pub fn pin(&mut self, layers: Vec<String>, disk: String) -> Arc<Image> {
        let image =
            Arc::new(Image { layers, disk, is_verified: false.into(), released: self.released.clone() });
        self.images.push(Arc::downgrade(&image));
        image
    }

    /// What a name means. This counts as a use.
    pub fn touch(&mut self, key: &str) -> Option<Known> {
        let known = self.names.get_mut(key)?;
        known.used_at = now();
        self.unsaved.insert(key.to_owned());
        Some(known.clone())
    }

    /// Takes note of what a name has been found to mean.
    pub fn insert(&mut self, key: &str, name: String, image: Arc<Image>) {
        self.names.insert(key.to_owned(), Known { name, image, checked_at: now(), used_at: now() });
        self.unsaved.insert(key.to_owned());
    }

    /// Takes note that a name's registry was asked in vain, so that it is left alone for a while.
    pub fn postpone(&mut self, key: &str) {
        if let Some(known) = self.names.get_mut(key) {
            known.checked_at = now();
            self.unsaved.insert(key.to_owned());
        }
    }

    pub fn remove(&mut self, key: &str) {
        if self.names.remove(key).is_some() {
            self.unsaved.insert(key.to_owned());
        }
    }

    pub fn clear(&mut self) {
        self.unsaved.extend(self.names.drain().map(|(key, _)| key));
    }

    /// The records that have changed since the last call; `None` for one that is gone.
    pub fn take_unsaved(&mut self) -> Vec<(String, Option<Record>)> {
        let record = |Known { name, image, checked_at, used_at }: Known| Record {
            name,
            layers: image.layers.clone(),
            disk: image.disk.clone(),
            checked_at,
            used_at,
        };
        let changes = self.unsaved.drain().map(|key| (self.names.get(&key).cloned().map(record), key));
        changes.map(|(record, key)| (key, record)).collect()
    }

    /// Forgets the names that were used least lately, until the others' layers fit. The latest always stays.
    /// `layers_of` gives the ID and size of each layer of a disk and its boots.
    pub fn trim(&mut self, max_bytes: u64, layers_of: impl Fn(&str) -> Vec<(String, u64)>) {
        let mut names = Vec::from_iter(&self.names);
        names.sort_by_key(|(_, known)| std::cmp::Reverse(known.used_at));
        let (mut counted, mut bytes) = (HashSet::new(), 0);
        let fitting = names.iter().take(MAX_NAMES).take_while(|(_, known)| {
            for (layer, size) in layers_of(&known.image.disk) {
                bytes += if counted.insert(layer) { size } else { 0 };
            }
            bytes <= max_bytes
        });
        let surplus =
            Vec::from_iter(names.iter().skip(fitting.count().max(1)).map(|(key, _)| (*key).clone()));
        surplus.iter().for_each(|key| self.remove(key));
    }

    /// The images that are named or in use.
    pub fn pinned(&mut self) -> Vec<Arc<Image>> {
        self.images.retain(|image| image.strong_count() > 0);
        self.images.iter().filter_map(Weak::upgrade).collect()
    }
}

impl Image {
    pub(crate) fn entries(&self) -> impl Iterator<Item = &str> {
        self.layers.iter().chain([&self.disk]).map(String::as_str)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    /// Each image has a base of 100 bytes in common with the others, and 10 of its own.
    fn layers_of(disk: &str) -> Vec<(String, u64)> {
        vec![("base".into(), 100), (disk.into(), 10)]
    }

    /// With these images, of which the first was used least lately.
    fn index_of(names: &[&str]) -> Index {
        let mut index = Index::default();
        for (seconds, name) in (0..).zip(names) {
            let (time, name) = (Time::from_timestamp(seconds, 0).unwrap(), name.to_string());
            let (layers, disk) = (vec!["base".into()], name.clone());
            index.restore(name.clone(), Record { name, layers, disk, checked_at: time, used_at: time });
        }
        index
    }

    fn pinned(index: &mut Index) -> String {
        let images = index.pinned();
        let entries = std::collections::BTreeSet::from_iter(images.iter().flat_map(|image| image.entries()));
        Vec::from_iter(entries).join(" ")
    }

    #[test]
    fn the_least_lately_used_go_and_a_common_layer_counts_once() {
        let mut index = index_of(&["a", "b", "c", "d"]);
        index.trim(140, layers_of);
        assert_eq!(pinned(&mut index), "a b base c d");
        index.touch("a");
        index.trim(129, layers_of);
        assert_eq!(pinned(&mut index), "a base d");
        index.trim(0, layers_of);
        assert_eq!(pinned(&mut index), "a base");
    }

    #[test]
    fn an_image_that_is_in_use_outlasts_its_name() {
        let mut index = index_of(&["a"]);
        let (in_use, released) = (index.touch("a").unwrap().image, index.released.clone());
        let newer = index.pin(Vec::new(), "newer".into());
        index.insert("a", "a".into(), newer);
        assert_eq!(pinned(&mut index), "a base newer");
        assert!(released.notified().now_or_never().is_none());
        drop(in_use);
        assert!(released.notified().now_or_never().is_some());
        assert_eq!(pinned(&mut index), "newer");
    }

    #[test]
    fn the_order_of_use_is_saved() {
        let mut index = index_of(&["a", "b", "c"]);
        index.postpone("b");
        index.touch("a");
        index.remove("c");
        let (mut restarted, mut removed) = (Index::default(), Vec::new());
        for (key, record) in index.take_unsaved() {
            match record {
                Some(record) => restarted.restore(key, record),
                None => removed.push(key),
            }
        }
        assert!(removed == ["c"] && index.take_unsaved().is_empty());
        assert_eq!(pinned(&mut restarted), "a b base");
        restarted.trim(110, layers_of);
        assert_eq!(pinned(&mut restarted), "a base");
    }

    #[test]
    fn names_of_one_image_are_bounded_too() {
        let names = Vec::from_iter((0..=MAX_NAMES).map(|number| number.to_string()));
        let mut index = index_of(&Vec::from_iter(names.iter().map(String::as_str)));
        index.trim(u64::MAX, |_| Vec::new());
        assert_eq!(index.take_unsaved(), [("0".into(), None)]);
    }
}
