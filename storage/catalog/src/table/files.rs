//! Reading, writing and removing a table's files. Every method blocks.
//!
//! Whoever changes a file holds its ID's lock, and brings the row in memory up to date before letting go.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::PathBuf;

use aenv_common::failpoint::reach;
use aenv_common::{lock, replace_file, sync_path};
use aenv_store::{Pins, Snapshot};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::{Durability, Inner, Row};
use crate::error::{Error, Result};
use crate::record_file::{Head, RecordFile, RecordKind, Replication, Version};

pub const RECORD: &str = "record";
pub const TOMBSTONE: &str = "deleted";
pub const DRAFT: &str = "draft";

/// Success, if the file was not there.
pub fn unless_missing(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

impl Inner {
    pub(super) fn path(&self, id: &str, extension: &str) -> PathBuf {
        self.dir.path().join(format!("{id}.{extension}"))
    }

    pub(super) fn encode(&self, id: &str, record: &impl Serialize) -> Result<Box<RawValue>> {
        serde_json::value::to_raw_value(record).map_err(Error::file(self.path(id, RECORD)))
    }

    pub(super) fn parse<T: DeserializeOwned>(&self, id: &str, record: &RawValue) -> Result<T> {
        serde_json::from_str(record.get()).map_err(Error::file(self.path(id, RECORD)))
    }

    pub(super) fn read(&self, id: &str) -> Result<RecordFile> {
        let path = self.path(id, RECORD);
        fs::read(&path).and_then(|bytes| RecordFile::decode(&bytes)).map_err(Error::file(path))
    }

    pub(super) fn load<T: DeserializeOwned>(&self, id: &str) -> Result<T> {
        self.parse(id, &self.read(id)?.record)
    }

    /// The snapshot of a record's file, without a look at its layers.
    pub(super) fn snapshot_in(&self, id: &str, file: &RecordFile) -> Result<Snapshot> {
        let decoded = lock(&self.rows).get(id).map(|row| row.pins.decode(&file.manifest));
        let decoded = decoded.unwrap_or_else(|| Err("was added while the node ran".into()));
        let damaged = |problem| io::Error::other(format!("its manifest {problem}"));
        decoded.map_err(damaged).map_err(Error::file(self.path(id, RECORD)))
    }

    /// With `sync`, a power cut leaves this file or the one before it, whole.
    fn write(&self, id: &str, file: &RecordFile, sync: bool) -> Result<()> {
        reach("catalog.write");
        let path = self.path(id, RECORD);
        let write = |bytes: Vec<u8>| replace_file(&self.path(id, DRAFT), &path, &bytes, sync);
        file.encode().and_then(write).map_err(Error::file(&path))?;
        reach("catalog.write");
        Ok(())
    }

    pub(super) fn sync_dir(&self) -> Result<()> {
        self.dir.sync().map_err(Error::file(self.dir.path()))
    }

    /// Writes a record with a new snapshot. It takes an old one's place only when all that it needs is on the disk.
    pub(super) fn write_new(
        &self,
        id: &str,
        head: Head,
        record: Box<RawValue>,
        snapshot: &Snapshot,
    ) -> Result<()> {
        if !aenv_repo::is_name(id) {
            return Err(aenv_repo::Error::BadName(id.to_owned()).into());
        }
        let manifest = snapshot.encode().map_err(Error::file(self.path(id, RECORD)))?;
        let is_durable = head.sent.is_some() || lock(&self.rows).contains_key(id);
        if is_durable {
            self.backing.store.sync_layers(snapshot.layers())?;
        }
        self.write(id, &RecordFile { head: head.clone(), record, manifest }, is_durable)?;
        let unsynced = (!is_durable).then_some(head.version.revision);
        let pins = if self.is_light() { Pins::unsynced(snapshot) } else { Pins::of(snapshot) };
        let row = Row { head: Some(head), pins, unsynced };
        let replaced = lock(&self.rows).insert(id.to_owned(), row);
        if is_durable {
            // If this fails, the old layers stay until the next start.
            self.sync_dir()?;
        }
        replaced.into_iter().for_each(|row| row.pins.release());
        Ok(())
    }

    /// Writes a record whose snapshot stays, and waits until that would survive a power cut.
    pub(super) fn rewrite(&self, id: &str, file: RecordFile) -> Result<()> {
        self.write(id, &file, true)?;
        if let Some(row) = lock(&self.rows).get_mut(id) {
            row.head = Some(file.head);
        }
        self.sync_dir()
    }

    pub(super) fn change_head(&self, id: &str, change: impl FnOnce(&mut Head)) -> Result<()> {
        let mut file = self.read(id)?;
        change(&mut file.head);
        self.rewrite(id, file)
    }

    /// The caller does not have the ID's lock.
    pub(super) fn sync(&self, id: &str) -> Result<()> {
        let row =
            lock(&self.rows).get(id).and_then(|row| Some((row.head.clone()?, row.pins.layers().to_vec())));
        let Some((head, layers)) = row else { return self.sync_dir() };
        self.backing.store.sync_layers(&layers)?;
        let path = self.path(id, RECORD);
        unless_missing(sync_path(&path)).map_err(Error::file(path))?;
        self.sync_dir()?;
        if let Some(row) = lock(&self.rows).get_mut(id) {
            row.unsynced.take_if(|added| *added <= head.version.revision);
        }
        self.retire_recovery(id, &head, Durability::Local);
        Ok(())
    }

    pub(super) fn remove(&self, id: &str) -> Result<()> {
        let Some(head) = lock(&self.rows).get(id).map(|row| row.head.clone()) else { return Ok(()) };
        let may_be_stored = self.backing.store.remote_config().map(|_| Version::UNKNOWN);
        self.discard(id, head.as_ref().map_or(may_be_stored, |head| head.sent))?;
        if head.is_none_or(|head| head.replication != Replication::LocalOnly || head.sent.is_some()) {
            self.queue_removal(id);
        }
        Ok(())
    }

    /// Removes a record from this node. If the repository may have the version `sent`, a tombstone stays.
    pub(super) fn discard(&self, id: &str, sent: Option<Version>) -> Result<()> {
        let path = self.path(id, RECORD);
        reach("catalog.write");
        let removed =
            if sent.is_some() { fs::rename(&path, self.path(id, TOMBSTONE)) } else { fs::remove_file(&path) };
        unless_missing(removed).map_err(Error::file(path))?;
        reach("catalog.write");
        sent.inspect(|sent| self.note_tombstone(id, *sent, self.backing.next_revision()));
        lock(&self.acquired).remove(id);
        let row = lock(&self.rows).remove(id);
        row.into_iter().for_each(|row| row.pins.release());
        Ok(())
    }

    /// Any node of a cluster may edit a snapshot. Its removal, at the time `removed`, wins over all earlier edits.
    pub(super) fn note_tombstone(&self, id: &str, mut sent: Version, removed: u64) {
        if self.kind == RecordKind::Snapshot {
            sent.revision = sent.revision.max(removed);
        }
        lock(&self.tombstones).insert(id.to_owned(), sent);
    }

    pub(super) fn remove_tombstone(&self, id: &str) -> Result<()> {
        if lock(&self.tombstones).contains_key(id) {
            let path = self.path(id, TOMBSTONE);
            reach("catalog.write");
            unless_missing(fs::remove_file(&path)).map_err(Error::file(path))?;
            lock(&self.tombstones).remove(id);
        }
        Ok(())
    }

    /// The latest version of an ID that the repository may have.
    pub(super) fn sent(&self, id: &str) -> Option<Version> {
        self.head(id).and_then(|head| head.sent).or_else(|| lock(&self.tombstones).get(id).copied())
    }
}
