//! Chooses among the places that layers come from. The server and the storage process both ask here, so
//! no other crate depends on their clients.

mod program;

use std::fs;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_cache::{Origin, Origins, Remote};
use aenv_common::create_private_dir;
use aenv_image::{Registries, RemoteBlob};
pub use aenv_peers::Roster;
use aenv_repo::{Directory, Repository};
use aenv_s3::S3;
pub use program::main;

/// Each start of the server writes it.
const REGISTRIES: &str = "registries.json";
/// The server keeps it up to date.
const ROSTER: &str = "peers.json";
const VERSION: u32 = 1;

/// The repository at a directory's path, or at an `s3://` URL. No request is made.
pub fn repository(location: &str) -> io::Result<Repository> {
    let location = location.trim();
    match location.split_once("://") {
        Some((scheme, _)) if scheme.eq_ignore_ascii_case("s3") => {
            Ok(Repository::new(location, S3::new(location)?))
        }
        Some(_) => Err(io::Error::other("a repository is a directory's path, or an s3:// URL")),
        None => {
            let path = std::path::absolute(location)?;
            Ok(Repository::new(&path.to_string_lossy(), Directory::new(path.clone())))
        }
    }
}

/// Whether several nodes may write to the repository at `location`.
pub fn can_be_shared(location: &str) -> bool {
    S3::new(location.trim()).map_or(true, |s3| s3.can_be_shared())
}

/// Tells whoever fetches layers for the store in `store_dir` how to reach registries.
pub fn save_registries(store_dir: &Path, registries: &Registries) -> io::Result<()> {
    save(store_dir, REGISTRIES, serde_json::to_vec(&(VERSION, registries))?)
}

/// Tells the storage process of the store in `store_dir` who its peers are, if it is to have any.
pub fn save_roster(store_dir: &Path, roster: Option<&Roster>) -> io::Result<()> {
    save(store_dir, ROSTER, serde_json::to_vec(&(VERSION, roster))?)
}

/// What [`save_roster`] wrote. It fails while that is being written.
pub fn load_roster(store_dir: &Path) -> io::Result<Option<Roster>> {
    Ok(serde_json::from_slice::<(u32, _)>(&fs::read(store_dir.join(ROSTER))?)?.1)
}

fn save(store_dir: &Path, name: &str, json: Vec<u8>) -> io::Result<()> {
    let path = store_dir.join(name);
    // A node must start on a full disk too.
    if fs::read(&path).is_ok_and(|old| old == json) {
        return Ok(());
    }
    create_private_dir(store_dir)?;
    fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?.write_all(&json)
}

struct InRegistry(RemoteBlob);

impl Origin for InRegistry {
    fn fetch(&self, range: Range<u64>) -> io::Result<Vec<u8>> {
        Ok(self.0.fetch(range)?)
    }
}

/// Finds the origin of any remote layer of the store in `store_dir`.
pub fn origins(repository: Repository, store_dir: PathBuf) -> Origins {
    Arc::new(move |layer: &Remote| match layer.origin.as_deref() {
        None => repository.origin(layer),
        Some(url) if url.starts_with(RemoteBlob::SCHEME) => {
            let (_, registries): (u32, Registries) =
                serde_json::from_slice(&fs::read(store_dir.join(REGISTRIES))?)?;
            Ok(Arc::new(InRegistry(RemoteBlob::open(&registries, url, &layer.digest)?)))
        }
        Some(url) => Err(io::Error::other(format!("this release cannot fetch layers from {url}"))),
    })
}
