//! Reading a table at the start, and queueing what an earlier process left undone.
//!
//! A record that cannot be read stays until it is removed, and keeps every layer that it might name.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use aenv_common::{DirSync, create_private_dir, describe, lock, sync_path};
use serde::de::DeserializeOwned;

use super::files::{DRAFT, RECORD, TOMBSTONE};
use super::{Backing, Inner, Row, Table};
use crate::error::{Error, Result};
use crate::record_file::{RecordFile, RecordKind, Replication, Version};

/// An empty file that says that the repository has been searched for this node's records.
const RESTORED: &str = "restored";

impl Table {
    /// Opens the folder of `kind` in `dir`, and gives its records. The first time, it adds those that a node of the
    /// same name left in the repository. Blocks.
    pub(crate) fn open<T: DeserializeOwned + Send>(
        dir: &Path,
        kind: RecordKind,
        backing: Arc<Backing>,
        recovery: Option<Table>,
    ) -> Result<(Table, Vec<T>)> {
        let path = dir.join(kind.folder());
        if !path.is_dir() {
            create_private_dir(&path).and_then(|()| sync_path(dir)).map_err(Error::file(&path))?;
        }
        let names = fs::read_dir(&path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        let names = names.map_err(Error::file(&path))?;
        let (rows, tombstones, locks, acquired) = Default::default();
        let inner =
            Inner { kind, backing, dir: DirSync::new(path), rows, tombstones, locks, recovery, acquired };
        let mut records = Vec::new();
        for entry in names {
            match entry.file_name().to_str().and_then(|name| name.rsplit_once('.')) {
                Some((id, RECORD)) if inner.is_light() => records.extend(inner.open_light_record(id)?),
                Some((id, RECORD)) => records.extend(inner.open_record(id)),
                Some((id, TOMBSTONE)) => inner.open_tombstone(id),
                Some((_, DRAFT)) => fs::remove_file(entry.path()).map_err(Error::file(entry.path()))?,
                _ => {}
            }
        }
        let removed = Vec::from_iter(lock(&inner.tombstones).keys().cloned());
        // An unreadable record may be the later state, so its stored copy stays.
        let is_due = |id: &&String| !inner.is_replicated(id) && !inner.has_unreadable(id);
        removed.iter().filter(is_due).for_each(|id| inner.queue_removal(id));
        // Until adoption has shown otherwise, any sandbox may have been resumed by the server before.
        if kind == RecordKind::Paused && inner.is_owned() {
            *lock(&inner.acquired) = lock(&inner.rows).keys().cloned().collect();
        }
        records.extend(inner.restore());
        Ok((Table(Arc::new(inner)), records))
    }
}

impl Inner {
    pub(super) fn has_unreadable(&self, id: &str) -> bool {
        lock(&self.rows).get(id).is_some_and(|row| row.head.is_none())
    }

    fn open_record<T: DeserializeOwned>(&self, id: &str) -> Option<T> {
        let (path, store) = (self.path(id, RECORD), &self.backing.store);
        let bytes = fs::read(&path);
        let manifest = bytes.as_deref().map_or(&[][..], RecordFile::manifest_in);
        let pins = store.pin_manifest(manifest).unwrap_or_else(|problem| {
            let path = path.display();
            tracing::warn!(
                "{path}: its manifest {problem}; no layer from before this start is deleted while it is there"
            );
            store.pin_all()
        });
        let file = bytes.and_then(|bytes| RecordFile::decode(&bytes)).map_err(Error::file(&path));
        let read = file.and_then(|file| Ok((file.head, self.parse(id, &file.record)?)));
        let (head, record) =
            read.inspect_err(|error| tracing::error!("skipping an unreadable record: {error}")).ok().unzip();
        if let Some(head) = &head {
            self.backing.last_revision.fetch_max(head.version.revision, Ordering::SeqCst);
            if head.replication == Replication::LocalOnly && head.sent.is_some() {
                self.queue_removal(id);
            } else if !self.is_current(head) {
                self.queue_upload(id, head);
            }
        }
        lock(&self.rows).insert(id.to_owned(), Row { head, pins, unsynced: None });
        record
    }

    /// One that a power cut has damaged is removed.
    fn open_light_record<T: DeserializeOwned>(&self, id: &str) -> Result<Option<T>> {
        let path = self.path(id, RECORD);
        let file = RecordFile::decode(&fs::read(&path).map_err(Error::file(&path))?).ok();
        let opened = file.and_then(|file| {
            let record = self.parse(id, &file.record).ok()?;
            let pins = self.backing.store.pin_manifest(&file.manifest).ok()?;
            Some((record, Row { head: Some(file.head), pins, unsynced: None }))
        });
        match opened {
            Some((record, row)) if !row.pins.has_lost_layers() => {
                lock(&self.rows).insert(id.to_owned(), row);
                Ok(Some(record))
            }
            lost => {
                lost.into_iter().for_each(|(_, row)| row.pins.release());
                fs::remove_file(&path).map(|()| None).map_err(Error::file(path))
            }
        }
    }

    fn open_tombstone(&self, id: &str) {
        let file = fs::read(self.path(id, TOMBSTONE)).and_then(|bytes| RecordFile::decode(&bytes));
        let sent = file.ok().and_then(|file| file.head.sent);
        self.backing.last_revision.fetch_max(sent.unwrap_or_default().revision, Ordering::SeqCst);
        // The rename that made it a tombstone has set this time.
        let renamed = fs::metadata(self.path(id, TOMBSTONE))
            .map(|file| file.ctime() * 1_000_000 + file.ctime_nsec() / 1000);
        self.note_tombstone(id, sent.unwrap_or(Version::UNKNOWN), renamed.unwrap_or(0).unsigned_abs());
    }

    /// Fetches what a node of this name stored, once. Other nodes' records are fetched only when asked for,
    /// and those with owners only by their owners.
    fn restore<T: DeserializeOwned + Send>(&self) -> Vec<T> {
        let marker = self.dir.path().join(RESTORED);
        let is_due = !self.is_owned() && !self.is_light() && !marker.exists();
        let Some(config) = self.backing.store.remote_config().filter(|_| is_due) else { return Vec::new() };
        let restored = std::sync::Mutex::new(Vec::new());
        let restore_all = || {
            let restore = |id: String| self.find::<T>(&id).map(|found| lock(&restored).extend(found));
            self.for_each_id(self.stored_by(|node| node == config.node)?, restore)?;
            fs::write(&marker, []).map_err(Error::file(&marker))
        };
        if let Err(error) = restore_all() {
            let folder = self.kind.folder();
            tracing::warn!("the next start looks again for this node's {folder}: {}", describe(&error));
        }
        std::mem::take(&mut *lock(&restored))
    }
}
