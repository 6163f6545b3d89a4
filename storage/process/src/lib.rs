//! Chooses among the places that layers come from. The server and the storage process both ask here, so
//! no other crate depends on their clients.

use std::io;
use std::sync::Arc;

use aenv_cache::{Origins, Remote};
use aenv_repo::{Directory, Repository};
use aenv_s3::S3;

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
            Ok(Repository::new(&path.to_string_lossy(), Directory(path.clone())))
        }
    }
}

/// Finds the origin of any remote layer.
pub fn origins(repository: Repository) -> Origins {
    Arc::new(move |layer: &Remote| match layer.origin.as_deref() {
        None => repository.origin(layer),
        Some(url) => Err(io::Error::other(format!("this release cannot fetch layers from {url}"))),
    })
}
