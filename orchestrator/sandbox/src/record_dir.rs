//! A directory of versioned JSON records, one file each.
//!
//! A record is replaced atomically, so it survives the death of any process. Records hold tokens, so
//! only their owner can read them.

use std::fs;
use std::io;
use std::path::PathBuf;

use aenv_common::{create_private_dir, replace_file, sync_path};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Versioned<H, T> {
    version: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    head: Option<H>,
    record: T,
}

/// A directory of records. Its methods block, and each key has one writer at a time.
#[derive(Clone, Debug)]
pub struct RecordDir(PathBuf);

impl RecordDir {
    /// Opens the directory, creating it if need be.
    pub fn open(dir: PathBuf) -> Result<RecordDir> {
        if !dir.is_dir() {
            let created = create_private_dir(&dir).and_then(|()| dir.parent().map_or(Ok(()), sync_path));
            created.map_err(Error::file(&dir))?;
        }
        Ok(RecordDir(dir))
    }

    fn path(&self, key: &str) -> PathBuf {
        self.0.join(format!("{key}.json"))
    }

    /// Writes a record; on an error the old one stays.
    pub fn save(&self, key: &str, record: &impl Serialize) -> Result<()> {
        self.write(key, None::<()>, record, false)
    }

    /// The same, with what its keeper notes about it.
    pub(crate) fn save_with(&self, key: &str, head: &impl Serialize, record: &impl Serialize) -> Result<()> {
        self.write(key, Some(head), record, false)
    }

    /// Writes a record, and waits until it would survive a power cut.
    pub fn save_durably(&self, key: &str, record: &impl Serialize) -> Result<()> {
        self.write(key, None::<()>, record, true)?;
        self.sync_names()
    }

    /// Writes a record such that a power cut leaves it or the old one, whole.
    pub(crate) fn save_whole_with(
        &self,
        key: &str,
        head: &impl Serialize,
        record: &impl Serialize,
    ) -> Result<()> {
        self.write(key, Some(head), record, true)
    }

    /// Writes a record with its keeper's notes, and waits until it would survive a power cut.
    pub(crate) fn save_durably_with(
        &self,
        key: &str,
        head: &impl Serialize,
        record: &impl Serialize,
    ) -> Result<()> {
        self.write(key, Some(head), record, true)?;
        self.sync_names()
    }

    /// Waits until a record, or its removal, would survive a power cut.
    pub(crate) fn sync(&self, key: &str) -> Result<()> {
        match sync_path(&self.path(key)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(Error::file(self.path(key))(error)),
            _ => self.sync_names(),
        }
    }

    /// Waits until every renaming and removal so far would survive a power cut.
    pub(crate) fn sync_names(&self) -> Result<()> {
        sync_path(&self.0).map_err(Error::file(&self.0))
    }

    fn write(
        &self,
        key: &str,
        head: Option<impl Serialize>,
        record: &impl Serialize,
        sync: bool,
    ) -> Result<()> {
        let path = self.path(key);
        let json = serde_json::to_vec(&Versioned { version: VERSION, head, record }).map_err(io::Error::from);
        json.and_then(|json| replace_file(&path.with_extension("draft"), &path, &json, sync))
            .map_err(Error::file(&path))
    }

    /// Removes a record, if it is there.
    pub fn remove(&self, key: &str) -> Result<()> {
        match fs::remove_file(self.path(key)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(Error::file(self.path(key))(error)),
            _ => Ok(()),
        }
    }

    /// Whether the key has a file, readable or not. In doubt it has.
    pub fn contains(&self, key: &str) -> bool {
        self.path(key).try_exists().unwrap_or(true)
    }

    /// Reads a record.
    pub fn load<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.load_with(key).map(|(IgnoredAny, record)| record)
    }

    pub(crate) fn load_with<H: DeserializeOwned + Default, T: DeserializeOwned>(
        &self,
        key: &str,
    ) -> Result<(H, T)> {
        let read = || -> io::Result<(H, T)> {
            let json = fs::read(self.path(key))?;
            if json.is_empty() {
                return Err(io::Error::other("it is lost: the host went down before it reached the disk"));
            }
            let Versioned::<IgnoredAny, IgnoredAny> { version, .. } = serde_json::from_slice(&json)?;
            if version > VERSION {
                return Err(io::Error::other(format!(
                    "a newer release wrote it in version {version}; this one reads up to {VERSION}"
                )));
            }
            let Versioned::<H, T> { head, record, .. } = serde_json::from_slice(&json)?;
            Ok((head.unwrap_or_default(), record))
        };
        read().map_err(Error::file(self.path(key)))
    }

    /// Every key, after clearing away the drafts of writers that died.
    pub fn keys(&self) -> Result<Vec<String>> {
        let mut keys = Vec::new();
        for entry in fs::read_dir(&self.0).map_err(Error::file(&self.0))? {
            let entry = entry.map_err(Error::file(&self.0))?;
            match entry.file_name().to_str().and_then(|name| name.rsplit_once('.')) {
                Some((key, "json")) => keys.push(key.to_owned()),
                Some((_, "draft")) => fs::remove_file(entry.path()).map_err(Error::file(entry.path()))?,
                _ => {}
            }
        }
        Ok(keys)
    }
}
