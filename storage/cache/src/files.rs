//! The cached chunks, a file each. The least lately used make room before another is written.
//!
//! Nothing is synced or renamed: a file that is torn fails its read or its blocks' CRCs, like any damage.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Mutex;

use aenv_common::{create_private_dir, lock};
use aenv_overlaybd::PAGE;
use lru::LruCache;

pub struct Files {
    dir: PathBuf,
    pub capacity: u64,
    ledger: Mutex<Ledger>,
}

struct Ledger {
    /// The room that each file takes, by its name.
    rooms: LruCache<String, u64>,
    total: u64,
}

impl Files {
    pub fn open(dir: PathBuf, capacity: u64) -> io::Result<Self> {
        create_private_dir(&dir)?;
        let mut found = Vec::new();
        for entry in fs::read_dir(&dir)? {
            let entry = entry?;
            let file = entry.metadata()?;
            found.push((file.modified()?, entry.file_name().to_string_lossy().into_owned(), file.len()));
        }
        found.sort();
        let files =
            Self { dir, capacity, ledger: Mutex::new(Ledger { rooms: LruCache::unbounded(), total: 0 }) };
        for (_, name, len) in found {
            files.admit(&mut lock(&files.ledger), name, len);
        }
        Ok(files)
    }

    pub fn bytes(&self) -> u64 {
        lock(&self.ledger).total
    }

    /// Whether the chunk is here. Asking counts as using it.
    pub fn has(&self, name: &str) -> bool {
        lock(&self.ledger).rooms.get(name).is_some()
    }

    pub fn read(&self, name: &str, buf: &mut [u8], offset: u64) -> io::Result<()> {
        File::open(self.dir.join(name))?.read_exact_at(buf, offset)
    }

    /// Keeps a chunk that is not here, unless the disk refuses.
    pub fn keep(&self, name: &str, bytes: &[u8]) {
        let mut ledger = lock(&self.ledger);
        // Created under the lock, so that an eviction cannot come first and miss it.
        let file = File::create(self.dir.join(name));
        self.admit(&mut ledger, name.to_owned(), bytes.len() as u64);
        drop(ledger);
        if file.and_then(|mut file| file.write_all(bytes)).is_err() {
            self.forget(name);
        }
    }

    pub fn forget(&self, name: &str) {
        let mut ledger = lock(&self.ledger);
        if let Some(room) = ledger.rooms.pop(name) {
            ledger.total -= room;
            let _ = fs::remove_file(self.dir.join(name));
        }
    }

    fn admit(&self, ledger: &mut Ledger, name: String, len: u64) {
        let room = len.next_multiple_of(PAGE);
        ledger.total += room;
        ledger.total -= ledger.rooms.put(name, room).unwrap_or(0);
        while ledger.total > self.capacity
            && let Some((name, room)) = ledger.rooms.pop_lru()
        {
            ledger.total -= room;
            let _ = fs::remove_file(self.dir.join(name));
        }
    }
}
