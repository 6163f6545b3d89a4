//! A node's claims on stored layers, which keep them from being collected when no manifest names them.
//!
//! A hold never expires: a node that is down for a month still finds its layers. Each has a name that is
//! used once, so a release that arrives late cannot undo a new hold on the same layer.

use std::collections::HashSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use aenv_cache::Remote;
use aenv_common::{in_parallel, lock, random_hex};

use crate::records::key;
use crate::{PARALLEL, Repository, Result};

pub(crate) const HOLDS: &str = "holds/";

/// The holds of one node.
pub struct Holder {
    repository: Repository,
    folder: String,
    needed: Mutex<HashSet<String>>,
    has_surplus: AtomicBool,
}

impl Holder {
    /// `name` is this node's alone. It must [`keep`](Self::keep) all its old holds before it releases any.
    pub fn new(repository: Repository, name: &str) -> Result<Self> {
        let folder = key(HOLDS, &[name])? + "/";
        Ok(Self { repository, folder, needed: Mutex::default(), has_surplus: AtomicBool::new(true) })
    }

    /// Holds a layer, and gives the hold's name.
    pub fn take(&self, layer: &Remote) -> Result<String> {
        let hex = layer.hex().map_err(self.repository.failed("write", &self.folder))?;
        let name = format!("{hex}.{}", random_hex::<8>());
        self.keep(&name);
        self.repository.put(&format!("{}{name}", self.folder), &[]).inspect_err(|_| self.let_go(&name))?;
        Ok(name)
    }

    /// Says that a hold is still needed.
    pub fn keep(&self, name: &str) {
        lock(&self.needed).insert(name.to_owned());
    }

    /// Says that it is not, without a request.
    pub fn let_go(&self, name: &str) {
        lock(&self.needed).remove(name);
        self.has_surplus.store(true, Ordering::SeqCst);
    }

    /// Deletes the holds that are not needed, with those that a crash left.
    pub fn release_surplus(&self) -> Result<()> {
        if !self.has_surplus.swap(false, Ordering::SeqCst) {
            return Ok(());
        }
        let release = || {
            let mut holds = self.repository.list(&self.folder)?;
            holds.retain(|hold| !lock(&self.needed).contains(&hold.key[self.folder.len()..]));
            in_parallel(holds, PARALLEL, |hold| self.repository.delete(&hold.key)).map(drop)
        };
        release().inspect_err(|_| self.has_surplus.store(true, Ordering::SeqCst))
    }
}

impl Repository {
    /// Deletes all holds of a node that will never come back, and says how many there were.
    pub fn forget_holder(&self, name: &str) -> Result<usize> {
        let holds = self.list(&(key(HOLDS, &[name])? + "/"))?;
        Ok(in_parallel(holds, PARALLEL, |hold| self.delete(&hold.key))?.len())
    }
}
