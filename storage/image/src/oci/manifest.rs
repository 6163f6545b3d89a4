//! The JSON documents of an image, as far as we use them.

use std::collections::BTreeMap;
use std::io::Read;
use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::bounded::Bounded;
use super::config::RunConfig;
use super::digest::Digest;
use crate::error::{Error, Result, invalid};

pub const OCI_MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub const ACCEPTED: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";
pub const OVERLAYBD: &str = "containerd.io/snapshot/overlaybd/";
const MAX_DOCUMENT_BYTES: u64 = 8 << 20;
const MAX_DOCUMENT_TIME: Duration = Duration::from_secs(300);

pub fn read<T: DeserializeOwned>(what: &str, contents: impl Read) -> Result<T> {
    read_with_text(what, contents).map(|(document, _)| document)
}

pub fn read_config(contents: impl Read) -> Result<Config> {
    read_with_text("the configuration", contents).map(|(config, document)| Config { document, ..config })
}

fn read_with_text<T: DeserializeOwned>(what: &str, contents: impl Read) -> Result<(T, Vec<u8>)> {
    let mut json = Vec::new();
    Bounded::new(contents, MAX_DOCUMENT_BYTES, MAX_DOCUMENT_TIME)
        .read_to_end(&mut json)
        .map_err(|error| Error::from(error).within(what))?;
    let malformed = |error| invalid(format!("{what} is malformed: {error:.300}"));
    Ok((serde_json::from_slice(&json).map_err(malformed)?, json))
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Platform {
    os: String,
    architecture: String,
    variant: String,
}

impl Platform {
    pub fn is_ours(&self) -> bool {
        matches!((&*self.os, &*self.architecture), ("linux" | "", "amd64" | "x86_64" | ""))
    }

    /// Any amd64 processor runs it.
    pub fn is_baseline(&self) -> bool {
        matches!(&*self.variant, "" | "v1")
    }
}

impl std::fmt::Display for Platform {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:.20}/{:.20}", self.os, self.architecture)
    }
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    #[serde(default)]
    pub media_type: String,
    pub digest: Digest,
    pub size: u64,
    #[serde(default)]
    pub platform: Platform,
    pub annotations: Option<BTreeMap<String, String>>,
}

impl Descriptor {
    pub fn annotation(&self, name: &str) -> Option<&str> {
        self.annotations.as_ref()?.get(name).map(String::as_str)
    }
}

/// An index, or an image's manifest.
#[derive(Deserialize)]
pub struct Manifest {
    pub manifests: Option<Vec<Descriptor>>,
    pub config: Option<Descriptor>,
    pub layers: Option<Vec<Descriptor>>,
}

/// An item of the `manifest.json` that `docker save` writes.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Saved {
    pub config: String,
    pub repo_tags: Option<Vec<String>>,
    pub layers: Option<Vec<String>>,
}

#[derive(Deserialize)]
pub struct Config {
    #[serde(flatten)]
    pub platform: Platform,
    pub config: Option<RunConfig>,
    pub rootfs: RootFs,
    #[serde(skip)]
    pub document: Vec<u8>,
}

#[derive(Deserialize)]
pub struct RootFs {
    pub diff_ids: Option<Vec<Digest>>,
}
