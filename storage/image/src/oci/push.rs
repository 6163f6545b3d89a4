//! Pushing a disk as an OverlayBD image.

use std::fs::File;
use std::io::Seek;
use std::path::Path;

use aenv_overlaybd::zfile::{self, Algorithm};
use serde_json::{Value, json};
use ureq::http::Method;

use super::config::RunConfig;
use super::digest::Digest;
use super::manifest::{OCI_MANIFEST, OVERLAYBD};
use super::reference::{DOCKER_HUB, Reference};
use super::registry::{self, Call, Payload, Repository};
use super::settings::{Credentials, Registries};
use crate::error::{Error, Result, invalid};

/// How often a blob's upload is begun. One that broke off, or whose answer was lost, has used up its session.
const SESSIONS: usize = 3;
const COMPRESSION: zfile::Options =
    zfile::Options { algorithm: Algorithm::Zstd, block_size: 32 << 10, checksums: true };

/// Pushes `layers`, lowest first, and gives the image's name with its digest. A layer always gives the
/// same blob, so only those that the repository lacks are sent. Each is prepared in `scratch`.
pub fn push(
    settings: &Registries,
    name: &str,
    credentials: Option<Credentials>,
    (layers, config): (&[aenv_overlaybd::Layer], &RunConfig),
    scratch: &Path,
) -> Result<String> {
    let reference = Reference::parse(name, settings.default.as_deref().unwrap_or(DOCKER_HUB))?;
    if reference.digest.is_some() {
        return Err(invalid("an image is pushed to a tag, not to a digest"));
    }
    let repository = Repository::new(settings, &reference, credentials, true)?;
    let mut descriptors = Vec::new();
    for layer in layers {
        let mut blob = pack(layer, scratch)?;
        blob.rewind()?;
        let (digest, size) = (Digest::of(&blob)?, blob.metadata()?.len());
        send_blob(&repository, &digest, Payload::File(&blob))?;
        let notes = [
            ("blob-digest", digest.to_string()),
            ("blob-size", size.to_string()),
            ("version", "0.1.0".into()),
        ];
        descriptors.push(json!({
            "mediaType": "application/vnd.oci.image.layer.v1.tar",
            "digest": digest,
            "size": size,
            "annotations": Value::from_iter(notes.map(|(name, value)| (format!("{OVERLAYBD}{name}"), value))),
        }));
    }
    let ids: Vec<_> = descriptors.iter().map(|layer| &layer["digest"]).collect();
    let config = json!({
        "architecture": "amd64", "os": "linux", "config": config, "rootfs": { "type": "layers", "diff_ids": ids },
    })
    .to_string();
    let digest = Digest::of(config.as_bytes())?;
    send_blob(&repository, &digest, Payload::Bytes(config.as_bytes()))?;
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": OCI_MANIFEST,
        "config": { "mediaType": "application/vnd.oci.image.config.v1+json", "digest": digest, "size": config.len() },
        "layers": descriptors,
    })
    .to_string();
    let Reference { host, name, tag, .. } = reference;
    put(&repository, &format!("manifests/{tag}"), OCI_MANIFEST, Payload::Bytes(manifest.as_bytes()))?;
    Ok(format!("{host}/{name}:{tag}@{}", Digest::of(manifest.as_bytes())?))
}

/// The layer as a ZFile in a tar archive, as upstream's tools push it.
fn pack(layer: &aenv_overlaybd::Layer, scratch: &Path) -> Result<File> {
    let mut compressed = tempfile::tempfile_in(scratch)?;
    zfile::compress(layer.lsmt(), &compressed, COMPRESSION)?;
    compressed.rewind()?;
    let mut header = tar::Header::new_ustar();
    header.set_size(compressed.metadata()?.len());
    header.set_mode(0o644);
    let mut archive = tar::Builder::new(tempfile::tempfile_in(scratch)?);
    archive.append_data(&mut header, "overlaybd.commit", compressed)?;
    Ok(archive.into_inner()?)
}

fn put(repository: &Repository, target: &str, content_type: &str, payload: Payload) -> Result<()> {
    let header = Some(("content-type", content_type));
    repository.call(&Call { method: Method::PUT, target, header, payload: Some(payload) }).map(drop)
}

fn send_blob(repository: &Repository, digest: &Digest, payload: Payload) -> Result<()> {
    let mut outcome = Ok(());
    for _ in 0..SESSIONS {
        match repository.call(&Call { method: Method::HEAD, ..Call::get(&format!("blobs/{digest}"), None) }) {
            Err(Error::NotFound(_)) => {}
            present => return present.map(drop),
        }
        let empty = Some(Payload::Bytes(b""));
        let begin = Call { method: Method::POST, payload: empty, ..Call::get("blobs/uploads/", None) };
        let location = registry::location(&repository.call(&begin)?);
        let mut location = location.ok_or_else(|| invalid("the registry takes no uploads"))?;
        location.query_pairs_mut().append_pair("digest", &digest.to_string());
        outcome = put(repository, location.as_str(), "application/octet-stream", payload);
        if !matches!(outcome, Err(Error::NotFound(_) | Error::Invalid(_))) {
            break;
        }
    }
    outcome
}
