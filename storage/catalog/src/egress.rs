//! What the egress gateway stores: secrets, recordings and the certificate authority.
//!
//! Every node of a cluster needs the same, and none of it has layers. So it is written straight to the repository,
//! and a change is done when the repository has it.

mod keyring;
mod objects;
mod recordings;
mod secrets;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_store::Store;
use aenv_types::Sealed;

pub use self::keyring::Keyring;
use self::objects::Objects;
pub use self::recordings::{Recording, Recordings, StoredExchange};
pub use self::secrets::{SecretRecord, SecretRef, Secrets};
use crate::error::Result;
use crate::record_dir::RecordDir;
use crate::workers::remote;

const AUTHORITY: &str = "authority";

/// All that the egress gateway stores.
pub struct EgressRecords {
    /// Encrypts secrets, and the credentials in sandboxes' policies.
    pub keyring: Arc<Keyring>,
    /// The secrets.
    pub secrets: Arc<Secrets>,
    /// The recordings.
    pub recordings: Recordings,
    /// Present in a cluster.
    shared: Option<Objects>,
    dir: PathBuf,
}

impl std::fmt::Debug for EgressRecords {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("EgressRecords").finish_non_exhaustive()
    }
}

impl EgressRecords {
    /// The first of `keys` encrypts. With none, a key is made in the data directory. Nothing is read or written yet.
    pub fn new(data_dir: &Path, store: Store, keys: &[Vec<u8>], is_in_cluster: bool) -> Arc<EgressRecords> {
        let (dir, objects) = (data_dir.join("egress"), Objects(store));
        let keyring = Arc::new(Keyring::new(keys, dir.clone()));
        Arc::new(EgressRecords {
            secrets: Arc::new(Secrets::new(objects.clone(), keyring.clone(), is_in_cluster)),
            recordings: Recordings::new(objects.clone(), data_dir.into()),
            keyring,
            shared: is_in_cluster.then_some(objects),
            dir,
        })
    }

    /// The certificate authority with its key, which is `candidate` if there is none that this node can decrypt. A node
    /// keeps a copy of its cluster's, so only its first use waits for the repository.
    pub async fn authority(&self, candidate: String) -> Result<String> {
        let (keyring, shared, dir) = (self.keyring.clone(), self.shared.clone(), self.dir.clone());
        remote(move || {
            let (local, name) =
                (RecordDir::open(dir)?, if shared.is_some() { "cluster-authority" } else { AUTHORITY });
            let stored = local.contains(name).then(|| local.load::<Sealed>(name)).transpose()?;
            let mut authority = stored.as_ref().and_then(|sealed| keyring.open(sealed).ok());
            // After a change of keys it is encrypted anew, so that it outlasts the old one.
            if let Some(authority) =
                authority.take_if(|_| stored.is_some_and(|sealed| keyring.is_current(&sealed)))
            {
                return Ok(authority);
            }
            let mut authority = authority.unwrap_or(candidate);
            while let Some(objects) = &shared {
                let (theirs, tag) = objects.get::<Sealed>(AUTHORITY)?.unzip();
                authority = theirs.and_then(|sealed| keyring.open(&sealed).ok()).unwrap_or(authority);
                if objects.put_if(AUTHORITY, &keyring.seal(&authority)?, tag.as_deref())? {
                    break;
                }
            }
            local.save_durably(name, &keyring.seal(&authority)?).map(|()| authority)
        })
        .await
    }
}
