//! The cache's files: for each answer a body `NAME`, and beside it `NAME.json` once that body is on the disk.
//!
//! A body counts against the bound from its first byte until its last reader has left. The least lately used that
//! nobody reads make room. Whatever cannot be read at a start is deleted.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aenv_common::{lock, parse_versioned, random_hex, replace_file};
use lru::LruCache;
use serde::{Deserialize, Serialize};

use super::head::Head;
use crate::body::{has_room, write_if_room};

const VERSION: u32 = 1;
/// Each one's head is in memory.
const MAX_ENTRIES: usize = 100_000;
/// What an answer counts for besides its body: its head's file, and the ends of two blocks.
const OVERHEAD_BYTES: u64 = 24 << 10;
const MAX_TOO_LARGE: usize = 1000;
const TOO_LARGE_FOR: Duration = Duration::from_secs(600);

#[derive(Debug, thiserror::Error)]
#[error("the package cache has no room for it; the next request for it goes past the cache")]
pub struct NoRoom;

#[derive(Clone)]
pub struct Entry {
    pub head: Arc<Head>,
    pub bytes: u64,
    pub(super) files: Arc<Files>,
}

impl Entry {
    /// What it takes of the cache, with the room that is kept for the rest of it.
    pub fn counted_bytes(&self) -> u64 {
        self.files.counted.load(Relaxed)
    }
}

/// Deletes its files when it is dropped.
pub(super) struct Files {
    body: PathBuf,
    /// Its share of `used`.
    counted: AtomicU64,
    used: Arc<AtomicU64>,
}

impl Drop for Files {
    fn drop(&mut self) {
        let _ = fs::remove_file(self.body.with_extension("json"));
        let _ = fs::remove_file(&self.body);
        self.used.fetch_sub(*self.counted.get_mut(), Relaxed);
    }
}

#[derive(Serialize, Deserialize)]
struct Saved {
    version: u32,
    key: String,
    head: Head,
    bytes: u64,
}

pub struct Store {
    dir: PathBuf,
    bound: u64,
    keep_free: u64,
    used: Arc<AtomicU64>,
    entries: Mutex<LruCache<String, Entry>>,
    /// Answers of unknown length that turned out not to fit, and when.
    too_large: Mutex<LruCache<String, Instant>>,
}

impl Store {
    pub fn open(dir: PathBuf, bound: u64, keep_free: u64) -> io::Result<Arc<Store>> {
        let paths: Vec<PathBuf> =
            fs::read_dir(&dir)?.map(|file| Ok(file?.path())).collect::<io::Result<_>>()?;
        let read = |body: &PathBuf| {
            let saved: Saved = parse_versioned(&fs::read(body.with_extension("json")).ok()?, VERSION).ok()?;
            (fs::metadata(body).ok()?.len() == saved.bytes).then(|| (body.clone(), saved))
        };
        let mut found =
            Vec::from_iter(paths.iter().filter(|path| path.extension().is_none()).filter_map(read));
        let whole: HashSet<_> =
            found.iter().flat_map(|(body, _)| [body.clone(), body.with_extension("json")]).collect();
        paths.iter().filter(|path| !whole.contains(*path)).for_each(|path| drop(fs::remove_file(path)));

        let (entries, too_large) = (Mutex::new(LruCache::unbounded()), Mutex::new(LruCache::unbounded()));
        let store = Store { dir, bound, keep_free, used: Arc::default(), entries, too_large };
        found.sort_by_key(|(_, saved)| saved.head.received_at);
        for (body, Saved { key, head, bytes, .. }) in found {
            let entry = Entry { head: head.into(), bytes, files: store.files(body) };
            if store.count(&entry, bytes).is_ok() {
                store.index(key, entry);
            }
        }
        Ok(store.into())
    }

    fn files(&self, body: PathBuf) -> Arc<Files> {
        Arc::new(Files { body, counted: AtomicU64::new(0), used: self.used.clone() })
    }

    pub fn get(&self, key: &str) -> Option<Entry> {
        lock(&self.entries).get(key).cloned()
    }

    pub fn read(&self, entry: &Entry) -> io::Result<File> {
        File::open(&entry.files.body)
    }

    pub fn remove(&self, key: &str) {
        let _removed = lock(&self.entries).pop(key);
    }

    /// An entry with an empty body, and room for `expected` bytes. Blocks.
    pub fn create(&self, head: Head, expected: u64) -> Result<(Entry, File), NoRoom> {
        let entry =
            Entry { head: head.into(), bytes: 0, files: self.files(self.dir.join(random_hex::<16>())) };
        let file = File::create_new(&entry.files.body).map_err(|_| NoRoom)?;
        self.count(&entry, expected)?;
        if has_room(&file, expected, self.keep_free) { Ok((entry, file)) } else { Err(NoRoom) }
    }

    /// Blocks.
    pub fn append(&self, entry: Entry, file: &File, more: &[u8]) -> Result<Entry, NoRoom> {
        let bytes = entry.bytes + more.len() as u64;
        self.count(&entry, bytes)?;
        write_if_room(file, entry.bytes, more, self.keep_free).map_err(|_| NoRoom)?;
        Ok(Entry { bytes, ..entry })
    }

    /// Has `entry` count for a body of `bytes` at least. One answer may take half of the cache.
    fn count(&self, entry: &Entry, bytes: u64) -> Result<(), NoRoom> {
        let wanted =
            bytes.checked_add(OVERHEAD_BYTES).filter(|wanted| *wanted <= self.bound / 2).ok_or(NoRoom)?;
        let more = wanted.saturating_sub(entry.files.counted.load(Relaxed));
        let add = |used: u64| Some(used + more).filter(|sum| *sum <= self.bound);
        while self.used.fetch_update(Relaxed, Relaxed, add).is_err() {
            let mut entries = lock(&self.entries);
            let unread = entries.iter().rev().find(|(_, entry)| Arc::strong_count(&entry.files) == 1);
            let key = unread.ok_or(NoRoom)?.0.clone();
            let evicted = entries.pop(&key);
            drop((entries, evicted));
        }
        entry.files.counted.fetch_add(more, Relaxed);
        Ok(())
    }

    /// Serves a whole entry from now on, and saves it in the background. Needs a runtime.
    pub fn insert(&self, key: &str, entry: Entry) {
        self.index(key.to_owned(), entry.clone());
        let saved = Saved {
            version: VERSION,
            key: key.to_owned(),
            head: Head::clone(&entry.head),
            bytes: entry.bytes,
        };
        // If this fails, the next gateway fetches the answer again.
        tokio::task::spawn_blocking(move || {
            let body = &entry.files.body;
            File::open(body)?.sync_data()?;
            let draft = body.with_extension(random_hex::<4>());
            replace_file(&draft, &body.with_extension("json"), &serde_json::to_vec(&saved)?, false)
        });
    }

    fn index(&self, key: String, entry: Entry) {
        let mut entries = lock(&self.entries);
        let replaced = entries.put(key, entry);
        let evicted = if entries.len() > MAX_ENTRIES { entries.pop_lru() } else { None };
        drop((entries, replaced, evicted));
    }

    pub fn note_too_large(&self, key: &str) {
        let mut keys = lock(&self.too_large);
        keys.put(key.to_owned(), Instant::now());
        if keys.len() > MAX_TOO_LARGE {
            keys.pop_lru();
        }
    }

    pub fn is_too_large(&self, key: &str) -> bool {
        lock(&self.too_large).peek(key).is_some_and(|since| since.elapsed() < TOO_LARGE_FOR)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const BOUND: u64 = 400 << 10;

    fn add(store: &Store, key: &str, bytes: usize) -> Result<Entry, NoRoom> {
        let (entry, file) = store.create(Head::new(hyper::StatusCode::OK, &Default::default()), 0)?;
        let entry = store.append(entry, &file, &vec![7; bytes])?;
        store.index(key.into(), entry.clone());
        Ok(entry)
    }

    proptest! {
        #[test]
        fn the_files_stay_within_the_bound_and_those_being_read_stay(
            steps in prop::collection::vec((0..12u8, 0..250_000usize, any::<bool>()), 1..30),
        ) {
            let dir = tempfile::tempdir().unwrap();
            let (store, mut read) = (Store::open(dir.path().into(), BOUND, 0).unwrap(), Vec::new());
            for (key, bytes, is_read) in steps {
                let added = add(&store, &key.to_string(), bytes);
                prop_assert!(added.is_ok() || !read.is_empty() || bytes as u64 + OVERHEAD_BYTES > BOUND / 2);
                read.extend(added.ok().filter(|_| is_read));
                let sizes = fs::read_dir(&dir).unwrap().map(|file| file.unwrap().metadata().unwrap().len());
                prop_assert!(sizes.sum::<u64>() <= BOUND);
                prop_assert!(read.iter().all(|entry| store.read(entry).unwrap().metadata().unwrap().len() == entry.bytes));
            }
            let used = store.used.clone();
            drop((store, read));
            prop_assert_eq!((used.load(Relaxed), fs::read_dir(&dir).unwrap().count()), (0, 0));
        }
    }
}
