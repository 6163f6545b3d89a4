//! The repository: the layers and snapshots that outlive a node, and that several nodes share.
//!
//! ```text
//! repository.json            its version and identity
//! layers/DIGEST              a compressed layer, and the hashes of its chunks
//! records/KIND/ID            a manifest: a record, its snapshot, and where the layers are
//! labels/KIND/LABEL/ID       empty; finds records by a name
//! holds/NODE/DIGEST.NONCE    empty; a node uses the layer
//! sweeps/NONCE               the layers that a collection is about to delete
//! ```
//!
//! A manifest is written last, so whatever can be found is whole. Nodes need no other service to share a
//! repository: see [`Repository::collect`]. Every call blocks.

mod backend;
mod check;
mod collect;
mod directory;
mod error;
#[cfg(test)]
mod fuzz;
mod holds;
mod layers;
mod manifest;
mod records;

use std::io::{self, ErrorKind};
use std::sync::Arc;

use aenv_common::{parse_versioned, random_hex};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::backend::{Backend, Listed, Object};
pub use self::check::{Checked, Damage};
pub use self::collect::{Collected, Held};
pub use self::directory::Directory;
pub use self::error::Error;
pub use self::holds::Holder;
pub use self::layers::pack;
pub use self::manifest::Manifest;
pub use self::records::is_name;

/// The result of the repository's operations.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The version of every format here.
const VERSION: u32 = 1;
const IDENTITY: &str = "repository.json";
/// How many small requests are made at once.
const PARALLEL: usize = 32;

/// A repository. Clones are cheap.
#[derive(Clone)]
pub struct Repository {
    backend: Arc<dyn Backend>,
    location: Arc<str>,
}

#[derive(Serialize, Deserialize)]
struct Identity {
    version: u32,
    id: String,
}

impl Repository {
    /// The repository that `backend` reaches, and that users know as `location`. No request is made.
    pub fn new(location: &str, backend: impl Backend + 'static) -> Self {
        Self { backend: Arc::new(backend), location: location.into() }
    }

    /// Its directory or URL.
    pub fn location(&self) -> &str {
        &self.location
    }

    /// Its objects.
    pub fn backend(&self) -> &dyn Backend {
        &*self.backend
    }

    /// The random ID that it keeps wherever it is copied, unless nothing was ever stored.
    pub fn identity(&self) -> Result<Option<String>> {
        Ok(self.read_json::<Identity>(IDENTITY)?.map(|identity| identity.id))
    }

    /// Gives it an identity, unless another node has.
    pub fn initialize(&self) -> Result<()> {
        let create = || {
            let identity = serde_json::to_vec(&Identity { version: VERSION, id: random_hex::<8>() })?;
            self.backend.put_if(IDENTITY, &identity, None)
        };
        create().map(drop).map_err(self.failed("write", IDENTITY))
    }

    /// Fails unless a write can be made to depend on what it replaces. Once shown, that costs no request.
    pub fn check_conditional_writes(&self) -> Result<()> {
        self.backend.check_conditional_writes().map_err(self.failed("rely on", "conditional writes"))
    }

    fn failed(&self, action: &'static str, key: &str) -> impl FnOnce(io::Error) -> Error {
        move |cause| Error::Io { action, key: key.to_owned(), location: self.location.clone(), cause }
    }

    fn get(&self, key: &str) -> Result<Option<Object>> {
        found(self.backend.get(key)).map_err(self.failed("read", key))
    }

    fn put(&self, key: &str, bytes: &[u8]) -> Result<()> {
        self.backend.put(key, bytes).map_err(self.failed("write", key))
    }

    fn delete(&self, key: &str) -> Result<()> {
        self.backend.delete(key).map_err(self.failed("delete", key))
    }

    fn list(&self, folder: &str) -> Result<Vec<Listed>> {
        self.backend.list(folder).map_err(self.failed("list", folder))
    }

    fn read_json<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let Some(Object { bytes, .. }) = self.get(key)? else { return Ok(None) };
        parse_versioned(&bytes, VERSION).map_err(Error::unreadable(key))
    }
}

fn found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
