//! Publishing, finding and withdrawing manifests.
//!
//! Every change is conditional on what its writer has just read, so a node that comes late never undoes
//! another's later epoch or revision. A label is written before its manifest and removed after it, and means
//! nothing without it.

use aenv_common::failpoint::reach;
use aenv_common::sha256;

use crate::{Error, Manifest, Repository, Result};

pub(crate) const RECORDS: &str = "records/";
const MAX_NAME_BYTES: usize = 200;
/// How often a write is tried while other nodes keep winning.
const ATTEMPTS: usize = 16;

/// Whether `text` can be a kind or an ID.
pub fn is_name(text: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

pub(crate) fn key(folder: &str, parts: &[&str]) -> Result<String> {
    match parts.iter().find(|part| !is_name(part)) {
        Some(part) => Err(Error::BadName((*part).to_owned())),
        None => Ok(format!("{folder}{}", parts.join("/"))),
    }
}

/// A label may be any text. One that cannot be part of a key goes by its hash.
fn label_key(kind: &str, label: &str) -> Result<String> {
    key("labels/", &[kind, &if is_name(label) { label.to_owned() } else { sha256(label) }])
}

fn labelled_key(kind: &str, label: &str, id: &str) -> Result<String> {
    key(&(label_key(kind, label)? + "/"), &[id])
}

impl Repository {
    /// The manifest of a record, if it is there.
    pub fn manifest(&self, kind: &str, id: &str) -> Result<Option<Manifest>> {
        self.manifest_at(&key(RECORDS, &[kind, id])?)
    }

    pub(crate) fn manifest_at(&self, key: &str) -> Result<Option<Manifest>> {
        self.get(key)?
            .map(|object| Manifest::decode(&object.bytes).map_err(Error::unreadable(key)))
            .transpose()
    }

    /// The IDs of a kind's records: all, or those that may have a label.
    pub fn ids(&self, kind: &str, label: Option<&str>) -> Result<Vec<String>> {
        let folder = match label {
            Some(label) => label_key(kind, label)?,
            None => key(RECORDS, &[kind])?,
        } + "/";
        let listed = self.list(&folder)?;
        let ids = listed.iter().filter_map(|object| object.key.strip_prefix(&folder));
        Ok(ids.filter(|id| is_name(id)).map(str::to_owned).collect())
    }

    /// Makes a record visible to all nodes. The caller holds its layers, and has uploaded them.
    pub fn publish(&self, kind: &str, id: &str, manifest: &Manifest) -> Result<()> {
        let record = key(RECORDS, &[kind, id])?;
        let bytes = manifest.encode().map_err(self.failed("write", &record))?;
        self.ensure_spared(manifest.own_layers())?;
        if let Some(label) = &manifest.label {
            self.put(&labelled_key(kind, label, id)?, &[])?;
        }
        reach("upload.labelled");
        for _ in 0..ATTEMPTS {
            let current = self.get(&record)?;
            if let Some(current) = &current {
                if current.bytes == bytes {
                    return Ok(());
                }
                // One that cannot be read may be a later release's, so it is not overwritten.
                let current = Manifest::decode(&current.bytes).map_err(Error::unreadable(&record))?;
                if (current.epoch, current.revision) > (manifest.epoch, manifest.revision) {
                    break;
                }
            }
            let tag = current.as_ref().map(|current| current.tag.as_str());
            if self.backend.put_if(&record, &bytes, tag).map_err(self.failed("write", &record))? {
                return Ok(());
            }
        }
        Err(Error::Superseded(record))
    }

    /// Raises a record whose epoch is among `epochs` to their end. No writer of one of them can then replace it.
    pub fn fence(&self, kind: &str, id: &str, epochs: std::ops::Range<u64>) -> Result<()> {
        let record = key(RECORDS, &[kind, id])?;
        for _ in 0..ATTEMPTS {
            let Some(current) = self.get(&record)? else { return Ok(()) };
            let manifest = Manifest::decode(&current.bytes).map_err(Error::unreadable(&record))?;
            let raise = |manifest| {
                self.backend.put_if(
                    &record,
                    &Manifest { epoch: epochs.end, ..manifest }.encode()?,
                    Some(&current.tag),
                )
            };
            if !epochs.contains(&manifest.epoch) || raise(manifest).map_err(self.failed("write", &record))? {
                return Ok(());
            }
        }
        Err(Error::Superseded(record))
    }

    /// Deletes a record, even a damaged one, unless it is later than this epoch and revision. Its layers
    /// stay until they are collected.
    pub fn withdraw(&self, kind: &str, id: &str, latest: (u64, u64)) -> Result<()> {
        let record = key(RECORDS, &[kind, id])?;
        let Some(current) = self.get(&record)? else { return Ok(()) };
        let manifest = Manifest::decode(&current.bytes).unwrap_or_default();
        if (manifest.epoch, manifest.revision) > latest {
            return Ok(());
        }
        self.backend.delete_if(&record, &current.tag).map_err(self.failed("delete", &record))?;
        reach("withdraw.deleted");
        match manifest.label {
            Some(label) if self.get(&record)?.is_none() => self.delete(&labelled_key(kind, &label, id)?),
            _ => Ok(()),
        }
    }
}
