//! A directory of records that have no layers, such as builds and API keys: one file of versioned JSON each.
//!
//! A record is replaced atomically, so it survives the death of any process. Records hold tokens, so
//! only their owner can read them.

use std::fs;
use std::io;
use std::path::PathBuf;

use aenv_common::{create_private_dir, parse_versioned, replace_file, sync_path};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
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
        self.write(key, record, false)
    }

    /// Writes a record, and waits until it would survive a power cut.
    pub fn save_durably(&self, key: &str, record: &impl Serialize) -> Result<()> {
        self.write(key, record, true)?;
        sync_path(&self.0).map_err(Error::file(&self.0))
    }

    fn write(&self, key: &str, record: &impl Serialize, sync: bool) -> Result<()> {
        let path = self.path(key);
        let json = serde_json::to_vec(&Versioned { version: VERSION, record }).map_err(io::Error::from);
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

    /// Whether the key has a file, readable or not. An error counts as yes.
    pub fn contains(&self, key: &str) -> bool {
        self.path(key).try_exists().unwrap_or(true)
    }

    /// Reads a record.
    pub fn load<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        let read = || {
            let json = fs::read(self.path(key))?;
            if json.is_empty() {
                return Err(io::Error::other("it is lost: the host went down before it reached the disk"));
            }
            let file =
                parse_versioned(&json, VERSION).map_err(|problem| io::Error::other(format!("it {problem}")));
            file.map(|Versioned { record, .. }| record)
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
