//! Objects of the repository that are neither layers nor manifests. The small ones are versioned JSON. Every call blocks.

use std::io::{self, ErrorKind};

use aenv_common::parse_versioned;
use aenv_repo::{Backend, Listed};
use aenv_store::Store;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

const VERSION: u32 = 1;
/// How many small requests are made at once.
pub const PARALLEL: usize = 32;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    record: T,
}

#[derive(Clone)]
pub struct Objects(pub Store);

impl Objects {
    /// `None` if the object is missing, or nothing was ever stored.
    pub fn read<T>(&self, key: &str, work: impl FnOnce(&dyn Backend) -> io::Result<T>) -> Result<Option<T>> {
        let Some(repository) = self.0.repository()? else { return Ok(None) };
        match work(repository.backend()) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            outcome => outcome.map(Some).map_err(Error::file(format!("the repository's {key}"))),
        }
    }

    pub fn write<T>(&self, key: &str, work: impl FnOnce(&dyn Backend) -> io::Result<T>) -> Result<T> {
        if self.0.repository()?.is_none() {
            self.0.repository_identity()?;
        }
        let backend = self.0.repository()?.map(|repository| repository.backend());
        backend
            .ok_or(ErrorKind::NotFound.into())
            .and_then(work)
            .map_err(Error::file(format!("the repository's {key}")))
    }

    /// A record, and the tag by which to replace it.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<(T, String)>> {
        self.read(key, |backend| {
            let object = backend.get(key)?;
            let parsed =
                parse_versioned(&object.bytes, VERSION).map_err(|why| io::Error::other(format!("it {why}")));
            parsed.map(|Versioned { record, .. }| (record, object.tag))
        })
    }

    /// See [`Backend::put_if`].
    pub fn put_if(&self, key: &str, record: &impl Serialize, tag: Option<&str>) -> Result<bool> {
        self.write(key, |backend| {
            backend.put_if(key, &serde_json::to_vec(&Versioned { version: VERSION, record })?, tag)
        })
    }

    pub fn delete(&self, key: &str) -> Result<()> {
        self.read(key, |backend| backend.delete(key)).map(drop)
    }

    pub fn list(&self, folder: &str) -> Result<Vec<Listed>> {
        Ok(self.read(folder, |backend| backend.list(folder))?.unwrap_or_default())
    }

    /// The records that are still there.
    pub fn get_all<T: DeserializeOwned + Send>(&self, objects: Vec<Listed>) -> Result<Vec<T>> {
        let found = aenv_common::in_parallel(objects, PARALLEL, |object| self.get(&object.key))?;
        Ok(found.into_iter().flatten().map(|(record, _)| record).collect())
    }
}
